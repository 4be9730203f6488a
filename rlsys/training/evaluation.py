"""Scoring the held-out prompts, and the controls that the model must beat."""

from collections.abc import Sequence

import numpy as np

from rlsys.cluster.remote import store
from rlsys.cluster.roles import ROLLOUT
from rlsys.cluster.weight_sync import Published
from rlsys.cluster.workers import Workers
from rlsys.training.collection import generate, work_units
from rlsys.training.plan import Plan
from rlsys.training.scoring import Scorer, with_pixels
from rlsys.trajectory import Group, GroupRecord, Prompt, Trajectory
from rlsys.utils.seeding import Stream, stream_seed
from rlsys.utils.waiting import together


class Evaluator:
    """Generates and scores a group for each held-out prompt."""

    def __init__(self, plan: Plan, workers: Workers) -> None:
        self._plan = plan
        self._config = plan.config
        self._workers = workers
        self._scorer = Scorer(plan, workers)

    async def evaluate(self, weights: Published | None, step: int) -> list[GroupRecord]:
        """Returns the scored groups, of which the first `eval.pictures` come with their pixels.

        Without `weights`, it uses those that the rollout workers started with.
        """
        measure = bool(self._config.kind.measures)
        return await self._run(self._plan.held_out, weights, step, measure=measure, pictures=self._config.eval.pictures)

    async def controls(self, groups: Sequence[GroupRecord], step: int) -> dict[str, list[GroupRecord]]:
        """Returns, by name, what the `groups` of an evaluation must beat: baselines, and the model misinformed."""
        kind = self._config.kind
        results: dict[str, list[GroupRecord]] = {}
        for rows in self._units(len(groups)):
            baselines = {row: kind.baseline_pixels(groups[row].prompt, self._plan.reward_context) for row in rows}
            for name in baselines[rows[0]]:
                unscored = [self._baseline(groups[row], baselines[row][name]) for row in rows]
                results.setdefault(name, []).extend(await self._scorer.score(unscored, step, measure=True))
        for name, prompts in kind.control_prompts(self._plan.held_out).items():
            results[name] = await self._run(prompts, None, step, measure=True, pictures=0)
        return results

    async def _run(
        self, prompts: Sequence[Prompt], weights: Published | None, step: int, *, measure: bool, pictures: int
    ) -> list[GroupRecord]:
        async def unit(rows: range) -> list[GroupRecord]:
            seeded = [(prompts[row], stream_seed(self._config.run.seed, Stream.EVALUATION, row)) for row in rows]
            generated = await generate(self._config, self._workers.pool(ROLLOUT), seeded, weights, evaluation=True)
            scored = await self._scorer.score(generated, step, measure=measure)
            for index in range(min(len(rows), pictures - rows.start)):
                scored[index] = await with_pixels(scored[index], generated[index])
            return scored

        parts = await together(*map(unit, self._units(len(prompts))))
        return [group for part in parts for group in part]

    def _units(self, prompts: int) -> list[range]:
        return work_units(self._config, self._workers.pool(ROLLOUT), prompts, evaluation=True)

    def _baseline(self, group: GroupRecord, pixels: np.ndarray) -> GroupRecord:
        count = len(group.completions)
        # It has no codes, so that no reward takes the model's for its own.
        empty = Group((Trajectory(()),) * count)
        return GroupRecord(group.prompt, store(empty), group.completions, group.seed, {}, store([pixels] * count))
