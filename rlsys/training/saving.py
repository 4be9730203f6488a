"""What a run keeps of its weights: checkpoints, which are written while it goes on, its best model and its last."""

import asyncio
from contextlib import ExitStack, suppress
from typing import Any

from rlsys.cluster.learners import Learners
from rlsys.config.schema import Config
from rlsys.reporting.progress import Progress
from rlsys.runs.best import best_metric, is_new_best
from rlsys.runs.checkpoints import Checkpoint
from rlsys.runs.folder import RunFolder
from rlsys.runs.mirror import Uploader
from rlsys.training.sources import DriverState

_POLL_SECONDS = 0.05


class Saver:
    """Writes one checkpoint at a time. It counts once the ranks have written their files, and this its manifest."""

    def __init__(
        self, config: Config, folder: RunFolder, learners: Learners, progress: Progress, uploader: Uploader | None
    ) -> None:
        self._config = config
        self._folder = folder
        self._learners = learners
        self._progress = progress
        self._uploader = uploader
        self._completing: asyncio.Task[None] | None = None
        self._completing_step = 0
        self._is_closing = False
        self._best_lock = asyncio.Lock()  # the mirror must not get half of each of two best models

    async def begin_checkpoint(self, step: int, driver: DriverState, versions: list[int]) -> None:
        """Waits for the last checkpoint, and for a copy in memory of this one, with the older `versions`."""
        await self.finish_checkpoint()
        with self._progress.phase("save", step), ExitStack() as stack:
            checkpoint = stack.enter_context(self._folder.saving(step, self._config.run.keep_checkpoints))
            checkpoint.driver = driver
            await self._learners.begin_saving(checkpoint, versions)
            self._completing = asyncio.create_task(self._complete(checkpoint, stack.pop_all()))
            self._completing_step = step

    async def finish_checkpoint(self) -> None:
        """Waits until the checkpoint that is being written, if any, is complete. Raises if it could not be written."""
        if completing := self._completing:
            with self._progress.phase("save", self._completing_step):
                if not completing.done():
                    await self._learners.finish_saving()
                await asyncio.shield(completing)
            self._completing = None

    async def salvage_checkpoint(self) -> None:
        """After an error, waits until the checkpoint that is being written is complete, or is known to have failed.

        The learners may be what has failed. A rank that is stuck answers no call, but still writes its files.
        """
        if (completing := self._completing) and not completing.done():
            written = asyncio.create_task(self._learners.finish_saving())
            await asyncio.wait([completing, written], return_when=asyncio.FIRST_COMPLETED)
            written.cancel()
            (failure,) = await asyncio.gather(written, return_exceptions=True)  # the error on its way is the cause
            if not failure:
                await asyncio.wait([completing])

    async def close(self) -> None:
        """Completes the checkpoint that is being written if all its files are there, and otherwise drops it."""
        self._is_closing = True
        if completing := self._completing:
            self._completing = None
            with suppress(_Dropped):
                await completing

    async def keep_best(self, step: int, metrics: dict[str, Any]) -> None:
        """Exports the model of an evaluation that beats all before it."""
        folder = self._folder
        metric = best_metric(self._config)
        best = folder.best_evaluation()
        async with self._best_lock:
            if is_new_best(self._config, metrics, best):
                assert metric is not None
                if step:
                    with self._progress.phase("export", step):
                        await self._learners.export_current(folder.best)
                folder.mark_best(metric, step, metrics[metric])
            elif step and metric and best and not best["step"] and not folder.best.exists():
                # The starting model is at hand anyway, so it is written only once training has failed to beat it.
                with self._progress.phase("export", step):
                    await self._learners.export(None, folder.best)

    async def export_last(self, step: int) -> None:
        """Writes `model/` from the checkpoint at which the run has finished."""
        try:
            with self._progress.phase("export", step):
                await self._learners.export(self._folder.checkpoints.open(step).path, self._folder.model)
        except Exception:
            if self._uploader:  # the checkpoint has been waiting for its model
                await asyncio.to_thread(self._uploader.send, step)
            raise
        self._folder.mark_exported(step)
        self._folder.journal.remove_if_empty()

    async def _complete(self, checkpoint: Checkpoint, saving: ExitStack) -> None:
        """Waits for the ranks' receipts. They are files, since a rank answers no call while it trains."""
        with saving:
            while not checkpoint.has_receipts(self._config.cluster.learner.workers):
                if self._is_closing:
                    raise _Dropped
                await asyncio.sleep(_POLL_SECONDS)
            checkpoint.take_receipts()
            await asyncio.to_thread(saving.pop_all().close)  # it waits for the disk, while workers need feeding
        await self._folder.journal.cut(checkpoint.step)
        if self._uploader and checkpoint.step < self._config.run.steps:  # the last one goes with its model
            async with self._best_lock:
                await asyncio.to_thread(self._uploader.send, checkpoint.step)


class _Dropped(Exception):
    """A checkpoint's files will not all come."""
