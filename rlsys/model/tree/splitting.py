"""Cutting sequences into forward passes that fit a token budget, so that a shared prefix is still computed once."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from rlsys.model.tree.prefix_tree import Instructions, depth_first, instruction_texts

# A prefix of up to this share of the budget is repeated. A pass of its own would cost more: it reads every weight,
# and under ZeRO it reduces every gradient.
_REPEATED_SHARE = 1 / 32


@dataclass
class Pass:
    """The positions from `start` to `stop` of some sequences, which all have the same tokens before `start`.

    With a `stop`, it is a prefix that the next passes continue, for as long as their `start` is not below it.
    """

    members: list[int]  # indices of sequences
    start: int = 0
    stop: int | None = None


def split_sharing(sequences: Sequence[np.ndarray], budget: int, instructions: Instructions = ()) -> list[Pass]:
    """Returns passes of at most `budget` tokens, in the order in which to run them. A longer unbranched part is whole.

    A prefix's activations stay in memory while its continuations run. So those get what it leaves of the budget, but
    half of it at least.
    """
    members, lengths, common = _leaves(sequences, instructions)
    passes: list[Pass] = []
    last_size = 0
    subtrees = [(0, len(members), 0)] if members else []  # as a range of leaves, and the length of the kept prefix
    while subtrees:
        first, end, start = subtrees.pop()
        indices = [index for leaf in members[first:end] for index in leaf]
        room = max(budget - start, budget // 2)
        size = lengths[first:end].sum() - common[first + 1 : end].sum() - start
        if size > room and end - first > 1:
            fork = int(common[first + 1 : end].min())
            if fork - start > _REPEATED_SHARE * budget:
                passes.append(Pass(indices, start, fork))
                start = fork
            children = [first, *(first + 1 + np.flatnonzero(common[first + 1 : end] == fork)).tolist(), end]
            subtrees += [(left, right, start) for left, right in pairwise(children)][::-1]
            continue
        has_same_prefix = passes and passes[-1].stop is None and passes[-1].start == start <= common[first]
        joined_size = last_size + size - (common[first] - start)
        if has_same_prefix and joined_size <= room:
            passes[-1].members += indices
            last_size = joined_size
        else:
            passes.append(Pass(indices, start))
            last_size = size
    return passes


def split_separate(sequences: Sequence[np.ndarray], budget: int) -> list[Pass]:
    """Returns passes of whole sequences, with at most `budget` tokens once padded. A longer sequence goes alone."""
    passes: list[Pass] = []
    longest = 0
    for index, _ in depth_first(sequences):
        longest = max(longest, len(sequences[index]))
        if passes and (len(passes[-1].members) + 1) * longest <= budget:
            passes[-1].members.append(index)
        else:
            passes.append(Pass([index]))
            longest = len(sequences[index])
    return passes


def _leaves(
    sequences: Sequence[np.ndarray], instructions: Instructions
) -> tuple[list[list[int]], np.ndarray, np.ndarray]:
    """Returns for each leaf of the tree in order: its sequences, its length, and what it shares with the leaf before.

    A sequence that is a prefix of another goes with that one.
    """
    members: list[list[int]] = []
    lengths: list[int] = []
    common: list[int] = []
    for index, shared in depth_first(sequences, instruction_texts(instructions)):
        if members and shared == lengths[-1]:
            members[-1].append(index)
            lengths[-1] = len(sequences[index])
        else:
            members.append([index])
            lengths.append(len(sequences[index]))
            common.append(shared)
    return members, np.array(lengths), np.array(common)
