"""From prompts to a batch: rollout, then rewards and reference side by side."""

import asyncio
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from rlsys.cluster.actors import Published
from rlsys.cluster.placement import unit_size
from rlsys.cluster.pool import result, together
from rlsys.cluster.workers import Workers
from rlsys.data.order import PromptOrder
from rlsys.errors import RunError
from rlsys.outcomes import Batch, Completion, ScoredGroup
from rlsys.plan import Plan
from rlsys.rewards.function import total_rewards
from rlsys.seeding import Stream, stream_seed
from rlsys.timing import Stopwatch
from rlsys.trajectory import Prompt, Request


@dataclass(frozen=True)
class _Generated:
    prompt: Prompt
    seed: int
    ref: Any
    completions: list[Completion]


@dataclass
class _Job:
    """What the work units of one batch or evaluation have in common."""

    weights: Published | None
    evaluation: bool = False
    watch: Stopwatch = field(default_factory=Stopwatch)
    replaced: int = 0


class Collector:
    def __init__(self, plan: Plan, workers: Workers) -> None:
        self._plan, self._config, self._pools = plan, plan.config, workers.pools
        self._hung: RunError | None = None
        data = plan.config.data
        self._order = PromptOrder(len(plan.train), data.prompts_per_step, plan.config.run.seed, shuffle=data.shuffle)

    async def collect(self, batch: int, weights: Published) -> Batch:
        config, job = self._config, _Job(weights)
        units = self._units(config.data.prompts_per_step, config.rollout.group_size)
        # Roles that take turns each use every core, so the reference then waits for the last rollout.
        sharing = not config.sync.offset and config.cluster.reference.cpus == "auto"
        turn = asyncio.Barrier(len(units) if sharing else 1)
        parts = await together(*(self._unit(job, batch, slots, turn) for slots in units))
        groups = [group for scored, _ in parts for group in scored]
        references = [ref for _, refs in parts for ref in refs]
        return Batch(weights.version, groups, references or None, job.replaced, job.watch.seconds)

    async def evaluate(self, weights: Published | None) -> list[ScoredGroup]:
        """Scores the held-out prompts. Without `weights`, on those that the rollout workers started with."""
        job, prompts, seed = _Job(weights, evaluation=True), self._plan.held_out, self._config.run.seed

        async def unit(rows: range) -> list[ScoredGroup]:
            seeded = [(prompts[row], stream_seed(seed, Stream.EVALUATION, row)) for row in rows]
            return await self._score(job, await self._generate(job, seeded))

        parts = await together(*map(unit, self._units(len(prompts), self._config.eval.group_size)))
        return [group for part in parts for group in part]

    def _units(self, prompts: int, group_size: int) -> list[range]:
        size = unit_size(self._config, prompts, group_size)
        return [range(start, min(start + size, prompts)) for start in range(0, prompts, size)]

    async def _unit(self, job: _Job, batch: int, slots: range, turn: asyncio.Barrier) -> list[Any]:
        """The scored groups of some slots, and their reference scores."""
        generated = dict(zip(slots, await self._generate(job, self._draw(batch, slots, 0)), strict=True))
        settled: dict[int, ScoredGroup] = {}
        for attempt in range(1, self._config.rollout.tie_retries + 1):
            waiting = [slot for slot in slots if slot not in settled]
            scored = await self._score(job, [generated[slot] for slot in waiting])
            settled |= {slot: group for slot, group in zip(waiting, scored, strict=True) if not group.tied}
            if not (tied := [slot for slot in slots if slot not in settled]):
                break
            job.replaced += len(tied)
            generated |= zip(tied, await self._generate(job, self._draw(batch, tied, attempt)), strict=True)
        waiting = [slot for slot in slots if slot not in settled]
        scored, references = await together(
            self._score(job, [generated[slot] for slot in waiting]),
            self._refer(job, [generated[slot].ref for slot in slots], turn),
        )
        settled |= zip(waiting, scored, strict=True)
        return [[settled[slot] for slot in slots], references]

    def _draw(self, batch: int, slots: Sequence[int], attempt: int) -> list[tuple[Prompt, int]]:
        prompts = (self._plan.train[self._order.index(batch, slot, attempt)] for slot in slots)
        seeds = (stream_seed(self._config.run.seed, Stream.SAMPLING, batch, slot, attempt) for slot in slots)
        return list(zip(prompts, seeds, strict=True))

    async def _generate(self, job: _Job, seeded: Sequence[tuple[Prompt, int]]) -> list[_Generated]:
        requests = [Request(prompt.id, prompt.tokens, seed) for prompt, seed in seeded]
        with job.watch.phase("rollout"):
            completions, refs = await self._pools["rollout"].produce(
                "generate", len(requests), requests, job.weights, job.evaluation
            )
        return [_Generated(*pair, ref, made) for pair, ref, made in zip(seeded, refs, completions, strict=True)]

    async def _refer(self, job: _Job, groups: list[Any], turn: asyncio.Barrier) -> list[Any]:
        if "reference" not in self._pools:
            return []
        await turn.wait()
        # Where there are more reference workers than rollout workers, a unit is cut again to keep them all busy.
        cluster, pool = self._config.cluster, self._pools["reference"]
        size = math.ceil(len(groups) / math.ceil(cluster.reference.workers / cluster.rollout.workers))
        pieces = [groups[start : start + size] for start in range(0, len(groups), size)]
        with job.watch.phase("reference"):
            scored = await together(*(pool.produce("score", len(piece), *piece) for piece in pieces))
        return [ref for _, refs in scored for ref in refs]

    async def _score(self, job: _Job, groups: Sequence[_Generated]) -> list[ScoredGroup]:
        with job.watch.phase("reward"):
            return await together(*map(self._score_group, groups))

    async def _score_group(self, group: _Generated) -> ScoredGroup:
        configs, skip = self._config.rewards, self._config.algorithm.skip_truncated
        scores = await together(*(self._reward(index, group) for index in range(len(configs))))
        rewards = total_rewards(configs, scores)
        trained = [None if skip and c.truncated else r for c, r in zip(group.completions, rewards, strict=True)]
        named = {str(config.name): own for config, own in zip(configs, scores, strict=True)}
        return ScoredGroup(group.prompt, group.ref, group.completions, named, rewards, trained)

    async def _reward(self, index: int, group: _Generated) -> list[float | None]:
        config = self._config.rewards[index]
        # The clock runs here, because a function that never returns may never let go of its process either.
        async with self._pools["reward"].worker() as actor:
            if self._hung is not None:
                raise self._hung  # this actor may be the one that hangs, through no fault of this prompt
            call = actor.score.remote(index, group.prompt, group.ref, group.seed)
            try:
                return await asyncio.wait_for(result(call, "reward"), config.timeout)
            except TimeoutError:
                self._hung = self._hung or RunError(
                    f"the reward {config.name}, on prompt {group.prompt.id!r}, did not return within "
                    f"{config.timeout:g} s (rewards[{index}].timeout)"
                )
                raise self._hung from None
