"""The learning rate of each batch."""

import math

from rlsys.config.schema import OptimizerConfig


def learning_rate(config: OptimizerConfig, batch: int, total: int) -> float:
    """Batches count from 0. The warm-up reaches `lr` on its last batch; the decay would end one batch after the run."""
    if batch < config.warmup_steps:
        return config.lr * (batch + 1) / config.warmup_steps
    if config.decay == "constant":
        return config.lr
    done = (batch - config.warmup_steps) / (total - config.warmup_steps)
    left = 1 - done if config.decay == "linear" else (1 + math.cos(math.pi * done)) / 2
    return config.lr * (config.final_lr_ratio + (1 - config.final_lr_ratio) * left)
