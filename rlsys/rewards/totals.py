"""Combining several rewards into one, and choosing the reward by which pass@k is measured."""

import math
from collections.abc import Sequence
from dataclasses import replace
from statistics import mean

from rlsys.config.schema import Config, RewardConfig
from rlsys.rewards.conventions import Scores
from rlsys.trajectory import GroupRecord


def with_totals(config: Config, group: GroupRecord, by_reward: Sequence[Scores | None]) -> GroupRecord:
    """Returns a group with the scores of each of the job's rewards that applies to it, and with their sums."""
    applied = [(reward, scores) for reward, scores in zip(config.rewards, by_reward, strict=True) if scores]
    configs = [reward for reward, _ in applied]
    named = {str(reward.name): scores for reward, scores in applied}
    group = replace(group, reward_failures={name: named[name].failures for name in named if named[name].failures})
    # A trajectory for which one reward failed is in the statistics of none.
    failed = group.failed_members
    values = {
        name: [None if member in failed else value for member, value in enumerate(scores.values)]
        for name, scores in named.items()
    }
    skipped = [config.algorithm.skip_truncated and completion.truncated for completion in group.completions]
    if not applied:  # a teacher alone trains it
        return replace(group, rewards=[None] * len(skipped), trained=[None if skip else 0.0 for skip in skipped])
    return replace(
        group,
        scores=values,
        rewards=total_rewards(configs, list(values.values())),
        # Summed again, or a skipped completion would move the mean that stands in for a missing score.
        trained=total_rewards(configs, list(values.values()), skipped),
        logged={f"{name}/{key}": numbers for name in named for key, numbers in named[name].metrics.items()},
        extras={f"{name}/{key}": column for name in named for key, column in named[name].extras.items()},
    )


def total_rewards(
    configs: Sequence[RewardConfig], scores: Sequence[Sequence[float | None]], left_out: Sequence[bool] = ()
) -> list[float | None]:
    """Returns the weighted sum for each trajectory of one group, from `scores` as [rewards][trajectories].

    A missing score counts as the group's mean of that reward, so it neither helps nor harms. A trajectory that no
    reward with a weight scored gets None. So does one that is `left_out`, whose scores are in no mean.
    """
    if any(left_out):
        scores = [
            [None if is_left_out else score for score, is_left_out in zip(row, left_out, strict=True)] for row in scores
        ]
    rewards = [(config.weight, row) for config, row in zip(configs, scores, strict=True)]
    # Where no reward has a weight, whatever was scored totals 0.
    rewards = [(weight, row) for weight, row in rewards if weight] or rewards
    terms = [[weight * score for score in _filled(row)] for weight, row in rewards]
    scored = [any(score is not None for score in column) for column in zip(*(row for _, row in rewards), strict=True)]
    return [math.fsum(term[index] for term in terms) if is_scored else None for index, is_scored in enumerate(scored)]


def _filled(scores: Sequence[float | None]) -> list[float]:
    """Returns the scores with their mean for each None. A reward that scored nothing in the group adds nothing."""
    present = [score for score in scores if score is not None]
    if len(present) == len(scores):
        return present
    fill = mean(present) if present else 0.0  # exact, unlike fmean, so that equal scores still tie
    return [fill if score is None else score for score in scores]


def with_pass_of(config: Config) -> Config:
    """Returns the config with `eval.pass_of` filled in, if pass@k is asked for.

    Where sources have rewards of their own it stays open, and each source goes by its first reward that has a weight.
    """
    if any(reward.source for reward in config.rewards):
        return config
    if config.eval.pass_of is not None or not config.eval.pass_at or not config.rewards:
        return config
    first = next((reward for reward in config.rewards if reward.weight), config.rewards[0]).name
    return replace(config, eval=replace(config.eval, pass_of=first))
