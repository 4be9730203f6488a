"""What a config must satisfy beyond the type of each field."""

import re

from rlsys.config.algorithm import complete_algorithm
from rlsys.config.options import check_bounds
from rlsys.config.schema import Config
from rlsys.errors import InputError

# Metrics that `reward/NAME` and `eval/NAME` would hide.
_TAKEN_NAMES = {"mean", "std", "reward", "unscored", "tied_groups", "length", "truncated"}


def complete_and_check(config: Config) -> None:
    """Fills in the defaults that depend on other keys, and raises InputError for the first fault."""
    complete_algorithm(config.algorithm)
    check_bounds(config)
    _name_rewards(config)
    rollout, algorithm = config.rollout, config.algorithm
    if rollout.min_new_tokens > rollout.max_new_tokens:
        raise InputError(
            f"rollout.min_new_tokens: {rollout.min_new_tokens} is above max_new_tokens ({rollout.max_new_tokens})"
        )
    if "" in rollout.stop:
        raise InputError("rollout.stop: an empty string would end every completion at once")
    if rollout.group_size < 2 and algorithm.advantage != "gae" and ":" not in algorithm.advantage:
        raise InputError(f"rollout.group_size: the advantage {algorithm.advantage} needs groups of 2 or more")
    if rollout.group_size < 2 and rollout.tie_retries:
        raise InputError("rollout.tie_retries: a group of one always ties; raise rollout.group_size")
    if algorithm.skip_truncated and rollout.min_new_tokens == rollout.max_new_tokens:
        raise InputError("algorithm.skip_truncated: with min_new_tokens = max_new_tokens, nothing would be trained")
    if algorithm.mini_batches > config.data.prompts_per_step:
        raise InputError(
            f"algorithm.mini_batches: {algorithm.mini_batches} is more than the "
            f"{config.data.prompts_per_step} groups of a batch (data.prompts_per_step)"
        )
    if config.sync.offline and config.sync.interval != 1:
        raise InputError("sync.interval: has no meaning with sync.offline, where rollout never takes new weights")
    if config.eval.group_size > 1 and config.eval.temperature == 0:
        raise InputError("eval.group_size: greedy completions are all the same; set eval.temperature above 0")
    if config.cluster.learner.workers > 1 and config.cluster.learner.gpus not in ("auto", 0):
        gpus = float(config.cluster.learner.gpus)
        if gpus <= 0.5:
            raise InputError(f"cluster.learner.gpus: two ranks cannot share a card, so ask for over 0.5, not {gpus}")


def _name_rewards(config: Config) -> None:
    if not config.rewards:
        raise InputError("rewards: name at least one, as in `rewards: [{fn: exact_match}]`")
    seen: set[str] = set()
    for index, reward in enumerate(config.rewards):
        if reward.name is None:
            # A malformed `fn` gets its own message when it is loaded.
            reward.name = re.sub(r"\W", "_", reward.fn.rpartition(":")[2]) or "reward"
            if reward.name in _TAKEN_NAMES:
                reward.name += "_fn"
        if not re.fullmatch(r"[\w.-]+", reward.name):
            raise InputError(f"rewards[{index}].name: {reward.name!r} may hold only letters, digits, _ . and -")
        if reward.name in seen | _TAKEN_NAMES:
            raise InputError(f"rewards[{index}].name: {reward.name!r} is taken in the metrics; set another name")
        seen.add(reward.name)
