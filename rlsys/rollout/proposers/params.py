"""How the candidates of one request are chosen, and the random streams with which they are sampled."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Self

import numpy as np

from rlsys.config.schema import Config


@dataclass(frozen=True)
class Search:
    """A beam search in disjoint groups of `beams` each, which return their best `returned`."""

    beams: int
    returned: int = 1
    penalty: float = 0.0  # for a token that an earlier group has chosen
    commits: bool = False  # only a group's best beam outlives a segment


@dataclass(frozen=True)
class SamplingParams:
    """The count of rows that are decoded for a request, and their proposer. Each request may have its own."""

    width: int
    temperature: float = 1.0  # 0 takes the best, and records log-probabilities at 1
    top_p: float = 1.0
    top_k: int | None = None
    search: Search | None = None

    @classmethod
    def of(cls, config: Config, *, evaluation: bool) -> Self:
        """Returns those of a job's evaluation, or else of its training."""
        rollout = config.rollout
        width = config.sequences(evaluation=evaluation)
        proposer = config.proposer(evaluation=evaluation)
        if proposer == "sample":
            search = None
        elif evaluation:
            search = Search(width, commits=True)
        elif proposer == "beam":
            search = Search(width, returned=rollout.group_size)
        else:
            search = Search(rollout.beams, penalty=rollout.diversity_penalty)
        return cls(width, (config.eval if evaluation else rollout).temperature, rollout.top_p, rollout.top_k, search)

    @classmethod
    def of_sampled_evaluation(cls, config: Config) -> Self:
        """Returns those of an evaluation's `eval.samples`, which are drawn as the proposer `sample` would."""
        return cls(config.eval_samples, config.rollout.temperature, config.rollout.top_p, config.rollout.top_k)


@dataclass(frozen=True)
class Turn:
    """Marks a request of one row as a turn of an episode, whose cache the engine keeps until it is told to forget."""

    episode: Hashable
    member: int  # the episode's place in its group
    number: int  # from 0


def random_streams(seed: int, width: int, turn: Turn | None) -> list[np.random.Generator]:
    """Returns a generator for each row of a request. Its numbers depend on nothing else that the engine is doing."""
    places = [(turn.member, turn.number)] if turn else [(member, 0) for member in range(width)]
    return [np.random.default_rng([seed, *place]) for place in places]
