"""From generated groups to their rewards and measures."""

from collections.abc import Sequence
from dataclasses import replace

from rlsys.cluster.actors import RewardActor
from rlsys.cluster.calls import LostTwice, result
from rlsys.cluster.pool import Pool
from rlsys.cluster.remote import fetched_on_arrival, remote_call
from rlsys.cluster.roles import REWARD, ROLES, ROLLOUT
from rlsys.cluster.work import Label, Limit
from rlsys.cluster.work_units import wave_size
from rlsys.cluster.workers import Workers
from rlsys.rewards.arguments import TrainerState
from rlsys.rewards.conventions import Scores
from rlsys.rewards.totals import with_totals
from rlsys.training.plan import Plan
from rlsys.trajectory import Failure, GroupRecord, Measures
from rlsys.utils.merging import Merger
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
        # Streamed groups come one by one, and a worker would wait for a server with only that one in hand.
        merged = plan.batched_rewards if plan.config.sync.streaming else ()
        self._mergers = {index: self._merger(index) for index in merged}

    async def score(self, groups: Sequence[GroupRecord], step: int, *, measure: bool = False) -> list[GroupRecord]:
        """Returns the groups with their rewards, and without `pixels_ref`. `step` steps have been trained so far."""
        config = self._config
        state = TrainerState(step, config.run.steps, step * config.data.prompts_per_step / len(self._plan.train))
        by_reward = await together(
            *(self._where_it_applies(index, groups, state) for index in range(len(config.rewards)))
        )
        totals = (
            self._total(group, [scores[slot] for scores in by_reward], measure) for slot, group in enumerate(groups)
        )
        return await together(*totals)

    async def _where_it_applies(
        self, index: int, groups: Sequence[GroupRecord], state: TrainerState
    ) -> list[Scores | None]:
        """Returns each group's scores from reward `index`, or None where that is not for the group's source."""
        reward = self._config.rewards[index]
        applies = [self._config.scores_source(reward, group.prompt.source) for group in groups]
        # Of a group without completions, every episode has failed.
        slots = [slot for slot, group in enumerate(groups) if applies[slot] and group.completions]
        scored = dict(zip(slots, await self._reward(index, [groups[slot] for slot in slots], state), strict=True))
        return [scored.get(slot, Scores([])) if applies[slot] else None for slot in range(len(groups))]

    async def _reward(self, index: int, groups: Sequence[GroupRecord], state: TrainerState) -> list[Scores]:
        """An async reward or a model gets many groups at once, and any other a few at a time, on any free worker."""
        if index in self._mergers and len(groups) == 1:
            return [await self._mergers[index].result((groups[0], state))]
        few = self._config.data.prompts_per_step // max(_CALLS, _CALLS_A_WORKER * self._pool(index).size)
        size = max(1, min(few, _MOST_GROUPS_A_CALL))
        if index in self._plan.batched_rewards and groups:
            size = wave_size(self._config, groups[0].attempted)
        calls = (self._call(index, groups[start : start + size], state) for start in range(0, len(groups), size))
        return [scores for answer in await together(*calls) for scores in answer]

    def _merger(self, index: int) -> Merger[tuple[GroupRecord, TrainerState], Scores]:
        async def score(waiting: Sequence[tuple[GroupRecord, TrainerState]]) -> list[Scores]:
            return await self._call(index, [group for group, _ in waiting], state=waiting[0][1])

        return Merger(score, wave_size(self._config, self._config.rollout.group_size), lambda: self._pool(index).size)

    def _pool(self, index: int) -> Pool[RewardActor]:
        return self._workers.pool(ROLES[self._config.rewards[index].role])

    async def _call(self, index: int, groups: Sequence[GroupRecord], state: TrainerState) -> list[Scores]:
        """Returns the groups' scores from reward `index`, by one call to a worker."""
        reward = self._config.rewards[index]
        may_fail = reward.max_failed > 0
        at_once = index in self._plan.batched_rewards
        # The worker fetches the trajectories, so the driver need not spend time on sending their texts.
        records = [GroupRecord(group.prompt, group.ref, (), group.seed, {}, group.pixels_ref) for group in groups]
        # An async reward that may fail keeps its own time limit, which must run out first.
        limit = Limit(reward.timeout * (len(groups) + (may_fail and at_once)), f"rewards[{index}].timeout")
        label = Label(f"the reward {reward.name}", [group.prompt.id for group in groups])
        try:
            call = remote_call(RewardActor.score, index, records, state, at_once)
            return await self._pool(index).call(call, label, limit, may_fail=may_fail)
        except LostTwice as lost:
            if not may_fail:
                raise
            failure = Failure(f"was given up: {lost}", "lost twice")
            return [Scores.failed(len(group.completions), failure) for group in groups]

    async def _total(self, group: GroupRecord, by_reward: Sequence[Scores | None], measure: bool) -> GroupRecord:
        group = with_totals(self._config, group, by_reward)
        return replace(group, pixels_ref=None, measures=await self._measures(group) if measure else {})

    async def _measures(self, group: GroupRecord) -> Measures:
        assert group.pixels_ref
        call = remote_call(
            RewardActor.measure, group.prompt, fetched_on_arrival(group.ref), fetched_on_arrival(group.pixels_ref)
        )
        return await self._workers.pool(REWARD).call(call, Label("the measures", [group.prompt.id]))


async def with_pixels(scored: GroupRecord, unscored: GroupRecord) -> GroupRecord:
    """Returns `scored` with a copy of the pixels that the same group referred to before it was scored, if any."""
    pixels = await result(unscored.pixels_ref, ROLLOUT) if unscored.pixels_ref else None
    return scored if pixels is None else replace(scored, pixels=[frames.copy() for frames in pixels])
