"""What the driver adds to a row of metrics.jsonl."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from statistics import fmean, pstdev
from typing import Any

import numpy as np

from rlsys.config.schema import Config, EvalConfig, RewardConfig
from rlsys.trajectory import TEXT, VISUAL, Batch, GroupRecord, Share

_COUNTS = ("images", "unfinished_images", "turns", "segments", "timed_out")


def batch_metrics(batch: Batch, step: int) -> dict[str, Any]:
    """Returns the reward, rollout and staleness metrics of the generated batch that `step` trained on."""
    groups = batch.groups
    diagnostics = [group.diagnostics for group in groups if group.completions]
    return {
        **_rewards([group for group in groups if group.scores]),
        **_by_source("source", groups),
        **_lengths("rollout", groups),
        **_failed("rollout", [*groups, *batch.replaced]),
        "rollout/distinct": _mean(found["unique_trajectories"] for found in diagnostics),
        "rollout/collapsed_groups": _mean(found["unique_trajectories"] == 1 for found in diagnostics),
        "rollout/difference": _mean(found["mean_pairwise_token_difference_fraction"] for found in diagnostics),
        "rollout/replaced_groups": len(batch.replaced),
        "rollout/prefilled": sum(group.prefilled for group in (*groups, *batch.replaced)),
        **_staleness(batch, step - 1),
        **({f"groups/{name}": count for name, count in asdict(batch.backlog).items()} if batch.backlog else {}),
    }


def _rewards(groups: Sequence[GroupRecord]) -> dict[str, Any]:
    """Returns the `reward/` metrics of the groups that have any reward, if there are some."""
    if not groups:
        return {}
    scored = [reward for group in groups for reward in group.rewards if reward is not None]
    return {
        "reward/mean": _mean(scored),
        "reward/std": pstdev(scored) if scored else None,
        **_within_groups("reward", groups),
        **_by_reward("reward", groups),
        **_unscored("reward", groups),
        "reward/tied_groups": _mean(
            group.tied for group in groups if len(group.completions) > len(group.failed_members)
        ),
    }


def _by_source(prefix: str, groups: Sequence[GroupRecord]) -> dict[str, Any]:
    """Returns the mean reward and length, and the number of groups, of each source of a mixture that has groups."""
    metrics: dict[str, Any] = {}
    for name in dict.fromkeys(group.prompt.source for group in groups if group.prompt.source):
        own = [group for group in groups if group.prompt.source == name]
        metrics[f"{prefix}/{name}/reward"] = _mean(reward for group in own for reward in group.rewards)
        metrics[f"{prefix}/{name}/length"] = _mean(each.length for group in own for each in group.completions)
        metrics[f"{prefix}/{name}/groups"] = len(own)
    return metrics


def _staleness(batch: Batch, version: int) -> dict[str, float]:
    """Returns the mean and the most versions by which a batch's steps lag the `version` that trains them."""
    steps = Counter[int]()  # by lag
    for completion in (completion for group in batch.groups for completion in group.completions):
        for sampled_by, count in completion.steps_by_version.items():
            steps[max(0, version - sampled_by)] += count  # a later one is from before a return to a checkpoint
    steps = steps or Counter([version - batch.version])  # every episode failed
    mean = sum(lag * count for lag, count in steps.items()) / steps.total()
    return {"policy/staleness": mean, "policy/staleness_max": max(steps)}


def measured(row: Mapping[str, Any], beta: float) -> dict[str, Any]:
    """Returns a row of metrics.jsonl without the zeros that stand in for what a run does not compute.

    Those are the divergence where its weight `beta` is 0, and the statistics of a kind of step that it has none of.
    """
    absent = tuple(f"{kind}/" for kind in (TEXT, VISUAL) if row.get(f"{kind}/steps") == 0)
    absent += () if beta else ("reference/divergence",)
    return {key: value for key, value in row.items() if not key.startswith(absent)}


def eval_metrics(groups: Sequence[GroupRecord], config: Config) -> dict[str, Any]:
    """Returns the `eval/` metrics of an evaluation's groups."""
    by_source = {key: value for key, value in _by_source("eval/source", groups).items() if key.endswith("/reward")}
    return _held_out(groups, "eval") | pass_metrics(groups, config.eval, config.rewards) | by_source


def sampled_metrics(groups: Sequence[GroupRecord]) -> dict[str, Any]:
    """Returns the `eval/sampled/` metrics of the groups that an evaluation sampled for `eval.samples`."""
    return _held_out(groups, "eval/sampled") | _within_groups("eval/sampled", groups)


def _within_groups(prefix: str, groups: Sequence[GroupRecord]) -> dict[str, float | None]:
    """Returns what RL has to learn from: the means over the groups of their best reward, and of their deviation."""
    scored = [rewards for group in groups if (rewards := [reward for reward in group.rewards if reward is not None])]
    return {
        f"{prefix}/group_best": _mean(map(max, scored)),
        f"{prefix}/group_std": _mean(float(np.std(rewards)) for rewards in scored),
    }


def _pooled(values: Sequence[Any]) -> float | None:
    """Returns one measure over all groups. A share of nothing is None."""
    if not isinstance(values[0], Share):
        return fmean(values)
    total = sum(share.total for share in values)
    return sum(share.count for share in values) / total if total else None


def _held_out(groups: Sequence[GroupRecord], prefix: str) -> dict[str, Any]:
    reward = _mean(reward for group in groups for reward in group.rewards)
    measures = {f"{prefix}/{name}": _pooled([group.measures[name] for group in groups]) for name in groups[0].measures}
    return {
        f"{prefix}/reward": reward,
        **_unscored(prefix, groups),
        **_failed(prefix, groups),
        **_by_reward(prefix, groups),
        **(measures or _lengths(prefix, groups)),
    }


def pass_metrics(
    groups: Sequence[GroupRecord], config: EvalConfig, rewards: Sequence[RewardConfig] = ()
) -> dict[str, float | None]:
    """Returns `eval/pass@k`: the chance that k of a group's completions, drawn without replacement, hold a pass.

    It counts the reward `config.pass_of`, or else each group's first of `rewards` that has a weight. A completion which
    that did not score does not pass. One that failed is left out, and so is a group that then has fewer than k.
    """
    names = [config.pass_of] if config.pass_of else [reward.name for reward in rewards if reward.weight]
    counts = []  # for each group, its completions and those that do not pass
    for group in groups:
        scores = next((group.scores[name] for name in names if name in group.scores), None)
        if scores is None:  # the reward is another source's, or a supervised job has none
            continue
        passed = sum(score is not None and score >= config.pass_reward for score in scores)
        completions = len(group.completions) - len(group.failed_members)
        counts.append((completions, completions - passed))
    return {
        f"eval/pass@{k}": _mean(1 - math.comb(wrong, k) / math.comb(size, k) for size, wrong in counts if size >= k)
        for k in config.pass_at
    }


def control_metrics(controls: Mapping[str, Sequence[GroupRecord]]) -> dict[str, Any]:
    """Returns the `control/NAME/` metrics of each baseline that an evaluation is compared with."""
    return {key: value for name in controls for key, value in _held_out(controls[name], f"control/{name}").items()}


def _unscored(prefix: str, groups: Sequence[GroupRecord]) -> dict[str, int]:
    """Counts the trajectories without a total and, since one of several rewards can fail unseen, those without each."""
    rewarded = (group for group in groups if group.scores)
    counts = {f"{prefix}/unscored": sum(group.rewards.count(None) - len(group.failed_members) for group in rewarded)}
    names = dict.fromkeys(name for group in groups for name in group.scores)
    for name in names if len(names) > 1 else ():
        own = (group for group in groups if name in group.scores)
        counts[f"{prefix}/unscored/{name}"] = sum(
            each.scores[name].count(None) - len(each.failed_members) for each in own
        )
    return counts


def _failed(prefix: str, groups: Sequence[GroupRecord]) -> dict[str, float]:
    """Returns the share of the trajectories that were lost to a failure of their episode or of a reward."""
    failed = sum(len(group.failures) + len(group.failed_members) for group in groups)
    return {f"{prefix}/failed": failed / sum(group.attempted for group in groups)}


def _by_reward(prefix: str, groups: Sequence[GroupRecord]) -> dict[str, float | None]:
    values: dict[str, list[Any]] = {}
    for group in groups:
        columns: dict[str, Any] = {**group.scores, **group.logged}
        for name, scores in columns.items():
            values.setdefault(name, []).extend(scores)
    return {f"{prefix}/{name}": _mean(scores) for name, scores in values.items()}


def _lengths(prefix: str, groups: Sequence[GroupRecord]) -> dict[str, float | None]:
    completions = [completion for group in groups for completion in group.completions]
    # A group's diagnostics are means over its trajectories, of which it has fewer where some failed.
    diagnostics = [group.diagnostics for group in groups for _ in group.completions]
    counts = [name for name in _COUNTS if diagnostics and name in diagnostics[0]]
    return {f"{prefix}/{name}": _mean(found[name] for found in diagnostics) for name in counts} | {
        f"{prefix}/length": _mean(completion.length for completion in completions),
        f"{prefix}/truncated": _mean(completion.truncated for completion in completions),
    }


def _mean(values: Iterable[float | None]) -> float | None:
    numbers = [value for value in values if value is not None]
    return fmean(numbers) if numbers else None
