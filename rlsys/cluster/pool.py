"""The workers of one role. Work goes to whichever has least, and one that is lost is replaced."""

import asyncio
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Generic, TypeVar

from rlsys.cluster.actors import A
from rlsys.cluster.calls import Hung, RestartFromCheckpoint, WorkerLost, result, within
from rlsys.cluster.launching import Launcher, Worker
from rlsys.cluster.remote import Call
from rlsys.cluster.roles import Role, StartContext
from rlsys.errors import RunError
from rlsys.trajectory import Ref
from rlsys.utils.waiting import cancel, together

S = TypeVar("S")
T = TypeVar("T")

_PAUSE = 10.0  # seconds
_MOST_NAMED = 8  # of a call's prompts


@dataclass(frozen=True)
class Limit:
    """A call's time limit. The driver keeps it, since a call that never returns may not let go of its process."""

    seconds: float
    key: str  # of the config


@dataclass(frozen=True)
class Label:
    """What messages call a piece of work."""

    what: str  # as "the reward math"
    prompts: Sequence[str | int] = ()  # their ids

    def __str__(self) -> str:
        return f"{self.what} on {self._ids(repr)}" if self.prompts else self.what

    def at(self, worker: str) -> str:
        """Returns the words for a job that waits for `worker` to do this."""
        return f"{worker}, {self._ids(str)} ({self.what})" if self.prompts else f"{worker} ({self.what})"

    def _ids(self, spell: Callable[[object], str]) -> str:
        others = " and others" if len(self.prompts) > _MOST_NAMED else ""
        return f"prompt {', '.join(map(spell, self.prompts[:_MOST_NAMED]))}{others}"


@dataclass(frozen=True)
class Setup(Generic[A]):
    """A call that a worker must have had before some work, such as loading weights. It gets it once, while idle."""

    key: str  # equal for calls that do the same
    call: Call[A, None]


@dataclass
class _Load:
    """What a worker is doing."""

    calls: int = 0  # in flight
    setup: str | None = None  # the key of its last `Setup`
    is_exclusive: bool = False  # its call must have the worker to itself


@dataclass
class _Work(Generic[A]):
    call: Call[A, Any]
    objects: int
    label: Label
    limit: Limit
    setup: Setup[A] | None = None
    outcome: asyncio.Future[Any] = field(default_factory=asyncio.Future)
    hung: bool = False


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

    async def stop(self) -> None:
        """Ends all the workers."""
        await cancel(*self._tasks.values())

    async def call(self, call: Call[A, T], label: Label, limit: Limit | None = None) -> T:
        """Sends a call to the next free worker, and returns its result."""
        return (await self._submit(_Work(call, 0, label, limit or self._limit)))[0]

    async def produce(
        self,
        call: Call[A, tuple[S, *tuple[T, ...]]],
        objects: int,
        label: Label,
        setup: Setup[A] | None = None,
        rounds: int = 1,
    ) -> tuple[S, list[Ref[T]]]:
        """Sends a call that returns a summary and then `objects` values. Returns that, and references to those.

        A call that does several `rounds` of work has the time limit for each.
        """
        limit = replace(self._limit, seconds=rounds * self._limit.seconds)
        return await self._submit(_Work(call, objects, label, limit, setup))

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
        try:
            await self._launcher.place(worker)
            async with self._launcher.starting([worker]):
                await self._launcher.start(worker, self._context)
            self.ready[index] = worker
            self._loads[index] = _Load()
            self._count_ready()
            self._announce()
            await together(*(self._feed(index, worker) for _ in range(self.role.calls_at_once(self._context.config))))
        except WorkerLost as lost:
            monitor.restart(self.role.name, worker.name, f"{worker.name} {lost}", "a new worker takes its place")
            if index not in self.ready:
                await asyncio.sleep(_PAUSE)  # it may have been put on a node that Ray does not yet know to be dead
            return True
        except Exception as error:
            if isinstance(error, RestartFromCheckpoint) or not (self._running and self.ready):
                raise
            monitor.emit("short", f"going on without {worker.name}: {error}")
        finally:
            worker.actor.kill()
            self.ready.pop(index, None)
            self._loads.pop(index, None)
            self._count_ready()
            self._announce()
        return False

    def _count_ready(self) -> None:
        self._launcher.monitor.ready(self.role.name, len(self.ready), self.size)

    async def _feed(self, index: int, worker: Worker[A]) -> None:
        """Gives a worker one call after another, until it may go. Several of these may run for one worker."""
        load = self._loads[index]
        while True:
            # They all end together, since the pool may grow again while one still has a call.
            await self._until(lambda: not load.calls if self._may_go(index) else self._is_next_in_line(index))
            if self._may_go(index):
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
                await self._set_up(worker, load, work, work.setup)
            answer = await self._run(worker, work)
        except asyncio.CancelledError:  # the worker was lost in another call
            self._queue.appendleft(work)
            raise
        except WorkerLost as lost:
            if isinstance(lost, Hung) and work.hung and not work.outcome.done():
                work.outcome.set_exception(RunError(f"{lost}, on two workers"))
            work.hung |= isinstance(lost, Hung)
            self._queue.appendleft(work)
            self._announce()
            raise WorkerLost(f"hung: {lost}" if isinstance(lost, Hung) else f"{lost}, given {work.label}") from None
        except Exception as error:
            if not work.outcome.done():
                work.outcome.set_exception(error)
        else:
            if not work.outcome.done():
                work.outcome.set_result(answer)

    async def _set_up(self, worker: Worker[A], load: _Load, work: _Work[A], setup: Setup[A]) -> None:
        load.setup = None
        load.is_exclusive = True
        try:
            await self._run(worker, _Work(setup.call, 0, work.label, self._limit))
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
            summary, *refs = worker.actor.send_split(work.call, 1 + work.objects)
            late = Hung(f"{work.label} did not return within {work.limit.seconds:g} s ({work.limit.key})")
            with self._launcher.monitor.progress.waiting_for(work.label.at(worker.name)):
                return await within(work.limit.seconds, result(summary, worker.role), late), refs
