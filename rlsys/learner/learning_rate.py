"""The learning rate of each batch."""

import math
from dataclasses import replace

from rlsys.config.schema import Config, OptimizerConfig

# AdamW moves each weight by about its rate, so a value moves by about rate x width: 0.1 an update, whatever the model.
_AUTO_VALUE_STEP = 0.1


def learning_rate(config: OptimizerConfig, batch: int, total: int) -> float:
    """Batches count from 0. The warm-up reaches `lr` on its last batch; the decay would end one batch after the run."""
    if batch < config.warmup_steps:
        return config.lr * (batch + 1) / config.warmup_steps
    if config.decay == "constant":
        return config.lr
    done = (batch - config.warmup_steps) / (total - config.warmup_steps)
    left = 1 - done if config.decay == "linear" else (1 + math.cos(math.pi * done)) / 2
    return config.lr * (config.final_lr_ratio + (1 - config.final_lr_ratio) * left)


def value_learning_rate(config: Config, width: int, batch: int) -> float:
    """Returns the rate of a value head with `width` inputs: `algorithm.value_lr`, under the policy's schedule."""
    peak = config.algorithm.value_lr
    if peak == "auto":
        peak = _AUTO_VALUE_STEP / width
    elif peak == "policy":
        peak = config.optimizer.lr
    assert peak is not None
    return learning_rate(replace(config.optimizer, lr=peak), batch, config.run.steps)
