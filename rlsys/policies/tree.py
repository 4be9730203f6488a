"""The prefix tree: many sequences, with every distinct prefix held once."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class PrefixTree:
    """One node a token, in depth-first order. So node i may attend to node j exactly when j <= i < ends[j]."""

    tokens: np.ndarray  # [nodes]
    positions: np.ndarray  # [nodes], the depth
    ends: np.ndarray  # [nodes], one past the last descendant
    paths: tuple[np.ndarray, ...]  # for each sequence, the node of each of its positions

    def __len__(self) -> int:
        return len(self.tokens)

    @classmethod
    def build(cls, sequences: Sequence[np.ndarray], *, share: bool = True) -> "PrefixTree":
        """Without `share`, every sequence is a tree of its own."""
        paths: dict[int, np.ndarray] = {}
        path, size = np.empty(0, np.int64), 0
        for index, common in _in_order(sequences):
            common = common if share else 0
            added = len(sequences[index]) - common
            path = paths[index] = np.concatenate([path[:common], np.arange(size, size + added)])
            size += added
        tokens, positions, ends = (np.zeros(size, np.int64) for _ in range(3))
        for index, path in paths.items():
            tokens[path] = sequences[index]
            positions[path] = np.arange(len(path))
            ends[path] = np.maximum(ends[path], path[-1] + 1)
        return cls(tokens, positions, ends, tuple(paths[index] for index in range(len(sequences))))


def split_by_budget(sequences: Sequence[np.ndarray], budget: int, *, share: bool = True) -> list[list[int]]:
    """Cuts sequences into sets whose forward pass has at most `budget` tokens; each set repeats the prefix it needs.

    A sequence that is longer than the budget goes alone. Without `share`, a pass is padded to its longest sequence.
    """
    sets: list[list[int]] = []
    size = longest = 0
    for index, common in _in_order(sequences):
        length = len(sequences[index])
        longest = max(longest, length)
        grown = size + length - common if share or not sets else (len(sets[-1]) + 1) * longest
        if sets and (grown <= budget or grown == size):
            sets[-1].append(index)
            size = grown
        else:
            sets.append([index])
            size = longest = length
    return sets


def _in_order(sequences: Sequence[np.ndarray]) -> list[tuple[int, int]]:
    """Depth-first order: each index, with the length of the prefix that it shares with the one before."""
    order = sorted(range(len(sequences)), key=lambda index: sequences[index].astype(">i8").tobytes())
    result, previous = [], np.empty(0, np.int64)
    for index in order:
        sequence = sequences[index]
        length = min(len(previous), len(sequence))
        differ = np.flatnonzero(previous[:length] != sequence[:length])
        result.append((index, int(differ[0]) if len(differ) else length))
        previous = sequence
    return result
