"""Bringing sequences into the cache, computing only the tokens that it does not have, and each of those once."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor, nn

from rlsys.model.policy import Policy
from rlsys.model.tree.attention import CAUSAL, to_attention_dtype
from rlsys.model.tree.prefix_tree import Instructions, PrefixTree, instruction_texts
from rlsys.model.tree.tree_pattern import TreePattern
from rlsys.rollout.engines.torch.prefix_cache import PADDING, PrefixCache, States


@dataclass(frozen=True)
class Prefilled:
    """One sequence in the cache."""

    slots: np.ndarray
    states: States  # after its last token; the policy's entry is its last hidden state
    computed: int  # how many of its tokens were, and had not been for an earlier sequence


def prefill(
    policy: Policy,
    cache: PrefixCache,
    sequences: Sequence[np.ndarray],
    instructions: Instructions,
    in_use: np.ndarray,
    budget: int,
) -> list[Prefilled]:
    """Returns each of `sequences` in the cache, by passes of `budget` tokens. The slots `in_use` are left alone."""
    tree = PrefixTree.build(sequences, instructions=instructions)
    roots = instruction_texts(instructions)
    leaves = {int(path[-1]): (root, path) for root, path in zip(roots, tree.paths, strict=True)}
    slots = np.full(len(tree), PADDING)
    is_due = np.zeros(len(tree), bool)
    # States are kept where sequences end, and for recurrent layers wherever another sequence may branch off.
    run_ends = tree.forks & policy.is_recurrent
    for root, path in leaves.values():
        found = cache.find(root, tree.tokens[path])
        slots[path[: len(found)]] = found
        is_due[path[_resumable(cache, found, len(path), policy.is_recurrent) :]] = True
        run_ends[path[-1]] = True
        if found and policy.is_recurrent:
            run_ends[path[len(found) - 1]] = True
    new = np.flatnonzero(slots == PADDING)
    slots[new] = cache.allocate(tree.tokens[new], [in_use, slots])
    for root, path in leaves.values():
        cache.index(root, slots[path])

    due = np.flatnonzero(is_due)
    positions = policy.positions(tree)
    last_seen = tree.last_seen(two_way=policy.two_way_images != CAUSAL)
    while len(due):
        count = np.searchsorted(due, last_seen[due[:budget][-1]], "right")  # a pass never cuts a two-way image
        _compute(policy, cache, tree, due[:count], slots, positions, run_ends)
        due = due[count:]
    results = []
    for path in tree.paths:
        results.append(Prefilled(slots[path], cache.states[slots[path[-1]]], int(is_due[path].sum())))
        is_due[path] = False
    return results


def _resumable(cache: PrefixCache, found: list[int], length: int, is_recurrent: bool) -> int:
    """Returns how many of the `found` slots need no computing, for a sequence of `length` tokens."""
    count = len(found)
    # Attention goes on from any token. A recurrent layer needs its state, and the first step the last hidden state.
    while count and (is_recurrent or count == length) and found[count - 1] not in cache.states:
        count -= 1
    if count and found[count - 1] in cache.states:
        cache.remember(found[count - 1], cache.states[found[count - 1]])
    return count


def _compute(
    policy: Policy,
    cache: PrefixCache,
    tree: PrefixTree,
    nodes: np.ndarray,
    slots: np.ndarray,
    positions: np.ndarray,
    run_ends: np.ndarray,
) -> None:
    """Runs one pass over `nodes` (rising), whose ancestors are in the cache or among them. The arrays are by node."""
    part, above = tree.above(nodes)
    queries = np.searchsorted(above, nodes)
    memory = _CacheMemory(policy, cache, slots[above], queries)
    pattern = TreePattern(part, queries, policy.tree_attention(part, queries), memory, run_ends[above])
    inputs = policy.tensor(tree.tokens[nodes]), policy.tensor(positions[..., nodes])
    hidden = policy.run(*inputs, pattern, tree.instructions[nodes])
    for node in np.union1d(queries[run_ends[nodes]], np.array(list(memory.states), np.int64)).tolist():
        states = memory.states[node] | {policy: hidden[int(np.searchsorted(queries, node))].clone()}
        cache.remember(int(slots[above[node]]), states)


class _CacheMemory:
    """The `Memory` of a pass over the nodes `queries` of a tree whose nodes lie in `slots`."""

    def __init__(self, policy: Policy, cache: PrefixCache, slots: np.ndarray, queries: np.ndarray) -> None:
        self._cache = cache
        self._slots = slots
        self._written = policy.tensor(slots[queries])
        self._read = None if len(queries) == len(slots) else policy.tensor(slots)
        self.states: dict[int, States] = defaultdict(dict)  # by node

    def exchange(self, layer: nn.Module, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        key, value = to_attention_dtype(key), to_attention_dtype(value)
        pools = self._cache.write(layer, self._written, key, value)
        if self._read is not None:
            key, value = (pool.index_select(0, self._read).transpose(0, 1) for pool in pools)
        return key, value

    def state_after(self, layer: nn.Module, node: int) -> Tensor:
        return self._cache.states[self._slots[node]][layer]

    def keep_state(self, layer: nn.Module, node: int, state: Tensor) -> None:
        self.states[node][layer] = state.clone()  # a view would hold the states of the whole pass
