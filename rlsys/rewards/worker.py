"""What a reward actor does."""

import random
import sys

import numpy as np

from rlsys.config import Config
from rlsys.episodes import read_clip
from rlsys.rewards.arguments import offer
from rlsys.rewards.function import load_rewards
from rlsys.rewards.measures import measure
from rlsys.trajectory import Group, Pixels, Prompt


class RewardWorker:
    def __init__(self, config: Config, background: np.ndarray | None = None) -> None:
        self._config, self._rewards, self._background = config, load_rewards(config), background

    def score(self, index: int, prompt: Prompt, group: Group, seed: int) -> list[float | None]:
        """Scores a group with one reward. Seeding the global generators lets a reward that draws from them repeat."""
        seed = (seed + index) % 2**32
        random.seed(seed)
        np.random.seed(seed)
        if torch := sys.modules.get("torch"):
            torch.manual_seed(seed)
        return self._rewards[index].score(prompt, offer(prompt, group, self._background))

    def measure(self, prompt: Prompt, pixels: Pixels) -> dict[str, float]:
        assert prompt.clip and self._background is not None
        return measure(self._config, pixels, read_clip(prompt.clip)[2:], self._background)
