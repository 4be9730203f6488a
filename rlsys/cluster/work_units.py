"""How a batch's prompts are cut into work units, each of which is one call to a rollout worker.

Without an environment a worker has one unit at a time, so what shares a pass follows from the unit alone, and a run
repeats bit for bit. Episodes wait for their environments, so there a worker has several, and the clock plays a part. A
unit of episodes is one call to an environment worker, which has a rollout worker for its turns until it is done.
In streaming, each training group is a unit.
"""

import math

from rlsys.config.schema import Config

_UNIT_EPISODES = 64
_MOST_WAVES = 4  # a unit of text fills the engine this many times at most, since rewards wait for its end


def environment_calls(config: Config) -> int:
    """Returns how many units an environment worker has in flight: enough to fill it, while some are nearly done."""
    episodes = config.rollout.group_size if config.sync.streaming else _UNIT_EPISODES
    return 2 * math.ceil(config.env.max_episodes / episodes)


def rollout_calls(config: Config) -> int:
    """Returns how many units a rollout worker has in flight."""
    if not config.env.is_on:
        return 2 * wave_size(config, config.rollout.group_size) if config.sync.streaming else 1
    units = environment_calls(config) * config.cluster.environment.workers
    return max(2, math.ceil(units / config.cluster.rollout.workers))


def unit_size(config: Config, workers: int, prompts: int, sequences_each: int) -> int:
    """Returns the prompts in one work unit. That follows from the config and the workers, never from timing."""
    rollout = config.rollout
    units = workers * rollout.units_per_worker if workers > 1 else 1
    if config.env.is_on:
        sequences = _UNIT_EPISODES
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
