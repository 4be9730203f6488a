"""What a reward actor does."""

import random
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from rlsys.config.schema import Config
from rlsys.rewards.arguments import RewardInputs, TrainerState
from rlsys.rewards.conventions import Scores
from rlsys.rewards.function import Reward
from rlsys.rewards.model import RewardModel
from rlsys.trajectory import Group, Measures, Prompt


class RewardWorker:
    """Runs the rewards of the config that are assigned to `role`. `context` is the data's `reward_context`."""

    def __init__(self, config: Config, context: Any = None, role: str = "reward") -> None:
        self._config = config
        self._context = context
        self._rewards = {
            index: Reward(config, index) for index, settings in enumerate(config.rewards) if settings.role == role
        }
        models = [reward.function for reward in self._rewards.values() if isinstance(reward.function, RewardModel)]
        for model in models:
            model.load()
        self._networks = [*models, *config.kind.reward_models()] if role == "reward" else models

    def score(
        self, index: int, groups: Sequence[tuple[Prompt, Group]], seed: int, state: TrainerState | None = None
    ) -> list[Scores]:
        """Returns each group's scores from the reward `config.rewards[index]`.

        The global random generators are seeded first, so that a reward that draws from them is repeatable.
        """
        seed = (seed + index) % 2**32
        random.seed(seed)
        np.random.seed(seed)
        if torch := sys.modules.get("torch"):
            torch.manual_seed(seed)
        return self._rewards[index].score(
            [RewardInputs(self._config, *pair, state or TrainerState(), self._context) for pair in groups]
        )

    def sleep(self) -> None:
        """Offloads its models from the GPU, until `wake`."""
        from rlsys.model.offload import Offloaded  # a worker without a GPU does without torch

        self._offloaded = Offloaded(self._networks)

    def wake(self) -> None:
        """Moves its models back to the GPU."""
        self._offloaded.reload()

    def measure(self, prompt: Prompt, group: Group) -> Measures:
        """Returns the kind's measures, such as PSNR, of a group with pixels for a held-out prompt."""
        return self._config.kind.measure(prompt, group, self._context)
