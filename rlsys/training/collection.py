"""From prompts to a batch: rollout, then rewards and reference side by side."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from rlsys.cluster.actors import ReferenceActor, RolloutActor
from rlsys.cluster.pool import Label, Pool
from rlsys.cluster.remote import fetched_on_arrival, remote_call, store
from rlsys.cluster.roles import REFERENCE, ROLLOUT
from rlsys.cluster.weight_sync import Published
from rlsys.cluster.work_units import unit_size, wave_size, waves
from rlsys.cluster.workers import Workers
from rlsys.config.schema import Config
from rlsys.data.dataset import demonstration
from rlsys.data.order import PromptOrder
from rlsys.training.plan import Plan
from rlsys.training.scoring import Scorer, with_pixels
from rlsys.trajectory import EXAMPLES, Batch, GroupRecord, Prompt, Ref, ReferenceScores, completions_of
from rlsys.utils.seeding import Stream, stream_seed
from rlsys.utils.timing import Stopwatch
from rlsys.utils.waiting import together


def work_units(config: Config, pool: Pool[RolloutActor], prompts: int, *, evaluation: bool) -> list[range]:
    """Returns the indices of `prompts` prompts, cut into the parts that each go to a rollout worker in one call."""
    size = unit_size(config, pool.size, prompts, config.sequences(evaluation=evaluation))
    return [range(start, min(start + size, prompts)) for start in range(0, prompts, size)]


async def generate(
    config: Config,
    pool: Pool[RolloutActor],
    seeded: Sequence[tuple[Prompt, int]],
    weights: Published | None,
    *,
    evaluation: bool,
) -> list[GroupRecord]:
    """Takes prompts with their seeds, and returns an unscored group for each, all from one rollout worker."""
    requests = [prompt.request(seed, with_row=config.env.is_on) for prompt, seed in seeded]
    count = len(requests)
    label = Label("the rollout", [request.prompt_id for request in requests])
    call = remote_call(RolloutActor.generate, requests, evaluation)
    rounds = waves(config, count, config.sequences(evaluation=evaluation))
    summaries, refs = await pool.produce(call, 2 * count, label, weights.push if weights else None, rounds)
    return [
        GroupRecord(prompt, ref, summary.completions, seed, summary.diagnostics, pixels_ref, summary.prefilled)
        for (prompt, seed), summary, ref, pixels_ref in zip(seeded, summaries, refs[:count], refs[count:], strict=True)
    ]


def demonstrate(config: Config, prompt: Prompt, version: int) -> GroupRecord:
    """Returns a group for supervised training, whose one trajectory is the prompt's target."""
    group = demonstration(prompt, config, version)
    return GroupRecord(prompt, store(group), completions_of(group), rewards=[None], trained=[0.0])


@dataclass
class _BatchState:
    """What the work units of one batch have in common."""

    batch: int
    weights: Published | None
    watch: Stopwatch = field(default_factory=Stopwatch)
    replaced: int = 0
    prefilled: int = 0


class Collector:
    """Makes the batches of a run."""

    def __init__(self, plan: Plan, workers: Workers) -> None:
        self._plan = plan
        self._config = plan.config
        self._workers = workers
        self._scorer = Scorer(plan, workers)
        self._order = PromptOrder.of(plan.config, len(plan.train), plan.parent)

    async def collect(self, batch: int, weights: Published) -> Batch:
        """Returns batch number `batch`, generated with `weights` and scored."""
        config = self._config
        state = _BatchState(batch, weights)
        units = work_units(config, self._workers.pool(ROLLOUT), config.data.prompts_per_step, evaluation=False)
        parts = await together(*(self._unit(state, slots) for slots in units))
        groups = [group for scored, _ in parts for group in scored]
        references = [ref for _, refs in parts for ref in refs]
        return Batch(weights.version, groups, references or None, state.replaced, state.prefilled, state.watch.seconds)

    async def demonstrate(self, batch: int) -> Batch:
        """Returns batch number `batch` of supervised training."""
        state = _BatchState(batch, None)
        slots = range(self._config.data.prompts_per_step)
        groups = [demonstrate(self._config, prompt, batch) for prompt, _ in self._draw(batch, slots, 0)]
        references = await self._reference_scores(state, groups)
        return Batch(batch, groups, references or None, 0, 0, state.watch.seconds)

    async def _unit(self, state: _BatchState, slots: range) -> tuple[list[GroupRecord], list[Ref[ReferenceScores]]]:
        """Returns the scored groups of some slots, and their reference scores. A group that ties may be replaced."""
        generated = await self._generate(state, slots, 0)
        settled: dict[int, GroupRecord] = {}
        waiting = list(slots)
        for attempt in range(1, self._config.rollout.tie_retries + 1):
            scored = await self._score(state, [generated[slot] for slot in waiting])
            settled |= {slot: group for slot, group in zip(waiting, scored, strict=True) if not group.tied}
            waiting = [slot for slot in slots if slot not in settled]
            if not waiting:
                break
            state.replaced += len(waiting)
            generated |= await self._generate(state, waiting, attempt)
        results: list[Any] = await together(
            self._score(state, [generated[slot] for slot in waiting]),
            self._reference_scores(state, [generated[slot] for slot in slots]),
        )
        scored, references = results
        settled |= zip(waiting, scored, strict=True)
        for slot in slots:
            if slot < EXAMPLES and self._config.run.shows_examples(state.batch + 1):
                settled[slot] = await with_pixels(settled[slot], generated[slot])
        return [settled[slot] for slot in slots], references

    def _draw(self, batch: int, slots: Sequence[int], attempt: int) -> list[tuple[Prompt, int]]:
        prompts = (self._plan.train[self._order.index(batch, slot, attempt)] for slot in slots)
        seeds = (stream_seed(self._config.run.seed, Stream.SAMPLING, batch, slot, attempt) for slot in slots)
        return list(zip(prompts, seeds, strict=True))

    async def _generate(self, state: _BatchState, slots: Sequence[int], attempt: int) -> dict[int, GroupRecord]:
        seeded = self._draw(state.batch, slots, attempt)
        with state.watch.phase("rollout"):
            groups = await generate(self._config, self._workers.pool(ROLLOUT), seeded, state.weights, evaluation=False)
        state.prefilled += sum(group.prefilled for group in groups)
        return dict(zip(slots, groups, strict=True))

    async def _reference_scores(self, state: _BatchState, groups: Sequence[GroupRecord]) -> list[Ref[ReferenceScores]]:
        if not self._workers.has(REFERENCE):
            return []
        pool = self._workers.pool(REFERENCE)
        # Where there are more reference workers than rollout workers, a unit is cut again to keep them all busy.
        rollout_workers = self._workers.pool(ROLLOUT).size if self._workers.has(ROLLOUT) else 1
        size = math.ceil(len(groups) / math.ceil(pool.size / rollout_workers))
        size = min(size, wave_size(self._config, len(groups[0].completions)))

        async def score(part: Sequence[GroupRecord]) -> list[Ref[ReferenceScores]]:
            call = remote_call(ReferenceActor.score, *(fetched_on_arrival(group.ref) for group in part))
            _, refs = await pool.produce(call, len(part), Label("scoring", [group.prompt.id for group in part]))
            return refs

        with state.watch.phase("reference"):
            parts = await together(*(score(groups[start : start + size]) for start in range(0, len(groups), size)))
        return [ref for refs in parts for ref in refs]

    async def _score(self, state: _BatchState, groups: Sequence[GroupRecord]) -> list[GroupRecord]:
        with state.watch.phase("reward"):
            return await self._scorer.score(groups, state.batch)
