"""Completions of text, in the torch engine."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from rlsys.rollout.candidates import Candidate, Lineage
from rlsys.rollout.completions import Completions
from rlsys.rollout.diagnostics import diagnose
from rlsys.trajectory import TEXT, Group, Request


class TextCandidate(Candidate):
    """A completion that grows until an end token, a stop string or `rollout.max_new_tokens`."""

    kind = TEXT

    def __init__(self, request: Request, completions: Completions) -> None:
        super().__init__(request.tokens, {picture.key: picture for picture in request.pictures})
        self._completions = completions
        self.banned = completions.banned(0)
        self.logprobs: list[float] = []
        self.has_ended = False

    def take(self, choices: Sequence[int], logprobs: Sequence[float]) -> None:
        config = self._completions.config
        self.added += choices
        self.logprobs += logprobs
        self.banned = self._completions.banned(len(self.added))
        self.has_ended = len(self.added) > config.min_new_tokens and self._completions.ends(self.added)
        self.is_done = self.has_ended or len(self.added) == config.max_new_tokens


@dataclass(frozen=True)
class TextFormat:
    """The `TrajectoryFormat` of a policy that writes text."""

    completions: Completions

    def start(self, request: Request) -> TextCandidate:
        return TextCandidate(request, self.completions.within(request))

    def most_added(self, request: Request) -> int:
        return self.completions.within(request).config.max_new_tokens

    def group(self, request: Request, candidates: Sequence[TextCandidate], lineage: Lineage) -> Group:
        completions = self.completions.within(request)
        trajectories = []
        for candidate in candidates:
            steps = np.array(candidate.added, np.int32), np.array(candidate.logprobs, np.float32)
            trajectories.append(
                completions.trajectory(request.tokens, request.pictures, *steps, ended=candidate.has_ended)
            )
        return Group(tuple(trajectories), diagnose(trajectories, lineage.search_scores, frames=False))
