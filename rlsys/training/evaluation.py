"""Scoring the held-out prompts, and the controls with which the model is compared."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from rlsys.cluster.actors import RolloutActor
from rlsys.cluster.remote import fetched_on_arrival, remote_call, store
from rlsys.cluster.roles import ROLLOUT
from rlsys.cluster.weight_sync import Published
from rlsys.cluster.work import Label
from rlsys.cluster.workers import Workers
from rlsys.reporting.metrics import control_metrics, eval_metrics, sampled_metrics
from rlsys.rollout.proposers.params import SamplingParams
from rlsys.runs.journal.folder import Journal
from rlsys.training.collection import demonstrate
from rlsys.training.failures import Tally, account_for_failures
from rlsys.training.generation import Draw, generate, work_units
from rlsys.training.plan import Plan
from rlsys.training.scoring import Scorer, with_pixels
from rlsys.trajectory import Group, GroupRecord, Prompt, Trajectory
from rlsys.utils.seeding import Stream, stream_seed
from rlsys.utils.waiting import together


class Evaluator:
    """Generates and scores a group for each held-out prompt."""

    def __init__(self, plan: Plan, workers: Workers, journal: Journal | None = None) -> None:
        """Episodes go into the `journal`, if there is one."""
        self._journal = journal if plan.config.env.is_on else None
        self._plan = plan
        self._config = plan.config
        self._workers = workers
        self._scorer = Scorer(plan, workers)
        self._params = SamplingParams.of(plan.config, evaluation=True)
        self._measures = bool(plan.config.kind.measures)
        self._fixed_controls: dict[str, Any] | None = None  # training does not change them

    async def evaluate(self, weights: Published | None, step: int) -> tuple[list[GroupRecord], dict[str, Any]]:
        """Returns the scored groups, of which the first `eval.pictures` come with their pixels, and the metrics.

        Without `weights`, it uses those that the rollout workers have.
        """
        config = self._config
        groups = await self._run(self._plan.held_out, weights, step, self._params, pictures=config.eval.pictures)
        metrics = eval_metrics(groups, config)
        if config.eval_samples:
            sampling = SamplingParams.of_sampled_evaluation(config)
            metrics |= sampled_metrics(await self._run(self._plan.held_out, weights, step, sampling))
        if self._fixed_controls is None:
            self._fixed_controls = await self._controls_without_the_model(groups, step) if config.eval.controls else {}
        return groups, metrics | self._fixed_controls

    async def controls(self, step: int) -> dict[str, Any]:
        """Returns the metrics of the model when it is misinformed, which an evaluation must beat."""
        misleading = self._config.kind.control_prompts(self._plan.held_out)
        return control_metrics(
            {name: await self._run(misleading[name], None, step, self._params) for name in misleading}
        )

    async def _controls_without_the_model(self, groups: Sequence[GroupRecord], step: int) -> dict[str, Any]:
        """Returns the metrics of the codec and of the kind's baselines, for the `groups` of an evaluation."""
        kind = self._config.kind
        results = {"codec": await self._reconstructions(step)} if kind.has_codec_control else {}
        for rows in self._units(len(groups), self._params):
            baselines = {row: kind.baseline_pixels(groups[row].prompt, self._plan.reward_context) for row in rows}
            for name in baselines[rows[0]]:
                unscored = [self._baseline(groups[row], baselines[row][name]) for row in rows]
                results.setdefault(name, []).extend(await self._scorer.score(unscored, step, measure=True))
        return control_metrics(results)

    async def _run(
        self, prompts: Sequence[Prompt], weights: Published | None, step: int, params: SamplingParams, pictures: int = 0
    ) -> list[GroupRecord]:
        def draw(row: int) -> Draw:
            journal_file = self._journal.evaluation_file(step, row, params) if self._journal else None
            return Draw(prompts[row], stream_seed(self._config.run.seed, Stream.EVALUATION, row), journal_file)

        async def unit(rows: range) -> list[GroupRecord]:
            generated = await generate(self._config, self._workers, list(map(draw, rows)), weights, params)
            scored = await self._scorer.score(generated, step, measure=self._measures)
            for index in range(min(len(rows), pictures - rows.start)):
                scored[index] = await with_pixels(scored[index], generated[index])
            return scored

        parts = await together(*map(unit, self._units(len(prompts), params)))
        groups = [group for part in parts for group in part]
        account_for_failures(self._config, self._workers.monitor, [Tally.of(groups)], f"the evaluation of step {step}")
        return groups

    async def _reconstructions(self, step: int) -> list[GroupRecord]:
        """Returns a scored group for each held-out prompt, whose one trajectory is the target as the codec gives it."""

        async def unit(rows: range) -> list[GroupRecord]:
            targets = [demonstrate(self._config, self._plan.held_out[row], step) for row in rows]
            requests = [target.prompt.request(0) for target in targets]
            call = remote_call(RolloutActor.decode, requests, *(fetched_on_arrival(target.ref) for target in targets))
            label = Label("the codec's control", [request.prompt_id for request in requests])
            _, pixels = await self._workers.pool(ROLLOUT).produce(call, len(targets), label)
            decoded = [replace(target, pixels_ref=ref) for target, ref in zip(targets, pixels, strict=True)]
            return await self._scorer.score(decoded, step, measure=self._measures)

        parts = await together(*map(unit, self._units(len(self._plan.held_out), self._params)))
        return [group for part in parts for group in part]

    def _units(self, prompts: int, params: SamplingParams) -> list[range]:
        return work_units(self._config, self._workers, prompts, params)

    def _baseline(self, group: GroupRecord, pixels: np.ndarray) -> GroupRecord:
        count = len(group.completions)
        # It has no codes, so that no reward takes the model's for its own.
        empty = Group((Trajectory(()),) * count)
        return GroupRecord(group.prompt, store(empty), group.completions, group.seed, {}, store([pixels] * count))
