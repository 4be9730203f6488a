"""The torch engine's cache: each token's keys and values lie in one slot, and a sequence is a list of slots.

So samples, beams, frames and turns share a prefix by sharing its slots, and no key ever moves. A trie finds the slots
of a prefix. Slots that no row and no kept sequence holds are collected when the cache is full, before it grows.
"""

from collections.abc import Hashable, Sequence

import numpy as np
from torch import Tensor, nn

PADDING = 0  # a slot that holds zeros, and belongs to no token
TRIE_BYTES = 200  # for each slot, in main memory
_GROWTH = 1.5

# All that a sequence's continuation needs besides keys and values: by module, its last hidden and recurrent states.
States = dict[nn.Module, Tensor]


class PrefixCache:
    """Holds up to `most_slots` tokens. Kept sequences give way to running ones, the oldest first."""

    def __init__(self, most_slots: int) -> None:
        self._most_slots = most_slots
        self.pools: dict[nn.Module, list[Tensor]] = {}  # a layer's keys and values, [slots, key heads, size]
        self.states: dict[int, States] = {}  # after some slots; the least recently used come first
        self.kept: dict[Hashable, np.ndarray] = {}
        self._tokens = np.zeros(1, np.int64)  # by slot
        self._free = np.zeros(0, np.int64)
        # By a token's parent and id, its slot. The parent of a first token is the text of its instruction.
        self._trie: dict[tuple[int | str, int], int] = {}
        self._edges: dict[int, tuple[int | str, int]] = {}  # the reverse

    def find(self, root: str, tokens: np.ndarray) -> list[int]:
        """Returns the slots of the longest prefix of `tokens` that the trie has."""
        slots = []
        parent: int | str = root
        for token in tokens.tolist():
            if (slot := self._trie.get((parent, token))) is None:
                break
            slots.append(slot)
            parent = slot
        return slots

    def index(self, root: str, slots: np.ndarray) -> np.ndarray:
        """Enters a sequence into the trie. Returns its slots there, which are others for tokens that were known."""
        known = self.find(root, self._tokens[slots])
        new = slots[len(known) :].tolist()
        parents = [known[-1] if known else root, *new]
        for slot, edge in zip(new, zip(parents, self._tokens[new].tolist(), strict=False), strict=True):
            self._trie[edge] = slot
            self._edges[slot] = edge
        return np.array(known + new)

    def allocate(self, tokens: np.ndarray, in_use: Sequence[np.ndarray]) -> np.ndarray:
        """Returns a new slot for each of `tokens`. Slots that are neither `in_use` nor kept may be given out again."""
        if len(tokens) > len(self._free):
            self._make_room(len(tokens), in_use)
        slots, self._free = self._free[: len(tokens)], self._free[len(tokens) :]
        self._tokens[slots] = tokens
        return slots

    def write(self, layer: nn.Module, slots: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
        """Stores a layer's keys and values [key heads, tokens, size] in `slots`, and returns its two pools."""
        if layer not in self.pools:
            self.pools[layer] = [part.new_zeros(1, len(part), part.shape[-1]) for part in (key, value)]
        pools = self.pools[layer]
        for index, part in enumerate((key, value)):
            if len(old := pools[index]) < len(self._tokens):
                pools[index] = old.new_empty(len(self._tokens), *old.shape[1:])
                pools[index][: len(old)] = old
            pools[index].index_copy_(0, slots, part.transpose(0, 1))
        return pools

    def remember(self, slot: int, states: States) -> None:
        """Keeps the `states` after a slot, as the most recently used."""
        self.states.pop(slot, None)
        self.states[slot] = states

    def trim_states(self, count: int) -> None:
        """Drops all but `count` states: the least recently used first, and those that end a kept sequence last."""
        if (excess := len(self.states) - count) > 0:
            kept_ends = {int(slots[-1]) for slots in self.kept.values()}
            for slot in sorted(self.states, key=kept_ends.__contains__)[:excess]:
                del self.states[slot]

    def _make_room(self, count: int, in_use: Sequence[np.ndarray]) -> None:
        capacity = len(self._tokens)
        held = [np.array([PADDING]), *(slots.ravel() for slots in in_use), *self.kept.values()]
        holders = np.bincount(np.concatenate(held), minlength=capacity)
        needed = np.count_nonzero(holders) + count
        while needed > self._most_slots and self.kept:
            evicted = self.kept.pop(next(iter(self.kept)))
            holders[evicted] -= 1
            needed -= np.count_nonzero(holders[evicted] == 0)
        unused = np.flatnonzero(holders == 0)
        for slot in unused.tolist():
            if slot in self._edges:
                del self._trie[self._edges.pop(slot)]
                self.states.pop(slot, None)
        roomy = int(needed * _GROWTH)
        # Only a request that runs alone can need more than the most.
        wanted = max(capacity, min(roomy, self._most_slots) if needed <= self._most_slots else roomy)
        self._tokens = np.pad(self._tokens, (0, wanted - capacity))
        self._free = np.concatenate([unused, np.arange(capacity, wanted)])
