"""What the driver knows of generated groups: texts and rewards, and no tensors but a few pictures to save."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from rlsys.trajectory import Group, Pixels, Prompt, message_text

EXAMPLES = 3  # groups of a batch that the report shows
_TIE = 1e-6

# Of each trained trajectory, by (slot of its group, place in the group).
Advantages = dict[tuple[int, int], float]


@dataclass(frozen=True)
class Completion:
    text: str
    length: int  # in steps
    truncated: bool
    forced: int = 0  # the inputs that are no steps


def completions_of(group: Group) -> list[Completion]:
    texts = ("\n".join(f"{m['role']}: {message_text(m)}" for m in t.turns) or t.text for t in group.trajectories)
    return [
        Completion(text, t.count(), t.truncated, max(0, sum(len(s.tokens) for s in t.segments) - t.count()))
        for text, t in zip(texts, group.trajectories, strict=True)
    ]


@dataclass(frozen=True)
class ScoredGroup:
    prompt: Prompt
    ref: Any  # of the Group, in the object store
    completions: Sequence[Completion]
    scores: dict[str, list[float | None]]  # by reward name, as the rewards gave them
    rewards: list[float | None]  # their weighted sum, in which a missing score is the group's mean
    trained: list[float | None]  # the same among the trajectories that are trained, and None for the others
    diagnostics: Mapping[str, Any] = field(default_factory=dict)  # the proposer's
    measures: Mapping[str, float] = field(default_factory=dict)  # of a held-out video
    pixels: Pixels | None = None
    logged: Mapping[str, list[float]] = field(default_factory=dict)  # the rewards' own metrics, as REWARD/NAME
    extras: Mapping[str, list[Any]] = field(default_factory=dict)  # and their values for each trajectory

    @property
    def tied(self) -> bool:
        rewards = [reward for reward in self.trained if reward is not None]
        return len(rewards) < 2 or max(rewards) - min(rewards) <= _TIE


@dataclass(frozen=True)
class Batch:
    version: int
    groups: list[ScoredGroup]
    references: list[Any] | None  # of each group's ReferenceScores, in the object store
    replaced: int  # groups that tied and were thrown away
    seconds: dict[str, float]  # by phase
