"""Trajectories as tables of steps, and as micro-batches that fit a token budget."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from enum import Enum

import numpy as np
import torch
from torch import Tensor

from rlsys.model.tree.kept_prefix import KeptPrefix, Link
from rlsys.model.tree.prefix_tree import PrefixTree, keys_and_rows
from rlsys.model.tree.splitting import Pass, split_separate, split_sharing
from rlsys.trajectory import Trajectory


@dataclass(frozen=True)
class StepTable:
    """All steps of one kind, one row each, in the order of trajectories and then of their segments."""

    owners: Tensor  # [steps], the index of the trajectory
    places: Tensor  # [steps], the step's index in its trajectory, among steps of every kind
    choices: Tensor  # [steps, factors]
    sampler_logprobs: Tensor  # [steps, factors]

    def __len__(self) -> int:
        return len(self.owners)


@dataclass(frozen=True, eq=False)
class MicroBatch:
    """One forward pass. For each kind: the table rows that it scores, and the node that predicts each."""

    tree: PrefixTree
    link: Link
    rows: dict[str, Tensor]
    nodes: dict[str, Tensor]  # counted among the computed nodes

    @property
    def tokens(self) -> int:
        """How many nodes it computes."""
        return len(self.tree) - self.link.start


class Direction(Enum):
    """Which half of a micro-batch's work is due."""

    FORWARD = "forward"
    BACKWARD = "backward"


class PackedBatch:
    """Trajectories as `tables` of steps by kind, and as `micro_batches` of at most `budget` tokens."""

    def __init__(
        self,
        trajectories: Sequence[Trajectory],
        factors: dict[str, int],  # by kind of step
        budget: int,
        *,
        share: bool,
        device: torch.device,
    ) -> None:
        self._device = device
        self._kinds = list(factors)
        self._share = share
        indexed = [(owner, segment) for owner, trajectory in enumerate(trajectories) for segment in trajectory.segments]
        indexed = [(owner, segment) for owner, segment in indexed if any(map(len, segment.steps.values()))]
        self._segments = [segment for _, segment in indexed]

        self._rows: list[dict[str, np.ndarray]] = []  # for each segment, its rows in the table of each kind
        columns: dict[str, list[tuple[np.ndarray, ...]]] = {kind: [] for kind in factors}
        filled = dict.fromkeys(factors, 0)  # rows so far in each table
        steps_before = [0] * len(trajectories)
        for owner, segment in indexed:
            positions = np.sort(np.concatenate([steps.positions for steps in segment.steps.values()]))
            self._rows.append({kind: filled[kind] + np.arange(len(steps)) for kind, steps in segment.steps.items()})
            for kind, steps in segment.steps.items():
                places = steps_before[owner] + np.searchsorted(positions, steps.positions)
                columns[kind].append((np.full(len(steps), owner), places, steps.choices, steps.logprobs))
                filled[kind] += len(steps)
            steps_before[owner] += len(positions)
        self.tables = {kind: self._table(columns[kind], factors[kind]) for kind in factors}

        tokens = [segment.tokens for segment in self._segments]
        instructions = [segment.instruction for segment in self._segments]
        passes = split_sharing(tokens, budget, instructions) if share else split_separate(tokens, budget)
        self.micro_batches: list[MicroBatch] = []
        prefixes: list[KeptPrefix] = []
        for planned in passes:
            prefixes = [prefix for prefix in prefixes if prefix.stop <= planned.start]
            link = Link(tuple(prefixes), None if planned.stop is None else KeptPrefix(planned.stop))
            self.micro_batches.append(self._micro_batch(planned, link))
            prefixes += [link.kept] if link.kept else []

    def schedule(self) -> list[tuple[Direction, MicroBatch]]:
        """Returns the order of all forward and backward passes. A prefix's two enclose those of its continuations.

        Call `link.release` after each backward pass.
        """
        order = []
        unfinished: list[MicroBatch] = []
        for micro in self.micro_batches:
            while len(unfinished) > len(micro.link.before):
                order.append((Direction.BACKWARD, unfinished.pop()))
            order.append((Direction.FORWARD, micro))
            unfinished.append(micro)
        return order + [(Direction.BACKWARD, micro) for micro in reversed(unfinished)]

    def forward_only(self) -> Iterator[MicroBatch]:
        """Yields the micro-batches for a caller that takes no gradient, and frees each prefix after its last use."""
        for direction, micro in self.schedule():
            if direction is Direction.FORWARD:
                yield micro
            else:
                micro.link.release()

    def filler(self) -> MicroBatch:
        """Returns a micro-batch of one token and no steps, for a rank that must keep pace with busier ones."""
        return self._micro_batch(Pass([]), Link())

    def _micro_batch(self, planned: Pass, link: Link) -> MicroBatch:
        start = planned.start
        members = [member for member in planned.members if len(self._segments[member].tokens) > start]
        segments = [self._segments[member] for member in members]
        # The kept prefix stands in the tree as zeros: only its length matters, and its images are not needed again.
        sequences = [np.pad(segment.tokens[start : planned.stop], (start, 0)) for segment in segments]
        instructions = [segment.instruction for segment in segments]
        tree = PrefixTree.build(sequences or [np.zeros(1, np.int64)], share=self._share, instructions=instructions)
        rows: dict[str, list[np.ndarray]] = {kind: [] for kind in self._kinds}
        nodes: dict[str, list[np.ndarray]] = {kind: [] for kind in self._kinds}
        for member, segment, path in zip(members, segments, tree.paths, strict=False):
            for kind, steps in segment.steps.items():
                is_here = (steps.positions >= start) & (steps.positions < len(path))
                rows[kind].append(self._rows[member][kind][is_here])
                nodes[kind].append(path[steps.positions[is_here]] - start)
        keys = set(keys_and_rows(tree.tokens[tree.tokens < 0])[0].tolist())
        contents = {key: item for segment in segments for key, item in segment.contents.items() if key in keys}
        return MicroBatch(
            replace(tree, contents=contents),
            link,
            {kind: self._joined(parts) for kind, parts in rows.items()},
            {kind: self._joined(parts) for kind, parts in nodes.items()},
        )

    def _table(self, columns: list[tuple[np.ndarray, ...]], factors: int) -> StepTable:
        return StepTable(
            self._joined(column[0] for column in columns),
            self._joined(column[1] for column in columns),
            self._joined((column[2] for column in columns), np.empty((0, factors), np.int64)),
            self._joined((column[3] for column in columns), np.empty((0, factors), np.float32)),
        )

    def _joined(self, parts: Iterable[np.ndarray], empty: np.ndarray | None = None) -> Tensor:
        start = np.empty(0, np.int64) if empty is None else empty
        return torch.from_numpy(np.concatenate([start, *parts])).to(self._device)
