"""The types that move between actors.

They hold NumPy arrays, which cross the object store without a copy. Never write to one.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

# The kinds of step. Each kind has its own head, and its own statistics.
TEXT = "text"
VISUAL = "visual"

PromptId = str | int
Messages = list[dict[str, Any]]


@dataclass(frozen=True)
class Prompt:
    """One row of data."""

    id: PromptId
    tokens: np.ndarray  # [length]
    content: str | Messages
    columns: Mapping[str, Any]  # only rewards may see these


@dataclass(frozen=True)
class Request:
    """What a rollout worker is told about a prompt."""

    prompt_id: PromptId
    tokens: np.ndarray  # [length]
    seed: int


@dataclass(frozen=True)
class Steps:
    """The decisions of one kind in a segment. A token or a video code has one factor; a step of bits has many."""

    positions: np.ndarray  # [steps], rising: the last input that each step saw
    choices: np.ndarray  # [steps, factors]
    logprobs: np.ndarray  # [steps, factors], as the sampler saw them

    def __len__(self) -> int:
        return len(self.positions)


@dataclass(frozen=True)
class Segment:
    """One causal sequence with positions from 0: a completion with its prompt, or a frame with its memory.

    Prefixes are shared wherever `tokens` are equal, so an input that is not a token (a step of bits, an image
    patch) must get an id that names its content.
    """

    tokens: np.ndarray  # [length], forced and chosen inputs alike
    steps: Mapping[str, Steps]  # by kind


@dataclass(frozen=True)
class Trajectory:
    """One candidate."""

    segments: tuple[Segment, ...]
    text: str = ""
    truncated: bool = False

    def count(self, kind: str | None = None) -> int:
        """The number of steps of one kind, or of all kinds."""
        return sum(len(s) for segment in self.segments for k, s in segment.steps.items() if kind in (None, k))

    def text_ids(self) -> list[int]:
        return [t for s in self.segments if TEXT in s.steps for t in s.steps[TEXT].choices[:, 0].tolist()]


@dataclass(frozen=True)
class Group:
    """The trajectories of one prompt."""

    prompt_id: PromptId
    version: int
    proposer: str
    trajectories: tuple[Trajectory, ...]
    diagnostics: Mapping[str, float] = field(default_factory=dict)


# What the reference says of a group. For each trajectory and kind, one row a step, segment by segment:
# log-probabilities [steps, factors], logits [steps, factors, classes] or hidden states [steps, width].
ReferenceScores = list[dict[str, np.ndarray]]
