"""The inputs from which a reward function's arguments are built, for one group."""

import copy
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from rlsys.config.schema import Config
from rlsys.data.answers import find_answer
from rlsys.trajectory import Group, Prompt, Trajectory


@dataclass(frozen=True)
class TrainerState:
    """The fields of transformers' `TrainerState` that reward functions read."""

    global_step: int = 0
    max_steps: int = 0
    epoch: float = 0.0


@dataclass(frozen=True)
class RewardInputs:
    """One prompt, the group generated for it, and all else that a reward function may be told about them."""

    config: Config
    prompt: Prompt
    group: Group
    state: TrainerState = TrainerState()
    context: Any = None  # the data's `reward_context`

    @property
    def size(self) -> int:
        return len(self.group.trajectories)

    @property
    def has_answer(self) -> bool:
        """Whether the row has a column for the answer, which may still be empty."""
        return find_answer(self.prompt.columns, self.prompt.answer_column)[0] is not None

    @property
    def answer(self) -> Any:
        return copy.deepcopy(find_answer(self.prompt.columns, self.prompt.answer_column)[1])

    def answers(self) -> list[Any]:
        """Returns a copy of the row's answer for each trajectory."""
        return [self.answer for _ in range(self.size)]

    def truncated(self) -> list[bool]:
        """Returns whether each trajectory was cut off by a limit."""
        return [trajectory.truncated for trajectory in self.group.trajectories]

    def lists(self) -> dict[str, list[Any]]:
        """Returns the arguments by name, each with an item for each trajectory.

        They are copies, so a function that changes them affects no other.
        """
        prompt = self.prompt
        trajectories = self.group.trajectories

        def repeated(value: Any) -> list[Any]:
            return [copy.deepcopy(value) for _ in trajectories]

        columns = {**({"answer": self.answer} if self.has_answer else {}), **prompt.columns}
        arguments = {name: repeated(value) for name, value in {"prompts": prompt.content, **columns}.items()}
        arguments["completions"] = [
            trajectory.text if isinstance(prompt.content, str) else _messages(trajectory) for trajectory in trajectories
        ]
        arguments["completion_ids"] = [trajectory.ids() for trajectory in trajectories]
        arguments.setdefault("truncated", self.truncated())  # a column of that name comes first
        if self.config.env.is_on:
            arguments["turns"] = list(map(_messages, trajectories))
            arguments["environment_rewards"] = [trajectory.environment_reward for trajectory in trajectories]
        return arguments | self.config.kind.reward_arguments(prompt, self.group, self.context)

    def decoded_texts(self) -> tuple[str, list[str]]:
        """Returns the decoded prompt, and the prompt with each response, special tokens included."""
        tokenizer = _tokenizer(self.config.model.folder(), self.config.kind.sees_images)

        def decode(ids: np.ndarray) -> str:
            return tokenizer.decode(ids[ids >= 0].tolist(), special=True)

        return decode(self.prompt.tokens), [
            decode(np.append(trajectory.segments[-1].tokens, trajectory.ids()[-1:]).astype(int))
            for trajectory in self.group.trajectories
        ]


@cache
def _tokenizer(folder: Path, vision: bool) -> Any:
    """Returns the model's tokenizer. It is imported late, since that costs a reward worker seconds."""
    from rlsys.model.tokenizer import Tokenizer

    return Tokenizer(folder, vision=vision)


def _messages(trajectory: Trajectory) -> Any:
    return copy.deepcopy(trajectory.turns) or [{"role": "assistant", "content": trajectory.text}]


def read_only(array: np.ndarray) -> np.ndarray:
    """Returns a view through which a reward function cannot change the array."""
    return np.broadcast_to(array, array.shape)
