"""The learner's actors. They work in step, so one that is lost takes all with it."""

from collections.abc import Awaitable, Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

from ray.exceptions import RayTaskError

from rlsys.cluster.actors import LearnerActor, Site, Started
from rlsys.cluster.calls import Hung, RestartFromCheckpoint, WorkerLost, result, within
from rlsys.cluster.launching import Launcher, Worker
from rlsys.cluster.placement import Placement
from rlsys.cluster.remote import Call
from rlsys.cluster.reservation import Reservation
from rlsys.cluster.roles import LEARNER, StartContext
from rlsys.config.schema import Config
from rlsys.trajectory import Ref
from rlsys.utils.files import partial_name
from rlsys.utils.waiting import together

T = TypeVar("T")
_Rank = Worker[LearnerActor]

_NOTICE_SECONDS = 120.0  # in which Ray notices that a node is gone


class Ranks:
    """Sends each call to all the ranks. Raises RestartFromCheckpoint when one dies or hangs."""

    def __init__(self, config: Config, launcher: Launcher, placement: Placement, reservation: Reservation) -> None:
        self._config = config
        self._launcher = launcher
        self._placement = placement
        self._reservation = reservation
        self._rendezvous = partial_name(Path(config.run.dir) / "rendezvous")
        self.workers: list[_Rank] = []
        self.sites: list[Site] = []
        self.buckets = 0  # in a version of the weights
        self.precision = ""
        self.gpu_bytes = 0  # of the smallest GPU

    async def start(self) -> None:
        """Creates the ranks, and has them load the model and join each other."""
        placement = self._placement
        for rank in range(placement.workers):
            place = self._reservation.place_of((LEARNER.name, rank // placement.neighbours), placement.demand)
            self.workers.append(self._launcher.create(LEARNER, rank, placement, place))
        self.sites = await self._each(lambda _, worker: self._launcher.place(worker))

        def start_rank(rank: int, worker: _Rank) -> Awaitable[Started]:
            return self._launcher.start(worker, StartContext(self._config, rendezvous=str(self._rendezvous), rank=rank))

        async with self._launcher.starting(self.workers):
            started = await self._each(start_rank)
        self.buckets = started[0].buckets
        self.precision = str(started[0].precision)
        self.gpu_bytes = min(rank.gpu_bytes for rank in started)
        self._launcher.monitor.ready(LEARNER.name, len(self.workers), placement.workers)

    def stop(self) -> None:
        """Ends all the ranks."""
        for worker in self.workers:
            worker.actor.kill()
        self.workers = []
        self._rendezvous.unlink(missing_ok=True)
        self._launcher.monitor.ready(LEARNER.name, 0, self._placement.workers)

    async def on_all(self, call: Call[LearnerActor, T]) -> list[T]:
        """Sends the same call to every rank, and returns their results."""
        return await self.on_each([call] * len(self.workers))

    async def on_each(self, calls: Sequence[Call[LearnerActor, T]]) -> list[T]:
        """Takes a call for each rank, and returns their results."""
        async with self._launcher.gpu_lease.hold(LEARNER.name):
            return await self._bounded(lambda rank, worker: worker.call(calls[rank]))

    async def produce(
        self, calls: Sequence[Call[LearnerActor, Iterator[Any]]], counts: Sequence[int]
    ) -> list[tuple[list[Ref[Any]], Any]]:
        """Takes for each rank a call that yields its count of objects, and then a summary.

        Returns for each rank the references to the objects, and the summary.
        """

        async def produce_on(rank: int, worker: _Rank) -> tuple[list[Ref[Any]], Any]:
            *refs, summary = worker.actor.send_split(calls[rank], counts[rank] + 1)
            return refs, await result(summary, LEARNER)

        async with self._launcher.gpu_lease.hold(LEARNER.name):
            return await self._bounded(produce_on)

    async def without_lease(self, call: Call[LearnerActor, None]) -> None:
        """Sends every rank a call that needs no room on its GPU, or that makes some."""
        await self._bounded(lambda _, worker: worker.call(call))

    async def _bounded(self, work: Callable[[int, _Rank], Awaitable[T]]) -> list[T]:
        seconds = self._config.cluster.hang_timeout
        late = Hung(f"did not answer within {seconds:g} s (cluster.hang_timeout)")

        async def timed(rank: int, worker: _Rank) -> T:
            with self._launcher.monitor.progress.waiting_for(worker.name):
                return await within(seconds, work(rank, worker), late)

        async with self._launcher.gpu_locks.hold(gpu for worker in self.workers for gpu in worker.gpus):
            return await self._each(timed)

    async def _each(self, work: Callable[[int, _Rank], Awaitable[T]]) -> list[T]:
        try:
            calls = [_restart_if_lost(worker, work(rank, worker)) for rank, worker in enumerate(self.workers)]
            return await together(*calls)
        except RayTaskError as error:
            # A rank whose peer has died fails in the collective, which may be heard of first.
            pings = [_restart_if_lost(worker, result(worker.actor.ping(), LEARNER)) for worker in self.workers]
            await within(_NOTICE_SECONDS, together(*pings), error)
            raise


async def _restart_if_lost(worker: _Rank, work: Awaitable[T]) -> T:
    try:
        return await work
    except WorkerLost as lost:
        raise RestartFromCheckpoint(f"{worker.name} {lost}") from None
