"""From generated groups to their rewards and measures."""

from collections.abc import Sequence
from dataclasses import replace

from rlsys.cluster.actors import RewardActor
from rlsys.cluster.calls import result
from rlsys.cluster.pool import Label, Limit, Pool
from rlsys.cluster.remote import fetched_on_arrival, remote_call
from rlsys.cluster.roles import REWARD, ROLES, ROLLOUT
from rlsys.cluster.work_units import wave_size
from rlsys.cluster.workers import Workers
from rlsys.rewards.arguments import TrainerState
from rlsys.rewards.conventions import Scores
from rlsys.rewards.totals import total_rewards
from rlsys.training.plan import Plan
from rlsys.trajectory import GroupRecord
from rlsys.utils.waiting import together

# A call costs the driver more than all else that it does for a group, so a step makes about this many for a reward.
# Small calls keep the workers evenly busy, and let a hang show early.
_CALLS = 256
_CALLS_A_WORKER = 8
_MOST_GROUPS_A_CALL = 8


class Scorer:
    """Has the reward workers score groups."""

    def __init__(self, plan: Plan, workers: Workers) -> None:
        self._plan = plan
        self._config = plan.config
        self._workers = workers

    async def score(self, groups: Sequence[GroupRecord], step: int, *, measure: bool = False) -> list[GroupRecord]:
        """Returns the groups with their rewards, and without `pixels_ref`. `step` steps have been trained so far."""
        config = self._config
        state = TrainerState(step, config.run.steps, step * config.data.prompts_per_step / len(self._plan.train))
        by_reward = await together(*(self._reward(index, groups, state) for index in range(len(config.rewards))))
        totals = (
            self._total(group, [scores[index] for scores in by_reward], measure) for index, group in enumerate(groups)
        )
        return await together(*totals)

    async def _reward(self, index: int, groups: Sequence[GroupRecord], state: TrainerState) -> list[Scores]:
        """An async reward gets many groups at once, and any other a few at a time, on whichever worker is free."""
        reward = self._config.rewards[index]
        at_once = index in self._plan.async_rewards
        pool: Pool[RewardActor] = self._workers.pool(ROLES[reward.role])

        async def score(part: Sequence[GroupRecord]) -> list[Scores]:
            # The worker fetches the trajectories, so the driver need not spend time on sending their texts.
            records = [GroupRecord(group.prompt, group.ref, (), group.seed, {}, group.pixels_ref) for group in part]
            return await pool.call(
                remote_call(RewardActor.score, index, records, state, at_once),
                Label(f"the reward {reward.name}", [group.prompt.id for group in part]),
                Limit(reward.timeout * len(part), f"rewards[{index}].timeout"),
            )

        few = self._config.data.prompts_per_step // max(_CALLS, _CALLS_A_WORKER * pool.size)
        size = max(1, min(few, _MOST_GROUPS_A_CALL))
        if at_once and groups:
            size = wave_size(self._config, len(groups[0].completions))
        parts = [groups[start : start + size] for start in range(0, len(groups), size)]
        return [scores for answer in await together(*map(score, parts)) for scores in answer]

    async def _total(self, group: GroupRecord, by_reward: Sequence[Scores], measure: bool) -> GroupRecord:
        configs = self._config.rewards
        named = {str(config.name): scores for config, scores in zip(configs, by_reward, strict=True)}
        values = {name: scores.values for name, scores in named.items()}
        rewards = total_rewards(configs, list(values.values())) or [None] * len(group.completions)
        # Summed again, or a skipped completion would move the mean that stands in for a missing score.
        skipped = [self._config.algorithm.skip_truncated and completion.truncated for completion in group.completions]
        return replace(
            group,
            pixels_ref=None,
            scores=values,
            rewards=rewards,
            trained=total_rewards(configs, list(values.values()), skipped) or rewards,
            measures=await self._measures(group) if measure else {},
            logged={f"{name}/{key}": numbers for name in named for key, numbers in named[name].metrics.items()},
            extras={f"{name}/{key}": column for name in named for key, column in named[name].extras.items()},
        )

    async def _measures(self, group: GroupRecord) -> dict[str, float]:
        assert group.pixels_ref
        call = remote_call(RewardActor.measure, group.prompt, fetched_on_arrival(group.pixels_ref))
        return await self._workers.pool(REWARD).call(call, Label("the measures", [group.prompt.id]))


async def with_pixels(scored: GroupRecord, unscored: GroupRecord) -> GroupRecord:
    """Returns `scored` with a copy of the pixels that the same group referred to before it was scored, if any."""
    pixels = await result(unscored.pixels_ref, ROLLOUT) if unscored.pixels_ref else None
    return scored if pixels is None else replace(scored, pixels=[frames.copy() for frames in pixels])
