"""The rows of the logs."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from statistics import fmean, pstdev
from typing import Any

from rlsys.outcomes import Batch, ScoredGroup


def batch_metrics(batch: Batch, step: int) -> dict[str, Any]:
    groups = batch.groups
    rewards = [reward for group in groups for reward in group.rewards]
    scored = [reward for reward in rewards if reward is not None]
    return {
        "reward/mean": _mean(rewards),
        "reward/std": pstdev(scored) if scored else None,
        **_by_reward("reward", groups),
        "reward/unscored": len(rewards) - len(scored),
        "reward/tied_groups": fmean(group.tied for group in groups),
        **_lengths("rollout", groups),
        "rollout/replaced_groups": batch.replaced,
        "policy/staleness": step - 1 - batch.version,
    }


def eval_metrics(groups: Sequence[ScoredGroup]) -> dict[str, Any]:
    reward = _mean(reward for group in groups for reward in group.rewards)
    return {"eval/reward": reward, **_by_reward("eval", groups), **_lengths("eval", groups)}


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
    return {
        f"{prefix}/length": fmean(completion.length for completion in completions),
        f"{prefix}/truncated": fmean(completion.truncated for completion in completions),
    }


def _mean(values: Iterable[float | None]) -> float | None:
    given = [value for value in values if value is not None]
    return fmean(given) if given else None
