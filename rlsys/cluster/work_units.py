"""How a batch's prompts are cut into work units, each of which is one call to a rollout worker.

Without an environment a worker has one unit at a time, so what shares a pass follows from the unit alone, and a run
repeats bit for bit. Episodes wait for their environments, so there a worker has several, and the clock plays a part.
"""

import math

from rlsys.config.schema import Config

_EPISODE_CALLS = 4
_MOST_WAVES = 4  # a unit of text fills the engine this many times at most, since rewards wait for its end


def rollout_calls(config: Config) -> int:
    """Returns how many units a rollout worker has in flight."""
    widest = max(config.sequences(evaluation=False), config.sequences(evaluation=True))
    return max(1, min(_EPISODE_CALLS, config.rollout.max_sequences // widest)) if config.env.is_on else 1


def unit_size(config: Config, workers: int, prompts: int, sequences_each: int) -> int:
    """Returns the prompts in one work unit. That follows from the config and the workers, never from timing."""
    rollout = config.rollout
    units = workers * rollout.units_per_worker if workers > 1 else 1
    if config.env.is_on:
        sequences = rollout.max_sequences // rollout_calls(config)
    else:
        # Completions end at different times, and those that wait take their places. Videos all end together.
        sequences = rollout.max_sequences * (_MOST_WAVES if config.kind.writes_text else 1)
    return max(1, min(math.ceil(prompts / units), sequences // sequences_each))


def waves(config: Config, prompts: int, sequences_each: int) -> int:
    """Returns how many times a unit of `prompts` fills an engine."""
    return math.ceil(prompts / wave_size(config, sequences_each))


def wave_size(config: Config, sequences_each: int) -> int:
    """Returns how many groups fill an engine once. No call to a reference or a reward gets more."""
    return max(1, config.rollout.max_sequences // sequences_each)
