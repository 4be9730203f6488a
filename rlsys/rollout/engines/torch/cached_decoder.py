"""The decoder of every model that shares prefixes: samples, beams, frames and turns are rows in one cache."""

import sys
from collections.abc import Hashable, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from rlsys.model.policy import Policy
from rlsys.model.tree.attention import LayerRule, Recurrence, to_attention_dtype
from rlsys.model.tree.prefix_tree import instruction_texts
from rlsys.rollout.engines.torch.decoder import Arrival
from rlsys.rollout.engines.torch.paged_attention import PagedAttention, Rows, SharedPages
from rlsys.rollout.engines.torch.prefill import prefill
from rlsys.rollout.engines.torch.prefix_cache import TRIE_BYTES, PrefixCache, States
from rlsys.rollout.engines.torch.slot_attention import SlotAttention

_SPARE_TOKENS = 64  # for each row, whenever the table of slots grows
_STATES_SHARE = 0.5  # of the budget, in a model with recurrent layers
_HIDDEN_SHARE = 0.02  # in any other, where a state is only a last hidden state


class CachedDecoder:
    """A `Decoder` on a `PrefixCache` of `cache_bytes`. It is also the `Pattern` of its decoding steps.

    With no row and nothing kept, it drops the cache. So no result of an idle engine depends on earlier calls.
    """

    cache: PrefixCache
    _rows: Rows
    _shifts: np.ndarray  # [rows], as `Policy.shift` gives them
    _instructions: np.ndarray  # [rows] of objects
    _states: States  # each [rows, ...]
    _shared: SharedPages | None  # None once the rows need new ones

    @torch.inference_mode()
    def __init__(self, policy: Policy, pass_tokens: int, cache_bytes: float) -> None:
        self._policy = policy
        self._pass_tokens = pass_tokens
        trial = PrefixCache(sys.maxsize)
        (token,) = prefill(policy, trial, [np.zeros(1, np.int64)], [None], np.zeros(0, np.int64), 1)
        slot_bytes = TRIE_BYTES + sum(pool[0].nbytes for pair in trial.pools.values() for pool in pair)
        share = _STATES_SHARE if policy.is_recurrent else _HIDDEN_SHARE
        self._most_slots = (1 - share) * cache_bytes / slot_bytes
        self._most_states = share * cache_bytes / sum(state.nbytes for state in token.states.values())
        self.clear()

    @property
    def hidden(self) -> Tensor:
        return self._states[self._policy]

    def cost(self, prefix: int, added: int, width: int) -> float:
        copy = prefix if width > 1 else 0  # in `SharedPages`
        return max((1 + prefix + copy + width * added) / self._most_slots, width / self._most_states)

    def join(self, arrivals: Sequence[Arrival]) -> list[int]:
        policy = self._policy
        sequences = [sequence for arrival in arrivals for sequence in arrival.sequences]
        owners = [index for index, arrival in enumerate(arrivals) for _ in arrival.sequences]
        instructions = [arrivals[owner].instruction for owner in owners]
        self._shared = None
        old = self._rows
        new = prefill(policy, self.cache, sequences, instructions, old.slots, self._pass_tokens)

        lengths = np.append(old.lengths, [len(sequence) for sequence in sequences])
        slots = np.zeros((len(lengths), max(old.slots.shape[1], lengths.max() + _SPARE_TOKENS)), np.int32)
        slots[: len(old.slots), : old.slots.shape[1]] = old.slots
        for row, sequence in enumerate(new, len(old.slots)):
            slots[row, : len(sequence.slots)] = sequence.slots
        groups = np.append(old.groups, [arrivals[owner].group for owner in owners])
        self._rows = Rows(slots, lengths, groups, np.zeros_like(lengths))
        self._shifts = np.append(self._shifts, [policy.shift(sequence) for sequence in sequences])
        self._instructions = np.append(self._instructions, np.array(instructions, object))
        for module in new[0].states:
            states = torch.stack([sequence.states[module] for sequence in new])
            self._states[module] = torch.cat([self._states[module], states]) if len(old.slots) else states
        self.cache.trim_states(int(self._most_states) - len(lengths))
        return np.bincount(owners, [sequence.computed for sequence in new]).astype(int).tolist()

    def select(self, parents: np.ndarray) -> None:
        if np.array_equal(parents, np.arange(len(self._shifts))):
            return
        self._rows = self._rows[parents]
        self._shifts = self._shifts[parents]
        self._instructions = self._instructions[parents]
        index = self._policy.tensor(parents)
        self._states = {module: states[index] for module, states in self._states.items()}
        if self._shared and self._shared.is_half_unread(self._rows):
            self._shared = None
        self._clear_if_unused()

    def advance(self, tokens: np.ndarray) -> None:
        rows = self._rows
        if self._shared is None:
            self._shared = SharedPages(rows)
            rows = replace(rows, stems=self._shared.stems)
        if rows.lengths.max() == rows.slots.shape[1]:
            rows = replace(rows, slots=np.pad(rows.slots, ((0, 0), (0, _SPARE_TOKENS))))
        slots = self.cache.allocate(tokens, [rows.slots])
        rows.slots[np.arange(len(slots)), rows.lengths] = slots
        self._rows = replace(rows, lengths=rows.lengths + 1)

        policy = self._policy
        self._written = policy.tensor(slots)
        self._attention = PagedAttention(self._rows, self._shared, policy.tensor)
        self._compiled_attention = SlotAttention(self._rows.slots, self._rows.lengths) if policy.compiles else None
        positions = policy.tensor(rows.lengths + self._shifts)
        self._states[policy] = policy.run(policy.tensor(tokens), positions, self, self._instructions)
        del self._written, self._attention, self._compiled_attention

    def keep(self, row: int, key: Hashable) -> None:
        (root,) = instruction_texts([self._instructions[row]])
        slots = self.cache.kept[key] = self.cache.index(root, self._rows.slots[row, : self._rows.lengths[row]])
        if self._policy.is_recurrent:
            self.cache.remember(int(slots[-1]), {module: part[row].clone() for module, part in self._states.items()})

    def forget(self, key: Hashable) -> None:
        if self.cache.kept.pop(key, None) is not None:
            self._clear_if_unused()

    def clear(self) -> None:
        self.cache = PrefixCache(int(self._most_slots))
        nothing = np.zeros(0, np.int64)
        self._rows = Rows(np.zeros((0, 0), np.int32), nothing, nothing, nothing)
        self._shifts = nothing
        self._instructions = np.zeros(0, object)
        self._states = {}
        self._shared = None

    def attend(self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, rule: LayerRule) -> Tensor:
        """Stores a layer's new keys and values, and returns the attention of each row to its slots."""
        pools = self.cache.write(layer, self._written, to_attention_dtype(key), to_attention_dtype(value))
        query = to_attention_dtype(query)
        if self._compiled_attention and rule.fits_our_kernels(query, pools[1]):
            return self._compiled_attention.attend(query, pools, rule)
        return self._attention.attend(layer, query, pools, rule)

    def scan(self, layer: nn.Module, recurrence: Recurrence, inputs: Sequence[Tensor], initial: Tensor) -> Tensor:
        """Takes each row's state in a recurrent layer one token further, and returns the layer's outputs."""
        lengths = torch.ones_like(self._written)
        outputs, self._states[layer] = recurrence([part[:, None] for part in inputs], lengths, self._states[layer])
        return outputs[:, 0]

    def _clear_if_unused(self) -> None:
        if not len(self._shifts) and not self.cache.kept:
            self.clear()
