"""The workers of one role. Work goes to whichever has least, and one that is lost is replaced."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Generic, TypeVar

from rlsys.cluster.actors import A, Actor
from rlsys.cluster.calls import Hung, LostTwice, NoPlace, RestartFromCheckpoint, WorkerLost, result, within
from rlsys.cluster.launching import Launcher, Worker
from rlsys.cluster.remote import ActorHandle, Call, remote_call
from rlsys.cluster.roles import Role, StartContext
from rlsys.cluster.work import Label, Limit, Setup
from rlsys.trajectory import Ref
from rlsys.utils.waiting import cancel, together

S = TypeVar("S")
T = TypeVar("T")

_PAUSE = 10.0  # seconds
_HEARTBEAT_SECONDS = 1.0
_CLOSE_SECONDS = 40.0


@dataclass
class _Load:
    """What a worker is doing."""

    calls: int = 0  # in flight
    setup: str | None = None  # the key of its last `Setup`
    is_exclusive: bool = False  # its call must have the worker to itself
    unlimited: int = 0  # of the calls, those without a time limit
    is_leaving: bool = False
    taking: asyncio.Lock = field(default_factory=asyncio.Lock)  # held by the one feeder that watches the queue
    catching_up: asyncio.Lock = field(default_factory=asyncio.Lock)  # held while it gets the pool's standing setup


@dataclass
class _Work(Generic[A]):
    call: Call[A, Any] | Callable[[ActorHandle[A]], Awaitable[Any]]  # or a function that borrows the worker
    objects: int
    label: Label
    limit: Limit | None  # without one, the worker must answer a heartbeat meanwhile
    setup: Setup[A] | None = None  # which it gets while it is idle
    claims: frozenset[Hashable] = frozenset()
    outcome: asyncio.Future[Any] = field(default_factory=asyncio.Future)
    losses: int = 0  # the workers that hung on it
    counts_deaths: bool = False  # and those that died


class Pool(Generic[A]):
    """Has a task for each index, which starts a worker, feeds it from the queue, and starts another if it is lost."""

    def __init__(
        self,
        role: Role[A],
        launcher: Launcher,
        create: Callable[[int], Worker[A]],
        vacate: Callable[[int], None],
        context: StartContext,
        limit: Limit,
    ) -> None:
        """`create` takes a worker's index, and so does `vacate`, once no worker is to have it any more.

        `limit` holds for each call that has none of its own.
        """
        self._vacate = vacate
        self.role = role
        self.size = 0
        self.ready: dict[int, Worker[A]] = {}
        self._launcher = launcher
        self._create = create
        self._context = context
        self._limit = limit
        self._tasks: dict[int, asyncio.Task[None]] = {}
        self._loads: dict[int, _Load] = {}  # of the ready workers
        self._queue: deque[_Work[A]] = deque()
        self._standing_setup: Setup[A] | None = None
        self._claimed: set[Hashable] = set()  # by the work in flight
        self._changed = asyncio.Event()
        self._failure: Exception | None = None
        self._running = False

    async def started(self) -> None:
        """Waits until it has had all its workers once."""
        await self._until(lambda: self._running or self._failure or len(self.ready) >= self.size)
        if self._failure:
            raise self._failure
        self._running = True

    def resize(self, size: int) -> None:
        """Sets the number of workers. New ones join when they are ready, and those that go finish their work first."""
        self.size = size
        for index in range(size):
            if index not in self._tasks or self._tasks[index].done():
                self._tasks[index] = asyncio.create_task(self._fill(index))
        for index in [index for index in self._tasks if index >= size and index not in self.ready]:
            self._tasks.pop(index).cancel()
            self._vacate(index)
        self._count_ready()
        self._announce()

    @property
    def capacity(self) -> int:
        """How many calls all its workers take at once."""
        return self.size * self.role.calls_at_once(self._context.config)

    def keep_set_up(self, setup: Setup[A]) -> None:
        """Has busy workers take `setup` at once, beside their calls, and all others before their next work."""
        self._standing_setup = setup
        self._announce()

    async def drain(self) -> None:
        """Waits until no work is in flight or wanted."""

        def is_idle() -> bool:
            is_busy = any(load.calls for load in self._loads.values())
            return not is_busy and all(work.outcome.done() for work in self._queue)

        await self._until(is_idle)

    async def stop(self) -> None:
        """Ends all the workers."""
        await cancel(*self._tasks.values())

    async def call(self, call: Call[A, T], label: Label, limit: Limit | None = None, *, may_fail: bool = False) -> T:
        """Sends a call to the next free worker, and returns its result.

        Raises LostTwice once two workers have hung on it, or if it `may_fail` died.
        """
        return (await self._submit(_Work(call, 0, label, limit or self._limit, counts_deaths=may_fail)))[0]

    async def lend(self, use: Callable[[ActorHandle[A]], Awaitable[T]], label: Label, setup: Setup[A] | None) -> T:
        """Returns the result of `use`, which may call a worker for as long as it likes, and raise WorkerLost."""
        return (await self._submit(_Work(use, 0, label, None, setup)))[0]

    async def produce(
        self,
        call: Call[A, tuple[S, *tuple[T, ...]]],
        objects: int,
        label: Label,
        setup: Setup[A] | None = None,
        rounds: int | None = 1,
        claims: frozenset[Hashable] = frozenset(),
    ) -> tuple[S, list[Ref[T]]]:
        """Sends a call that returns a summary and then `objects` values. Returns that, and references to those.

        A call that does several `rounds` of work has the time limit for each. With None, it has no limit. Calls that
        share any of their `claims` run one after the other.
        """
        limit = None if rounds is None else replace(self._limit, seconds=rounds * self._limit.seconds)
        return await self._submit(_Work(call, objects, label, limit, setup, claims))

    async def on_all(self, call: Call[A, None]) -> None:
        """Sends each ready worker, once idle, a call that no replacement needs. A loss shows at its next work."""

        async def send(worker: Worker[A], load: _Load) -> None:
            await self._until(lambda: not load.calls)
            try:
                await self._run(worker, _Work(call, 0, Label(call.method.__name__), self._limit))
            except WorkerLost:
                worker.actor.kill()

        await together(*(send(worker, self._loads[index]) for index, worker in self.ready.items()))

    async def _submit(self, work: _Work[A]) -> tuple[Any, list[Ref[Any]]]:
        async with self._launcher.gpu_lease.hold(self.role.name):
            if self._failure:
                raise self._failure
            self._queue.append(work)
            self._announce()
            return await work.outcome

    async def _fill(self, index: int) -> None:
        try:
            while await self._serve(index, self._create(index)) and (index < self.size or not self.ready):
                pass
            self._vacate(index)
        except Exception as error:
            self._failure = self._failure or error
            for work in self._queue:
                if not work.outcome.done():
                    work.outcome.set_exception(error)
            self._announce()

    async def _serve(self, index: int, worker: Worker[A]) -> bool:
        """Starts a worker and feeds it until it goes or is lost. Returns whether its index needs another."""
        monitor = self._launcher.monitor
        its_start = f"the start of {worker.name}"  # whose failures are counted apart from the losses of a ready worker
        try:
            await self._launcher.place(worker)
            async with self._launcher.starting([worker]):
                await self._launcher.start(worker, replace(self._context, losses=monitor.losses(worker.name)))
            self.ready[index] = worker
            self._loads[index] = _Load()
            self._count_ready()
            self._announce()
            await self._work_until_it_goes(index, worker)
        except WorkerLost as lost:
            counted_as = worker.name if index in self.ready else its_start
            monitor.restart(self.role.name, counted_as, f"{worker.name} {lost}", "a new worker takes its place")
            if index not in self.ready:
                await asyncio.sleep(_PAUSE)  # it may have been put on a node that Ray does not yet know to be dead
            return True
        except RestartFromCheckpoint:
            raise
        except Exception as error:
            may_try_again = (self._running or self.role.may_fail_to_start) and not isinstance(error, NoPlace)
            if may_try_again and monitor.losses(its_start) < self._context.config.cluster.max_restarts:
                monitor.restart(self.role.name, its_start, f"{worker.name} did not start: {error}", "trying again")
                await asyncio.sleep(_PAUSE)
                return True
            if not (self._running and self.ready):
                raise
            monitor.emit("short", f"going on without {worker.name}: {error}")
        finally:
            worker.actor.kill()
            self.ready.pop(index, None)
            self._loads.pop(index, None)
            monitor.episodes(worker.name, 0)
            self._count_ready()
            self._announce()
        return False

    async def _work_until_it_goes(self, index: int, worker: Worker[A]) -> None:
        """Feeds and watches a worker until it may go, or the pool stops, and then has it close. Raises WorkerLost."""
        feeders = (self._feed(index, worker) for _ in range(self.role.calls_at_once(self._context.config)))
        duties = (together(*feeders), self._watch(index, worker), self._follow_setups(index, worker))
        tasks = [asyncio.ensure_future(duty) for duty in duties]
        is_lost = False
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            is_lost = any(task.exception() for task in done)
            for task in done:
                task.result()
        finally:
            await cancel(*tasks)
            if self.role.close and not is_lost:
                with suppress(WorkerLost):  # it is ended next in any case
                    await within(_CLOSE_SECONDS, worker.call(self.role.close), Hung())

    async def _watch(self, index: int, worker: Worker[A]) -> None:
        """Raises WorkerLost if a worker stops answering while it has a call without a time limit."""
        load = self._loads[index]
        late = Hung(f"hung: it gave no sign of life within {self._limit.seconds:g} s ({self._limit.key})")
        while True:
            await asyncio.sleep(_HEARTBEAT_SECONDS)
            episodes = 0
            if load.unlimited:
                answer = result(worker.actor.send_unlisted(remote_call(Actor.heartbeat)), self.role)
                episodes = await within(self._limit.seconds, answer, late)
            self._launcher.monitor.episodes(worker.name, episodes)

    async def _follow_setups(self, index: int, worker: Worker[A]) -> None:
        """Gives a busy worker each new standing setup. Raises WorkerLost, since a failure may leave it half done."""
        load = self._loads[index]
        while True:
            await self._until(lambda: load.calls and self._is_behind(load))
            setup = self._standing_setup
            try:
                await self._catch_up(worker, load)
            except RestartFromCheckpoint:  # they were lost with a learner's node, and the worker is as it was
                await self._until(partial(self._has_another_setup, setup))
            except WorkerLost:
                raise
            except Exception as error:
                raise WorkerLost(f"could not take new weights: {error}") from None

    def _has_another_setup(self, setup: Setup[A] | None) -> bool:
        return self._standing_setup is not setup

    def _is_behind(self, load: _Load) -> bool:
        return self._standing_setup is not None and self._standing_setup.key != load.setup

    async def _catch_up(self, worker: Worker[A], load: _Load) -> None:
        async with load.catching_up:
            if (setup := self._standing_setup) and self._is_behind(load):
                await self._set_up(worker, load, setup, Label("new weights"))

    def _count_ready(self) -> None:
        self._launcher.monitor.ready(self.role.name, len(self.ready), self.size)

    async def _feed(self, index: int, worker: Worker[A]) -> None:
        """Gives a worker one call after another, until it may go. Several of these may run for one worker."""
        load = self._loads[index]
        while True:
            async with load.taking:
                if not load.is_leaving:
                    await self._until(lambda: not load.calls if self._may_go(index) else self._is_next_in_line(index))
                # They all end together, since the pool may grow again meanwhile.
                load.is_leaving |= self._may_go(index)
                if load.is_leaving:
                    return
                work = self._queue.popleft()
                load.calls += 1
                self._announce()
            try:
                if not work.outcome.done():
                    await self._do(worker, load, work)
            finally:
                load.calls -= 1
                self._announce()
            del work  # which would keep its weights in the store while the worker is idle

    def _may_go(self, index: int) -> bool:
        return index >= self.size and any(other < self.size for other in self.ready)

    def _is_next_in_line(self, index: int) -> bool:
        """Returns whether the first work in the queue is this worker's: it can take it, and none that can has less."""
        if not self._queue:
            return False
        setup = self._queue[0].setup

        def can_take(load: _Load) -> bool:
            return not load.calls or (not load.is_exclusive and (setup is None or setup.key == load.setup))

        own = self._loads[index]
        rivals = (load for other, load in self._loads.items() if load.calls < own.calls and not self._may_go(other))
        return can_take(own) and not (own.calls and any(map(can_take, rivals)))

    async def _do(self, worker: Worker[A], load: _Load, work: _Work[A]) -> None:
        try:
            if work.setup and work.setup.key != load.setup:
                await self._set_up(worker, load, work.setup, work.label, alone=True)
            await self._catch_up(worker, load)
            await self._until(lambda: self._claimed.isdisjoint(work.claims))
            self._claimed |= work.claims
            load.unlimited += work.limit is None
            try:
                answer = await self._run(worker, work)
            finally:
                load.unlimited -= work.limit is None
                self._claimed -= work.claims
        except asyncio.CancelledError:  # the worker was lost in another call
            self._queue.appendleft(work)
            raise
        except WorkerLost as lost:
            work.losses += isinstance(lost, Hung) or work.counts_deaths
            if work.losses == 2 and not work.outcome.done():
                cause = lost if isinstance(lost, Hung) else f"{work.label} ended its process"
                work.outcome.set_exception(LostTwice(f"{cause}, on two workers"))
            self._queue.appendleft(work)
            self._announce()
            raise WorkerLost(f"hung: {lost}" if isinstance(lost, Hung) else f"{lost}, given {work.label}") from None
        except Exception as error:
            if not work.outcome.done():
                work.outcome.set_exception(error)
        else:
            if not work.outcome.done():
                work.outcome.set_result(answer)

    async def _set_up(self, worker: Worker[A], load: _Load, setup: Setup[A], label: Label, alone: bool = False) -> None:
        """Sends a worker a setup. If it must have that `alone`, it gets no further work meanwhile."""
        held = load.setup
        load.setup = None
        load.is_exclusive = alone
        try:
            await self._run(worker, _Work(setup.call_after(held), 0, label, self._limit))
            load.setup = setup.key
        finally:
            load.is_exclusive = False
            self._announce()

    async def _until(self, condition: Callable[[], Any]) -> None:
        while not condition():
            await self._changed.wait()

    def _announce(self) -> None:
        self._changed.set()
        self._changed.clear()

    async def _run(self, worker: Worker[A], work: _Work[A]) -> tuple[Any, list[Ref[Any]]]:
        async with self._launcher.gpu_locks.hold(worker.gpus):
            with self._launcher.monitor.progress.waiting_for(work.label.at(worker.name)):
                if not isinstance(work.call, Call):
                    return await work.call(worker.actor), []
                summary, *refs = worker.actor.send_split(work.call, 1 + work.objects)
                answer = _summary_of(summary, refs, worker.role)
                if work.limit is None:
                    return await answer, refs
                late = Hung(f"{work.label} did not return within {work.limit.seconds:g} s ({work.limit.key})")
                return await within(work.limit.seconds, answer, late), refs


async def _summary_of(summary: Ref[S], objects: Sequence[Ref[Any]], role: Role[Any]) -> S:
    """Returns the first of a call's results. If the call has failed, all hold its error, and Ray prints any unread."""
    try:
        return await result(summary, role)
    except Exception:
        await asyncio.gather(*objects, return_exceptions=True)
        raise
