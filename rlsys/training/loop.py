"""The training loop."""

from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from rlsys.cluster.learners import Learners
from rlsys.cluster.remote import for_step
from rlsys.cluster.schedule import Schedule
from rlsys.cluster.workers import Workers
from rlsys.reporting.metrics import batch_metrics
from rlsys.reporting.progress import STOP_GRACE_SECONDS
from rlsys.reporting.recorder import Recorder
from rlsys.runs.checkpoints import Checkpoint
from rlsys.runs.folder import RunFolder
from rlsys.runs.logs import METRICS
from rlsys.runs.mirror import Uploader
from rlsys.training.collection import Collector, demonstrate
from rlsys.training.evaluation import Evaluator
from rlsys.training.finishing import EarlyFinish
from rlsys.training.plan import Plan
from rlsys.training.saving import Saver
from rlsys.training.sources import BatchSource, ScheduledBatches
from rlsys.training.streaming import StreamedBatches
from rlsys.utils.timing import Stopwatch
from rlsys.utils.waiting import Abandoned, as_long_as

T = TypeVar("T")


class Loop:
    """Batch b is trained by version b of the weights, in step b + 1."""

    def __init__(
        self,
        plan: Plan,
        workers: Workers,
        learners: Learners,
        folder: RunFolder,
        recorder: Recorder,
        uploader: Uploader | None,
        should_stop: Callable[[], bool],
        early_finish: EarlyFinish,
    ) -> None:
        self._early_finish = early_finish
        self._should_stop = should_stop
        self._plan = plan
        self._recorder = recorder
        self._workers = workers
        self._progress = workers.monitor.progress
        self._run = plan.config.run
        self._schedule = Schedule.of(plan.config, plan.parent)
        self._collector = collector = Collector(plan, workers, folder.journal)
        self._learners = learners
        self._saver = Saver(plan.config, folder, learners, self._progress, uploader)
        self._evaluator = Evaluator(plan, workers, folder.journal)
        self._batches: BatchSource
        if plan.config.sync.streaming:
            self._batches = StreamedBatches(
                plan.config, workers, collector, self._learners.weights, folder.journal, should_stop
            )
        else:
            self._batches = ScheduledBatches(plan.config, self._schedule, workers, collector, self._learners.weights)

    async def run(self, resumed: Checkpoint | None) -> int:
        """Trains until the run finishes, or `should_stop`. Returns the step that it reached, which is saved."""
        try:
            step = await self._train(resumed)
            await self._saver.finish_checkpoint()
        except Exception:
            await self._saver.salvage_checkpoint()
            raise
        finally:
            await self._saver.close()
        if step == self._run.steps or self._early_finish.reason:
            await self._saver.export_last(step)
        return step

    async def _train(self, resumed: Checkpoint | None) -> int:
        step = saved = resumed.step if resumed else 0
        try:
            await self._start(resumed)
            while step < self._run.steps and not self._early_finish.reason:
                with for_step(step + 1):
                    row = await self._step(step + 1)
                    step += 1
                    await self._conclude(row)
                    stopping = self._should_stop() or self._early_finish.reason
                    if stopping or self._run.due(step, self._run.checkpoint_every):
                        saved = await self._save(step)
                if stopping:
                    break
        except Abandoned:  # the next batch did not come
            if step > saved:
                await self._save(step)
        finally:
            await self._batches.close()
        return step

    async def _step(self, step: int) -> dict[str, Any]:
        """Trains batch `step - 1`, and evaluates if that is due. Returns the step's row of metrics."""
        watch = Stopwatch()
        self._collector.watch.lap()
        self._learners.weights.new_bytes()
        with watch.phase("step"), self._progress.phase("step", step):
            with watch.phase("wait"):
                batch = await self._from_pools(self._batches.take(step - 1))
            retired = self._collector.retirement.record(step - 1, batch)
            with watch.phase("learn"):
                learned, advantages = await self._learners.train(batch)
            with watch.phase("publish"):
                await self._batches.publish(step)
        if not self._schedule.supervised:
            busy = self._collector.watch.lap().get("busy", 0.0)
            watch.seconds["rollout_idle"] = max(0.0, watch.seconds["step"] - busy)
            learned["sync/bytes"] = self._learners.weights.new_bytes()
            learned = batch_metrics(batch, step) | retired | learned
        self._recorder.batch(step, batch, advantages)
        held_out = await self._evaluate_unless_stalled(step, watch) if self._run.due(step, self._run.eval_every) else {}
        return _row(step, learned | held_out, batch.seconds | watch.seconds)

    async def _conclude(self, row: dict[str, Any]) -> None:
        """Logs a step. If the run is to finish with it, it is first evaluated, as every last step is."""
        step = row["step"]
        try:
            await self._early_finish.see(row)
        except Exception:
            self._log(row)
            await self._save(step)  # a fault in a callback costs no training
            raise
        if self._early_finish.reason and "time/eval" not in row:
            watch = Stopwatch()
            row = row | _row(step, await self._evaluate_unless_stalled(step, watch), watch.seconds)
        self._log(row)

    async def _evaluate_unless_stalled(self, step: int, watch: Stopwatch) -> dict[str, Any]:
        try:
            return await self._evaluate(step, watch)
        except Abandoned:
            self._progress.emit("slow", f"step {step} is saved without its evaluation, as the job is to stop")
            return {}

    async def _from_pools(self, work: Awaitable[T]) -> T:
        """Returns the result of `work`. If it stalls in a job that is to stop, ends the pools and raises Abandoned.

        It does so before the job as a whole would give up: the learners are idle, and can still save.
        """
        try:
            return await as_long_as(lambda: self._progress.is_worth_waiting(STOP_GRACE_SECONDS / 2), work)
        except Abandoned:
            await self._batches.close()
            await self._workers.stop_pools()
            raise

    async def _start(self, resumed: Checkpoint | None) -> None:
        step = resumed.step if resumed else 0
        with self._progress.phase("start"):
            if resumed:
                await self._learners.restore(resumed)
            self._collector.retirement.restore(resumed.driver if resumed else {})
            self._batches.restore(step, resumed.driver if resumed else {})
            await self._batches.publish(step)
        is_new = not (resumed and resumed.log_sizes[METRICS])  # a run with a parent begins at a checkpoint too
        if is_new and self._plan.held_out:
            watch = Stopwatch()
            with for_step(step):
                row = _row(step, await self._evaluate(step, watch), watch.seconds)
                self._log(row)
                await self._early_finish.see_start(row)

    async def _evaluate(self, step: int, watch: Stopwatch) -> dict[str, Any]:
        if not self._plan.held_out:
            return {}
        with watch.phase("eval"), self._progress.phase("eval", step):
            weights = await self._batches.evaluated_weights(step)
            groups, metrics = await self._from_pools(self._evaluator.evaluate(weights, step))
            with_targets = [prompt for prompt in self._plan.held_out if prompt.target is not None]
            if with_targets and (self._schedule.supervised or self._plan.config.algorithm.distills):
                targets = [demonstrate(self._plan.config, prompt, step) for prompt in with_targets]
                metrics["eval/loss"] = await self._learners.loss(targets)
            self._recorder.evaluation(step, groups)
            await self._saver.keep_best(step, metrics)
        return metrics

    async def _save(self, step: int) -> int:
        driver = self._batches.state() | self._collector.retirement.state()
        await self._saver.begin_checkpoint(step, driver, self._schedule.needed(step))
        return step

    def _log(self, row: dict[str, Any]) -> None:
        self._workers.monitor.step(row)
        self._recorder.step(row, self._progress.status.seconds_left)


def _row(step: int, metrics: dict[str, Any], seconds: dict[str, float]) -> dict[str, Any]:
    return {"step": step} | metrics | {f"time/{phase}": seconds[phase] for phase in sorted(seconds)}
