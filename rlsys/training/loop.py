"""The training loop."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from typing import Any, TypeVar

from rlsys.cluster.learners import Learners
from rlsys.cluster.remote import for_step
from rlsys.cluster.workers import Workers
from rlsys.reporting.metrics import batch_metrics, eval_metrics
from rlsys.reporting.progress import STOP_GRACE_SECONDS
from rlsys.reporting.recorder import Recorder
from rlsys.runs.best import best_metric, is_new_best
from rlsys.runs.checkpoints import Checkpoint
from rlsys.runs.folder import RunFolder
from rlsys.runs.logs import METRICS
from rlsys.training.collection import Collector, demonstrate
from rlsys.training.evaluation import Evaluator
from rlsys.training.plan import Plan
from rlsys.training.schedule import Schedule
from rlsys.trajectory import Batch
from rlsys.utils.timing import Stopwatch
from rlsys.utils.waiting import Abandoned, as_long_as, cancel

T = TypeVar("T")


class Loop:
    """Batch b is trained by version b of the weights, in step b + 1."""

    def __init__(self, plan: Plan, workers: Workers, folder: RunFolder, recorder: Recorder) -> None:
        self._plan = plan
        self._folder = folder
        self._recorder = recorder
        self._workers = workers
        self._progress = workers.monitor.progress
        self._run = plan.config.run
        self._schedule = Schedule.of(plan.config, plan.parent)
        self._collector = Collector(plan, workers)
        self._learners = Learners(plan.config, workers.ranks)
        self._weights = self._learners.weights
        self._evaluator = Evaluator(plan, workers)
        self._in_flight: dict[int, asyncio.Task[Batch]] = {}

    async def run(self, resumed: Checkpoint | None, should_stop: Callable[[], bool]) -> int:
        """Trains up to `run.steps`, or until `should_stop`. Returns the step that it reached, which is saved."""
        step = saved = await self._start(resumed)
        try:
            while step < self._run.steps:
                with for_step(step + 1):
                    await self._step(step + 1)
                    step += 1
                    stopping = should_stop()
                    if stopping or self._run.due(step, self._run.checkpoint_every):
                        saved = await self._save(step)
                self._recorder.track()  # after saving, which no tracker may hold up
                if stopping:
                    break
        except Abandoned:  # the next batch did not come
            if step > saved:
                await self._save(step)
        finally:
            await cancel(*self._in_flight.values())
        if step == self._run.steps:
            with self._progress.phase("export", step):
                await self._learners.export(self._folder.checkpoints.open(step).path, self._folder.model)
            self._folder.mark_exported(step)
        return step

    async def _step(self, step: int) -> None:
        """Trains batch `step - 1`, evaluates if that is due, and logs the step."""
        watch = Stopwatch()
        with watch.phase("step"), self._progress.phase("step", step):
            await self._launch(step - 1)
            with watch.phase("wait"):
                batch = await self._from_pools(self._in_flight.pop(step - 1))
            with watch.phase("learn"):
                learned, advantages = await self._learners.train(batch)
            with watch.phase("publish"):
                await self._weights.keep_only(self._schedule.needed(step))
        self._recorder.batch(step, batch, advantages)
        held_out = {}
        try:
            if self._run.due(step, self._run.eval_every):
                held_out = await self._evaluate(step, watch)
        except Abandoned:
            self._progress.emit("slow", f"step {step} is saved without its evaluation, as the job is to stop")
        self._log(step, batch_metrics(batch, step) | learned | held_out, batch.seconds | watch.seconds)

    async def _from_pools(self, work: Awaitable[T]) -> T:
        """Returns the result of `work`. If it stalls in a job that is to stop, ends the pools and raises Abandoned.

        It does so before the job as a whole would give up: the learners are idle, and can still save.
        """
        try:
            return await as_long_as(lambda: self._progress.is_worth_waiting(STOP_GRACE_SECONDS / 2), work)
        except Abandoned:
            await cancel(*self._in_flight.values())
            await self._workers.stop_pools()
            raise

    async def _start(self, resumed: Checkpoint | None) -> int:
        step = resumed.step if resumed else 0
        with self._progress.phase("start"):
            if resumed:
                await self._learners.restore(resumed)
            await self._weights.keep_only(self._schedule.needed(step))
        is_new = not (resumed and resumed.log_sizes[METRICS])  # a run with a parent begins at a checkpoint too
        if is_new and self._plan.held_out:
            watch = Stopwatch()
            with for_step(step):
                self._log(step, await self._evaluate(step, watch), watch.seconds)
            self._recorder.track()
        return step

    async def _launch(self, step: int) -> None:
        """Starts every batch that the schedule lets run beside this step."""
        for batch in self._schedule.startable(step, self._run.steps):
            with for_step(batch + 1):
                if self._schedule.supervised:
                    self._in_flight[batch] = asyncio.create_task(self._collector.demonstrate(batch))
                elif batch not in self._in_flight:
                    weights = await self._weights.publish(self._schedule.version(batch))
                    self._in_flight[batch] = asyncio.create_task(self._collector.collect(batch, weights))

    async def _evaluate(self, step: int, watch: Stopwatch) -> dict[str, Any]:
        if not self._plan.held_out:
            return {}
        with watch.phase("eval"), self._progress.phase("eval", step):
            groups = await self._from_pools(self._evaluator.evaluate(await self._weights.publish(step), step))
            with_targets = (prompt for prompt in self._plan.held_out if prompt.target is not None)
            targets = [demonstrate(self._plan.config, prompt, step) for prompt in with_targets]
            loss = {"eval/loss": await self._learners.loss(targets)} if targets else {}
            self._recorder.evaluation(step, groups)
            metrics = eval_metrics(groups, self._plan.config.eval) | loss
            await self._keep_best(step, metrics)
        return metrics

    async def _save(self, step: int) -> int:
        with self._progress.phase("save", step), ExitStack() as stack:
            checkpoint = stack.enter_context(self._folder.saving(step, self._run.keep_checkpoints))
            await self._learners.save(checkpoint, self._schedule.needed(step))
            await asyncio.to_thread(stack.pop_all().close)  # it waits for the disk, while workers need feeding
        return step

    async def _keep_best(self, step: int, metrics: dict[str, Any]) -> None:
        """Exports the model of an evaluation that beats all before it."""
        metric = best_metric(self._plan.config)
        best = self._folder.best_evaluation()
        if is_new_best(self._plan.config, metrics, best):
            assert metric is not None
            if step:
                with self._progress.phase("export", step):
                    await self._learners.export_current(self._folder.best)
            self._folder.mark_best(metric, step, metrics[metric])
        elif step and metric and best and not best["step"] and not self._folder.best.exists():
            # The starting model is at hand anyway, so it is written only once training has failed to beat it.
            with self._progress.phase("export", step):
                await self._learners.export(None, self._folder.best)

    def _log(self, step: int, metrics: dict[str, Any], seconds: dict[str, float]) -> None:
        row = {"step": step} | metrics | {f"time/{phase}": seconds[phase] for phase in sorted(seconds)}
        self._workers.monitor.step(row)
        self._recorder.step(row, self._progress.status.seconds_left)
