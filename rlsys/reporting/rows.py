"""The rows of the logs."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from statistics import fmean, pstdev
from typing import Any

from rlsys.outcomes import Batch, ScoredGroup


def batch_metrics(batch: Batch, step: int) -> dict[str, Any]:
    groups = batch.groups
    if not groups[0].scores:
        return {}  # a supervised batch
    rewards = [reward for group in groups for reward in group.rewards]
    scored = [reward for reward in rewards if reward is not None]
    return {
        "reward/mean": _mean(rewards),
        "reward/std": pstdev(scored) if scored else None,
        **_by_reward("reward", groups),
        "reward/unscored": len(rewards) - len(scored),
        "reward/tied_groups": fmean(group.tied for group in groups),
        **_lengths("rollout", groups),
        "rollout/distinct": fmean(group.diagnostics["unique_trajectories"] for group in groups),
        "rollout/collapsed_groups": fmean(group.diagnostics["unique_trajectories"] == 1 for group in groups),
        "rollout/difference": fmean(group.diagnostics["mean_pairwise_token_difference_fraction"] for group in groups),
        "rollout/replaced_groups": batch.replaced,
        "policy/staleness": step - 1 - batch.version,
    }


def eval_metrics(groups: Sequence[ScoredGroup], prefix: str = "eval") -> dict[str, Any]:
    reward = _mean(reward for group in groups for reward in group.rewards)
    measures = {f"{prefix}/{name}": fmean(group.measures[name] for group in groups) for name in groups[0].measures}
    return {f"{prefix}/reward": reward, **_by_reward(prefix, groups), **(measures or _lengths(prefix, groups))}


def control_metrics(controls: Mapping[str, Sequence[ScoredGroup]]) -> dict[str, Any]:
    return {key: value for name in controls for key, value in eval_metrics(controls[name], f"control/{name}").items()}


def search_rows(batch: Batch, step: int) -> Iterator[dict[str, Any]]:
    searched = (group for group in batch.groups if "search_scores" in group.diagnostics)
    return ({"step": step, "prompt_id": group.prompt.id, **group.diagnostics} for group in searched)


def sample_rows(batch: Batch, step: int, advantages: Mapping[tuple[int, int], float]) -> Iterator[dict[str, Any]]:
    for (slot, member), advantage in sorted(advantages.items()):
        yield _sample(step, batch.groups[slot], member) | {"advantage": advantage, "version": batch.version}


def eval_sample_rows(groups: Sequence[ScoredGroup], step: int) -> Iterator[dict[str, Any]]:
    return (_sample(step, group, member) for group in groups for member in range(len(group.completions)))


def _sample(step: int, group: ScoredGroup, member: int) -> dict[str, Any]:
    completion = group.completions[member]
    return {
        "step": step,
        "prompt_id": group.prompt.id,
        "completion": completion.text,
        "truncated": completion.truncated,
        "reward": group.rewards[member],
    }


def _by_reward(prefix: str, groups: Sequence[ScoredGroup]) -> dict[str, float | None]:
    return {f"{prefix}/{name}": _mean(s for group in groups for s in group.scores[name]) for name in groups[0].scores}


def _lengths(prefix: str, groups: Sequence[ScoredGroup]) -> dict[str, float]:
    completions = [completion for group in groups for completion in group.completions]
    drawing = [name for name in ("images", "unfinished_images") if name in groups[0].diagnostics]
    return {f"{prefix}/{name}": fmean(group.diagnostics[name] for group in groups) for name in drawing} | {
        f"{prefix}/length": fmean(completion.length for completion in completions),
        f"{prefix}/truncated": fmean(completion.truncated for completion in completions),
    }


def _mean(values: Iterable[float | None]) -> float | None:
    given = [value for value in values if value is not None]
    return fmean(given) if given else None
