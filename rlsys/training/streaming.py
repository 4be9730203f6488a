"""`sync.streaming`: groups start whenever there is room, and the learner takes those that have finished.

The loop waits in `take`. Each group is a task, which starts others as it ends. New weights reach the engines between
two tokens.
"""

import asyncio
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace

from rlsys.cluster.remote import for_step
from rlsys.cluster.roles import ENVIRONMENT, ROLLOUT
from rlsys.cluster.weight_sync import WeightSync
from rlsys.cluster.workers import Workers
from rlsys.config.schema import Config
from rlsys.runs.journal.folder import Journal
from rlsys.training.collection import Collected, Collector
from rlsys.training.failures import Tally, account_for_failures, has_too_many_failures
from rlsys.training.sources import DriverState
from rlsys.training.window import Window
from rlsys.trajectory import EXAMPLES, Backlog, Batch
from rlsys.utils.timing import Stopwatch
from rlsys.utils.waiting import cancel


class StreamedBatches:
    """The `BatchSource` in which timing decides which groups share a batch.

    After a return to a checkpoint it first does as the journal says: each group is started at the same version as
    before, and each batch takes the same groups.
    """

    def __init__(
        self,
        config: Config,
        workers: Workers,
        collector: Collector,
        weights: WeightSync,
        journal: Journal,
        should_stop: Callable[[], bool],
    ) -> None:
        self._config = config
        self._workers = workers
        self._collector = collector
        self._weights = weights
        self._journal = journal
        self._should_stop = should_stop
        self._history = collector.history
        self._replayed = {place for places in self._history.batches.values() for place in places}
        self._window = Window(config.data.prompts_per_step, config.sync.offset, next_place=0)
        self._version = 0
        self._is_taking = False  # whether the step that trains this version has begun
        self._running: dict[int, asyncio.Task[None]] = {}  # by place
        self._finished: dict[int, Collected] = {}  # in the order in which they did
        # Failures end early or late, and so crowd into some batches. Their share is that of a whole window.
        self._tallies = deque[Tally](maxlen=(config.sync.offset + 1) * config.data.prompts_per_step)
        self._error: Exception | None = None
        self._changed = asyncio.Event()
        self._watch = Stopwatch()

    def restore(self, step: int, state: DriverState) -> None:
        stored = state.get("streaming", {"next_place": step * self._window.size, "starts": []})
        self._window = replace(self._window, next_place=stored["next_place"], starts=dict(stored["starts"]))
        group_size = self._config.rollout.group_size
        trained = min(step, self._window.offset + 1) * self._window.size
        scored = {str(reward.name): group_size for reward in self._config.rewards}
        self._tallies.extend([Tally(group_size, scored, ())] * trained)  # whose failures have been accepted

    def state(self) -> DriverState:
        starts = [[place, version] for place, version in self._window.starts.items()]
        return {"streaming": {"next_place": self._window.next_place, "starts": starts}}

    async def publish(self, version: int) -> None:
        await self._weights.keep_only([version])
        self._workers.pool(ROLLOUT).keep_set_up((await self._weights.publish(version)).push)
        self._version = version
        self._is_taking = False
        if version < self._config.run.steps:
            for place in sorted(self._window.starts.keys() - self._running.keys() - self._finished.keys()):
                self._launch(place)  # the checkpoint holds it
            self._start_groups()

    async def take(self, batch: int) -> Batch:
        self._is_taking = True
        self._start_groups()
        with ExitStack() as waits:
            is_overdue = False
            while (places := self._choose(batch)) is None:
                if not is_overdue and len(self._finished) >= self._window.size:
                    is_overdue = True
                    waits.enter_context(self._watch.phase("wait_for_slow"))
                self._show_backlog(waits_for_slow=is_overdue)
                self._changed.clear()
                await self._changed.wait()
        account_for_failures(self._config, self._workers.monitor, self._tallies, f"the groups up to step {batch + 1}")
        oldest = min(self._window.starts[place] for place in places)
        places = sorted(places, key=lambda place: place % self._window.size)  # those that kept their pixels first
        seconds = {"wait_for_slow": 0.0} | self._watch.lap()
        taken = await self._collector.batch(batch, [self._finished[place] for place in places], oldest, seconds)
        # Only now, since a stop may cancel the wait above, and then saves the window.
        self._window.remove(places)
        for place in places:
            del self._finished[place]
        return replace(taken, backlog=self._show_backlog())

    async def evaluated_weights(self, version: int) -> None:
        """The learners wait for an evaluation, so no later version can reach the engines during it."""

    async def close(self) -> None:
        await cancel(*self._running.values())

    def _choose(self, batch: int) -> list[int] | None:
        """Returns the places for a batch, or None if it must wait. Raises the error of any group."""
        if self._error:
            raise self._error
        if len(self._finished) < self._window.size:
            return None
        is_undecided = self._running and len(self._tallies) != self._tallies.maxlen
        if is_undecided and has_too_many_failures(self._config, self._tallies):
            return None
        if places := self._history.batches.get(batch):
            return places if all(place in self._finished for place in places) else None
        return self._window.choose(batch, list(self._finished))

    def _start_groups(self) -> None:
        """Starts the next places, as far as the staleness bound and the workers have room.

        A job that is to stop starts only what its last step lacks, since it would abandon any others.
        """
        window = self._window
        history = self._history
        pool = self._workers.pool(ENVIRONMENT) if self._config.env.is_on else self._workers.pool(ROLLOUT)
        while window.has_room(self._version):
            place = window.next_place
            if place in history.starts:
                if history.starts[place] > self._version:
                    return
                window.start(history.starts[place])
            else:
                # A group that was begun may have tokens of this version, so it cannot wait for a later one.
                has_worker = len(self._running) < pool.capacity or place <= history.last_begun
                last_step = self._version + self._is_taking if self._should_stop() else self._config.run.steps
                is_needed = place < last_step * window.size
                if self._version + 1 in history.batches or not (has_worker and is_needed):
                    return
                self._journal.add_start(window.start(self._version), self._version)
            self._launch(place)

    def _launch(self, place: int) -> None:
        with for_step(self._version + 1):
            self._running[place] = asyncio.create_task(self._collect(place))

    async def _collect(self, place: int) -> None:
        steps = range(self._version + 1, self._window.starts[place] + self._window.offset + 2)  # that may train it
        may_show = place % self._window.size < EXAMPLES and any(map(self._config.run.shows_examples, steps))
        try:
            (collected,) = await self._collector.collect([place], None, self._watch, lambda _: may_show)
            del self._running[place]
            self._finished[place] = collected
            tally = Tally.of([collected.group, *collected.replaced])
            was_accepted = place in self._replayed and collected.group.receipt in self._history.scores
            self._tallies.append(replace(tally, failures=()) if was_accepted else tally)
            self._start_groups()
            self._show_backlog()
        except Exception as error:
            self._error = self._error or error
        self._changed.set()

    def _show_backlog(self, *, waits_for_slow: bool = False) -> Backlog:
        """Returns the backlog, and puts it into the run's status. The slow group is the oldest that is running."""
        backlog = Backlog(len(self._running), len(self._finished))
        slowest = str(self._collector.prompt(min(self._running)).id) if waits_for_slow and self._running else None
        self._workers.monitor.backlog(backlog, slowest)
        return backlog
