"""What a reward actor does."""

import random
import sys

import numpy as np

from rlsys.config import Config
from rlsys.rewards.function import load_rewards
from rlsys.trajectory import Group, Prompt


class RewardWorker:
    def __init__(self, config: Config) -> None:
        self._rewards = load_rewards(config.rewards)

    def score(self, index: int, prompt: Prompt, group: Group, seed: int) -> list[float | None]:
        """Scores a group with one reward. Seeding the global generators lets a reward that draws from them repeat."""
        seed = (seed + index) % 2**32
        random.seed(seed)
        np.random.seed(seed)
        if torch := sys.modules.get("torch"):
            torch.manual_seed(seed)
        return self._rewards[index].score(prompt, group)
