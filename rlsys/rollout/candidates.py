"""What the torch engine's token loop asks of a kind of policy: what a step is, and what its steps add up to."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, Self, TypeVar

import numpy as np

from rlsys.trajectory import Group, Instruction, Request


class Candidate(ABC):
    """One trajectory while it grows. The model reads `prefix` and then `added`, and the next step follows those.

    A candidate begins a new segment by replacing `prefix` and emptying `added`. All of a group do so at the same step.
    """

    kind: str  # of its next step
    banned: Sequence[int] = ()  # the tokens that its next step may not choose
    is_done = False
    instruction: Instruction | None = None

    def __init__(self, prefix: np.ndarray, contents: Mapping[int, Any] | None = None) -> None:
        self.prefix = prefix
        self.added: list[int] = []
        self.versions: list[int] = []  # of the weights that chose each step
        self.contents = contents or {}  # by key, what its content ids stand for

    @abstractmethod
    def take(self, choices: Sequence[int], logprobs: Sequence[float]) -> None:
        """Records a step, given a choice and its log-probability for each factor. It may add forced inputs too."""

    def fork(self) -> Self:
        """Returns a candidate with the same history, which grows apart from this one. Only a search calls it."""
        twin = copy.copy(self)
        vars(twin).update({name: list(value) for name, value in vars(self).items() if isinstance(value, list)})
        return twin


@dataclass(frozen=True)
class Lineage:
    """How the returned candidates of a group came about."""

    search_scores: np.ndarray | None  # [returned]; None where they were sampled
    parents: np.ndarray  # [segments, rows]: for each row at a segment's end, its ancestor at that segment's start


C = TypeVar("C", bound=Candidate)


class TrajectoryFormat(Protocol[C]):
    """How the trajectories of one kind of policy are laid out in steps."""

    def start(self, request: Request) -> C:
        """Returns a candidate that has taken no step."""

    def most_added(self, request: Request) -> int:
        """Returns by how many tokens a segment may be longer than the first `prefix`."""

    def group(self, request: Request, candidates: Sequence[C], lineage: Lineage) -> Group:
        """Returns candidates that are done as a group."""
