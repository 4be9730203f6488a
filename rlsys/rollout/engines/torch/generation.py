"""One request in the torch engine: its candidates, and how its proposer takes them from step to step."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from rlsys.rollout.candidates import Candidate, Lineage, TrajectoryFormat
from rlsys.rollout.engines.torch.decoder import Arrival
from rlsys.rollout.proposers.params import SamplingParams, Turn, random_streams
from rlsys.rollout.proposers.search import NO_TOKEN, BeamSearch
from rlsys.trajectory import Group, Request


@dataclass(frozen=True)
class Proposal:
    """For one row: the class sampled for each factor, or in a search its likeliest tokens."""

    choices: list[int]
    logprobs: list[float]


class Generation:
    """A request from its arrival to its group. A member is an index into `candidates`."""

    def __init__(
        self, request: Request, params: SamplingParams, turn: Turn | None, trajectory_format: TrajectoryFormat[Any]
    ) -> None:
        self.request = request
        self.params = params
        self.turn = turn
        self._format = trajectory_format
        self.candidates: list[Candidate] = [trajectory_format.start(request) for _ in range(params.width)]
        self.streams = [] if params.search else random_streams(request.seed, params.width, turn)
        self.live = list(range(params.width))  # the members that are rows of the decoder, in its order
        self.first_length = len(self.candidates[0].prefix)  # of what all its rows start with
        self.most_added = trajectory_format.most_added(request)
        self.prefilled = 0
        self._search = BeamSearch(params.width, params.search) if params.search else None
        self._fed = 0  # how many of each candidate's `added` the decoder has read
        self._origins = np.arange(params.width)  # each member's ancestor at the start of the segment
        self._parents: list[np.ndarray] = []  # those origins, for each finished segment

    @property
    def is_done(self) -> bool:
        return all(self.candidates[member].is_done for member in self._returned())

    @property
    def starts_segment(self) -> bool:
        """Whether its rows have a new prefix, with which they must join the decoder again."""
        return not self.candidates[self.live[0]].added

    @property
    def added(self) -> int:
        """By how many tokens each of its rows is longer than `first_length` now."""
        return len(self.candidates[self.live[0]].prefix) + self._fed - self.first_length

    def cache_key(self, row: int) -> Hashable:
        """Returns the key under which the decoder keeps one of its rows, until that joins again."""
        return self.turn.episode if self.turn else (self, row)

    def arrival(self) -> Arrival:
        """Returns its rows for the decoder, with all the inputs that count as read."""
        live = [self.candidates[member] for member in self.live]
        sequences = [np.append(row.prefix, np.array(row.added[: self._fed], np.int64)) for row in live]
        return Arrival(sequences, live[0].instruction, group=hash((self.request.seed, self.params.width)))

    def chooses(self, member: int) -> bool:
        """Returns whether a member takes a step now. It does not while forced inputs are still to be read."""
        return len(self.candidates[member].added) == self._fed

    def step(self, proposals: dict[int, Proposal], version: int) -> list[int]:
        """Takes a proposal from that `version` of the weights for each member that `chooses`.

        Returns the parent of each row, among its former rows.
        """
        parents: Sequence[int] = range(self.params.width)
        if self._search:
            parents = self._search_step(self._search, proposals, version)
        else:
            for member, proposal in proposals.items():
                self.candidates[member].take(proposal.choices, proposal.logprobs)
                self.candidates[member].versions.append(version)
        former_rows = {member: row for row, member in enumerate(self.live)}
        self.live = [member for member, candidate in enumerate(self.candidates) if not candidate.is_done]
        rows = [former_rows[parents[member]] for member in self.live]
        if self.is_done or self.starts_segment:
            self._end_segment()
        return rows

    def next_inputs(self) -> list[int]:
        """Returns the id that each row reads next, and counts those as read."""
        self._fed += 1
        return [self.candidates[member].added[self._fed - 1] for member in self.live]

    def preempt(self) -> None:
        """Takes it out of the decoder before its rows have read their next inputs. Its next `arrival` has those."""
        self._fed += 1

    def group(self) -> Group:
        """Returns the result, once it `is_done`."""
        lineage = Lineage(self._search.scores() if self._search else None, np.stack(self._parents))
        returned = [self.candidates[member] for member in self._returned()]
        group = self._format.group(self.request, returned, lineage)
        pairs = zip(group.trajectories, returned, strict=True)
        trajectories = tuple(replace(trajectory, versions=candidate.versions) for trajectory, candidate in pairs)
        return replace(group, trajectories=trajectories, prefilled=self.prefilled)

    def _returned(self) -> Sequence[int]:
        return self._search.returned if self._search else range(self.params.width)

    def _search_step(self, search: BeamSearch, proposals: dict[int, Proposal], version: int) -> list[int]:
        tokens = np.array([proposal.choices for proposal in proposals.values()])
        logprobs = np.array([proposal.logprobs for proposal in proposals.values()])
        parents, *step = (part.tolist() for part in search.choose(list(proposals), tokens, logprobs))
        self._inherit(parents)
        for candidate, token, logprob in zip(self.candidates, *step, strict=True):
            if token != NO_TOKEN:
                candidate.take([token], [logprob])
                candidate.versions.append(version)
        return parents

    def _inherit(self, parents: list[int]) -> None:
        """Gives each member the history of its parent. A parent's first child is the parent itself, and no copy."""
        self.candidates = [
            self.candidates[parent].fork() if parent in parents[:member] else self.candidates[parent]
            for member, parent in enumerate(parents)
        ]
        self._origins = self._origins[parents]

    def _end_segment(self) -> None:
        if self._search:
            self._inherit(self._search.end_segment().tolist())
        self._parents.append(self._origins)
        self._origins = np.arange(self.params.width)
        self._fed = 0
