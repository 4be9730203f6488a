"""What the driver adds to a row of metrics.jsonl."""

import math
from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean, pstdev
from typing import Any

from rlsys.config.schema import EvalConfig
from rlsys.trajectory import TEXT, VISUAL, Batch, GroupRecord


def batch_metrics(batch: Batch, step: int) -> dict[str, Any]:
    """Returns the reward, rollout and staleness metrics of the batch that `step` trained on."""
    groups = batch.groups
    if not groups[0].scores:
        return {}  # a supervised batch
    rewards = [reward for group in groups for reward in group.rewards]
    scored = [reward for reward in rewards if reward is not None]
    return {
        "reward/mean": _mean(rewards),
        "reward/std": pstdev(scored) if scored else None,
        **_by_reward("reward", groups),
        **_unscored("reward", groups),
        "reward/tied_groups": fmean(group.tied for group in groups),
        **_lengths("rollout", groups),
        "rollout/distinct": fmean(group.diagnostics["unique_trajectories"] for group in groups),
        "rollout/collapsed_groups": fmean(group.diagnostics["unique_trajectories"] == 1 for group in groups),
        "rollout/difference": fmean(group.diagnostics["mean_pairwise_token_difference_fraction"] for group in groups),
        "rollout/replaced_groups": batch.replaced,
        "rollout/prefilled": batch.prefilled,
        "policy/staleness": step - 1 - batch.version,
    }


def measured(row: Mapping[str, Any], beta: float) -> dict[str, Any]:
    """Returns a row of metrics.jsonl without the zeros that stand in for what a run does not compute.

    Those are the divergence where its weight `beta` is 0, and the statistics of a kind of step that it has none of.
    """
    absent = tuple(f"{kind}/" for kind in (TEXT, VISUAL) if row.get(f"{kind}/steps") == 0)
    absent += () if beta else ("reference/divergence",)
    return {key: value for key, value in row.items() if not key.startswith(absent)}


def eval_metrics(groups: Sequence[GroupRecord], config: EvalConfig) -> dict[str, Any]:
    """Returns the `eval/` metrics of an evaluation's groups."""
    return _held_out(groups, "eval") | pass_metrics(groups, config)


def _held_out(groups: Sequence[GroupRecord], prefix: str) -> dict[str, Any]:
    reward = _mean(reward for group in groups for reward in group.rewards)
    measures = {f"{prefix}/{name}": fmean(group.measures[name] for group in groups) for name in groups[0].measures}
    return {
        f"{prefix}/reward": reward,
        **_unscored(prefix, groups),
        **_by_reward(prefix, groups),
        **(measures or _lengths(prefix, groups)),
    }


def pass_metrics(groups: Sequence[GroupRecord], config: EvalConfig) -> dict[str, float | None]:
    """Returns `eval/pass@k`: the chance that k of a group's completions, drawn without replacement, hold a pass.

    It counts the reward `config.pass_of`, without its weight. A completion which that reward did not score fails.
    """
    if not config.pass_at or not groups[0].scores:  # a supervised job may have no rewards
        return {f"eval/pass@{k}": None for k in config.pass_at}
    assert config.pass_of is not None, "the plan fills it in"
    scores = (group.scores[config.pass_of] for group in groups)
    failed = [sum(score is None or score < config.pass_reward for score in group_scores) for group_scores in scores]
    return {
        f"eval/pass@{k}": fmean(1 - math.comb(count, k) / math.comb(config.group_size, k) for count in failed)
        for k in config.pass_at
    }


def control_metrics(controls: Mapping[str, Sequence[GroupRecord]]) -> dict[str, Any]:
    """Returns the `control/NAME/` metrics of each baseline that an evaluation is compared with."""
    return {key: value for name in controls for key, value in _held_out(controls[name], f"control/{name}").items()}


def _unscored(prefix: str, groups: Sequence[GroupRecord]) -> dict[str, int]:
    """Counts the trajectories without a total and, since one of several rewards can fail unseen, those without each."""
    counts = {f"{prefix}/unscored": sum(group.rewards.count(None) for group in groups)}
    if len(groups[0].scores) > 1:
        for name in groups[0].scores:
            counts[f"{prefix}/unscored/{name}"] = sum(group.scores[name].count(None) for group in groups)
    return counts


def _by_reward(prefix: str, groups: Sequence[GroupRecord]) -> dict[str, float | None]:
    values: dict[str, list[Any]] = {}
    for group in groups:
        columns: dict[str, Any] = {**group.scores, **group.logged}
        for name, scores in columns.items():
            values.setdefault(name, []).extend(scores)
    return {f"{prefix}/{name}": _mean(scores) for name, scores in values.items()}


def _lengths(prefix: str, groups: Sequence[GroupRecord]) -> dict[str, float]:
    completions = [completion for group in groups for completion in group.completions]
    counts = [name for name in ("images", "unfinished_images", "turns", "timed_out") if name in groups[0].diagnostics]
    return {f"{prefix}/{name}": fmean(group.diagnostics[name] for group in groups) for name in counts} | {
        f"{prefix}/length": fmean(completion.length for completion in completions),
        f"{prefix}/truncated": fmean(completion.truncated for completion in completions),
    }


def _mean(values: Iterable[float | None]) -> float | None:
    numbers = [value for value in values if value is not None]
    return fmean(numbers) if numbers else None
