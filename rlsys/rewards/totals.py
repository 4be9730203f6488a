"""Several rewards as one."""

import math
from collections.abc import Sequence

from rlsys.config.schema import RewardConfig


def total_rewards(configs: Sequence[RewardConfig], scores: Sequence[Sequence[float | None]]) -> list[float | None]:
    """The weighted sum for each trajectory, from [rewards][trajectories]. None where no reward with a weight scored."""
    counted = [config.weight != 0 for config in configs]
    totals = []
    for column in zip(*scores, strict=True):
        parts = [
            config.weight * score
            for config, score, counts in zip(configs, column, counted, strict=True)
            if score is not None and (counts or not any(counted))
        ]
        totals.append(math.fsum(parts) if parts else None)
    return totals
