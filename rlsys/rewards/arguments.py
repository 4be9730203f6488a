"""What there is to tell a reward function of one group."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from rlsys.column_names import plain_name
from rlsys.config import Config
from rlsys.episodes import read_clip
from rlsys.trajectory import TEXT, VISUAL, Group, Prompt, Trajectory

_ANSWERS = ("reward_model.ground_truth", "answer", "label", "labels", "solution", "ground_truth")
_ABSENT = object()


@dataclass(frozen=True)
class TrainerState:
    """The part of transformers' that rewards read."""

    global_step: int = 0
    max_steps: int = 0
    epoch: float = 0.0


@dataclass(frozen=True)
class Offer:
    config: Config
    prompt: Prompt
    group: Group
    state: TrainerState = TrainerState()
    background: np.ndarray | None = None

    @property
    def size(self) -> int:
        return len(self.group.trajectories)

    @property
    def has_answer(self) -> bool:
        return self._answer() is not _ABSENT

    @property
    def answer(self) -> Any:
        return copy.deepcopy(self._answer()) if self.has_answer else None

    def answers(self) -> list[Any]:
        return [self.answer for _ in range(self.size)]

    def lists(self) -> dict[str, list[Any]]:
        """By name, an item for each trajectory. What a function does to these reaches no other."""
        prompt, group, trajectories = self.prompt, self.group, self.group.trajectories

        def each(value: Any, duplicate: Callable[[Any], Any] = copy.deepcopy) -> list[Any]:
            return [duplicate(value) for _ in trajectories]

        columns = {**({"answer": self.answer} if self.has_answer else {}), **prompt.columns}
        offered = {name: each(value) for name, value in {"prompts": prompt.content, **columns}.items()}
        offered["completions"] = [t.text if isinstance(prompt.content, str) else _messages(t) for t in trajectories]
        offered["completion_ids"] = [trajectory.ids(VISUAL if prompt.clip else TEXT) for trajectory in trajectories]
        if self.config.env.is_on:
            offered["turns"] = list(map(_messages, trajectories))
            offered["environment_rewards"] = [trajectory.environment_reward for trajectory in trajectories]
        if group.pixels is not None:
            offered["frames" if prompt.clip else "drawn_images"] = [_read_only(own) for own in group.pixels]
        if prompt.clip:
            real = read_clip(prompt.clip)
            shared = {"seen_frames": real[:2], "real_frames": real[2:], "background": self.background}
            offered |= {name: each(value, _read_only) for name, value in shared.items()}
        return offered

    def spelled_out(self) -> tuple[str, list[str]]:
        """The prompt, and the prompt with each response, special tokens included."""
        tokenizer = _tokenizer(self.config.model.path, self.config.model.kind == "vision_language")
        wholes = [np.append(t.segments[0].tokens, t.ids()[-1:]).astype(int) for t in self.group.trajectories]
        first, *rest = (tokenizer.decode(ids[ids >= 0].tolist(), special=True) for ids in (self.prompt.tokens, *wholes))
        return first, rest

    def _answer(self) -> Any:
        given = self.config.data.answer_column
        found = (_look_up(self.prompt.columns, name) for name in ((given,) if given else _ANSWERS))
        return min((value for value in found if value is not _ABSENT), key=lambda value: value is None, default=_ABSENT)


def _look_up(columns: Mapping[str, Any], name: str) -> Any:
    """A dot leads into an object."""
    outer, dot, inner = name.partition(".")
    if name in columns or not dot:
        return columns.get(name, columns.get(plain_name(name), _ABSENT))
    return _look_up(columns[outer], inner) if isinstance(columns.get(outer), dict) else _ABSENT


@cache
def _tokenizer(path: str, vision: bool) -> Any:
    """Imported late, since it costs a reward worker seconds."""
    from rlsys.model_files import locate_model
    from rlsys.policies.tokenizer import Tokenizer

    return Tokenizer(locate_model(path), vision=vision)


def _messages(trajectory: Trajectory) -> Any:
    return copy.deepcopy(trajectory.turns) or [{"role": "assistant", "content": trajectory.text}]


def _read_only(array: np.ndarray) -> np.ndarray:
    return np.broadcast_to(array, array.shape)
