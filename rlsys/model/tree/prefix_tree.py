"""The prefix tree, which holds every distinct prefix of many sequences once; content ids.

An input that is no token, such as an image, stands in a sequence as negative ids made from a hash of its content. So
equal contents share a prefix, as equal tokens do.
"""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import numpy as np

from rlsys.trajectory import Instruction

Instructions = Sequence[Instruction | None]

NO_NODE = -1

_ROW_BITS = 16  # of a content id
MAX_CONTENT_ROWS = 1 << _ROW_BITS  # positions that one content may take


@dataclass(frozen=True)
class PrefixTree:
    """One node a token, in depth-first order. So node i may attend to node j exactly when j <= i < ends[j]."""

    tokens: np.ndarray  # [nodes]
    positions: np.ndarray  # [nodes], the depth
    ends: np.ndarray  # [nodes], one past the last descendant
    parents: np.ndarray  # [nodes], NO_NODE for a root
    paths: tuple[np.ndarray, ...]  # for each sequence, the node of each of its positions
    instructions: np.ndarray  # [nodes] of objects: an Instruction or None
    contents: Mapping[int, Any] = field(default_factory=dict)  # by key, what the content ids stand for

    def __len__(self) -> int:
        return len(self.tokens)

    @classmethod
    def build(
        cls, sequences: Sequence[np.ndarray], *, share: bool = True, instructions: Instructions = ()
    ) -> "PrefixTree":
        """Returns the tree of `sequences`. They share a prefix only with `share`, and under the same instruction."""
        paths: dict[int, np.ndarray] = {}
        path = np.empty(0, np.int64)
        size = 0
        for index, common in depth_first(sequences, instruction_texts(instructions)):
            common = common if share else 0
            added = len(sequences[index]) - common
            path = paths[index] = np.concatenate([path[:common], np.arange(size, size + added)])
            size += added
        tokens, positions, ends = (np.zeros(size, np.int64) for _ in range(3))
        parents = np.full(size, NO_NODE)
        node_instructions = np.full(size, None)
        for index, path in paths.items():
            if instructions:
                node_instructions[path] = instructions[index]
            tokens[path] = sequences[index]
            positions[path] = np.arange(len(path))
            parents[path[1:]] = path[:-1]
            ends[path] = np.maximum(ends[path], path[-1] + 1)
        ordered_paths = tuple(paths[index] for index in range(len(sequences)))
        return cls(tokens, positions, ends, parents, ordered_paths, node_instructions)

    @property
    def forks(self) -> np.ndarray:
        """A mask of the nodes that have several children."""
        return np.bincount(self.parents + 1, minlength=len(self) + 1)[1:] > 1

    def last_seen(self, *, two_way: bool) -> np.ndarray:
        """Returns the last node that each may attend to: itself, or with `two_way` the last of its image."""
        nodes = np.arange(len(self))
        if not two_way:
            return nodes
        is_image = self.tokens < 0
        goes_on = np.append(is_image[:-1] & is_image[1:] & (self.parents[1:] == nodes[:-1]), False)
        lasts = np.flatnonzero(~goes_on)
        return lasts[np.searchsorted(lasts, nodes)]

    def above(self, nodes: np.ndarray) -> tuple["PrefixTree", np.ndarray]:
        """Returns the tree, without paths, of `nodes` (rising) and their ancestors, and its nodes' numbers here."""
        kept = np.flatnonzero(np.searchsorted(nodes, np.arange(len(self))) < np.searchsorted(nodes, self.ends))
        ends = np.searchsorted(kept, self.ends[kept])
        parents = np.where(self.parents[kept] == NO_NODE, NO_NODE, np.searchsorted(kept, self.parents[kept]))
        tree = PrefixTree(self.tokens[kept], self.positions[kept], ends, parents, (), self.instructions[kept])
        return tree, kept


def common_length(one: np.ndarray, other: np.ndarray) -> int:
    """Returns the length of the prefix that two sequences share."""
    length = min(len(one), len(other))
    differ = np.flatnonzero(one[:length] != other[:length])
    return int(differ[0]) if len(differ) else length


def depth_first(sequences: Sequence[np.ndarray], roots: Sequence[Any] = ()) -> list[tuple[int, int]]:
    """Returns each index in depth-first order, with the length of the prefix that it shares with the one before.

    Sequences under different `roots`, which must sort, share nothing.
    """
    roots = roots or [""] * len(sequences)
    order = sorted(range(len(sequences)), key=lambda index: (roots[index], sequences[index].astype(">i8").tobytes()))
    shared = (common_length(sequences[a], sequences[b]) if roots[a] == roots[b] else 0 for a, b in pairwise(order))
    return list(zip(order, [0, *shared], strict=False))


def instruction_texts(instructions: Instructions) -> list[str]:
    """Returns each instruction's text, which is empty where there is none."""
    return [instruction.text if instruction else "" for instruction in instructions]


def content_key(content: bytes) -> int:
    """Returns a hash of `content` that is small enough for `content_ids`."""
    return int.from_bytes(hashlib.blake2b(content, digest_size=8).digest()) >> (_ROW_BITS + 1)


def content_ids(key: int, rows: int = 1) -> np.ndarray:
    """Returns one negative id for each of the `rows` positions that the content with this key takes."""
    return -1 - (key << _ROW_BITS) - np.arange(rows, dtype=np.int64)


def keys_and_rows(ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the key and the row of each content id: the reverse of `content_ids`."""
    return np.divmod(-1 - ids.astype(np.int64), MAX_CONTENT_ROWS)
