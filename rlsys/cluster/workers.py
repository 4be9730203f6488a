"""All the actors of a job: starting them side by side, scaling them, and restarting them from a checkpoint."""

from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Mapping
from contextlib import asynccontextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar, cast

from rlsys.cluster.actors import A, Actor, LearnerActor, ReferenceActor
from rlsys.cluster.calls import NoPlace, RestartFromCheckpoint
from rlsys.cluster.connection import Connection, cluster_nodes
from rlsys.cluster.gpu_sharing import GpuLease
from rlsys.cluster.in_process import InProcessPool
from rlsys.cluster.launching import Launcher, Worker
from rlsys.cluster.monitor import Monitor
from rlsys.cluster.placement import Placement, has_room, job_bundles, rescale
from rlsys.cluster.pool import Pool
from rlsys.cluster.precisions import Precisions
from rlsys.cluster.ranks import Ranks
from rlsys.cluster.remote import fetched_on_arrival, remote_call
from rlsys.cluster.reservation import Reservation
from rlsys.cluster.roles import ENVIRONMENT, LEARNER, REFERENCE, REWARD, ROLES, ROLLOUT, Role, StartContext
from rlsys.cluster.work import Label, Limit
from rlsys.config.schema import Config
from rlsys.config.secrets import texts_to_hide
from rlsys.errors import InputError
from rlsys.reporting.progress import Progress
from rlsys.utils.files import partial_name
from rlsys.utils.waiting import in_background, together

T = TypeVar("T")


class Workers:
    """The ranks and the pools of the roles in `placements`. They exist while `run` does."""

    def __init__(
        self,
        context: StartContext,
        placements: Mapping[str, Placement],
        connection: Connection,
        progress: Progress,
        precisions: Precisions | None = None,
        resident_roles: Callable[[Config, int], Collection[str]] = lambda config, gpu_bytes: (),
    ) -> None:
        """`resident_roles` names the colocated roles that can stay on GPUs of that size while the others work."""
        self._resident_roles = resident_roles
        self._resident: Collection[str] = ()
        config = self._config = context.config
        self.placements = dict(placements)
        self.monitor = Monitor(config, progress)
        self._context = context
        self._connection = connection
        self._pools: dict[str, Pool[Any]] = {}
        self._ranks: Ranks | None = None
        self._colocated = [role for role, placement in placements.items() if placement.colocated]
        self._marker = partial_name(Path(config.run.dir) / "shared") if self.has(LEARNER) else None
        self._reservation = Reservation(config.run.shown_name, progress, config.cluster.start_timeout)
        self._launcher = Launcher(
            config.run.shown_name,
            connection,
            self.monitor,
            self._gpu_lease(),
            config.cluster.start_timeout,
            self._marker,
            texts_to_hide(config),
            precisions or Precisions({}),
        )

    @property
    def ranks(self) -> Ranks:
        assert self._ranks
        return self._ranks

    def has(self, role: Role[A]) -> bool:
        """Returns whether the job has workers of `role`."""
        return role.name in self.placements

    def pool(self, role: Role[A]) -> Pool[A]:
        """Returns the running pool of any role but the learner."""
        return self._pools[role.name]

    async def run(self, attempt: Callable[[], Awaitable[T]]) -> T:
        """Starts the actors, returns what `attempt` does, and ends them. After each restart it calls that again."""
        async with self._lifetime():
            while True:
                try:
                    await self._reservation.acquire(lambda: job_bundles(self.placements))
                    with self.monitor.progress.phase("start"):
                        await self._start()
                        await self._drain()
                    return await attempt()
                except RestartFromCheckpoint as cause:
                    remedy = "going back to the last checkpoint" if self._ranks else "starting again"
                    self.monitor.restart(LEARNER.name, "learners", str(cause), remedy)
                    await self._stop(self._colocated)
                except NoPlace as cause:
                    if not has_room(cluster_nodes(), job_bundles(self.placements).values()):
                        raise
                    # Other jobs have the room, and may be waiting for what this one holds.
                    self.monitor.restart(
                        LEARNER.name, "learners", str(cause), "the job queues again, from its last checkpoint"
                    )
                    await self._stop(list(self._pools))
                    self._reservation.release()

    async def stop_pools(self) -> None:
        """Ends all the workers but the learners, whatever they are doing."""
        for role in list(self._pools):
            await self._pools.pop(role).stop()

    def scale(self, counts: Mapping[str, int]) -> None:
        """Sets the numbers of workers, by role. Raises InputError, and changes nothing, where one cannot be had."""
        if self._config.cluster.in_process and counts.keys() & {REWARD.name, ENVIRONMENT.name}:
            raise InputError("cluster.in_process: rewards and episodes have no workers to scale")
        before = self.placements
        self.placements = rescale(self._config, before, counts, cluster_nodes(), self._connection.grows)
        for role, count in counts.items():
            self.monitor.emit("scale", f"{role} workers: from {before[role].workers} to {count}")
            if role in self._pools:
                self._pools[role].resize(count)
            else:
                self.monitor.ready(role, 0, count)
        running = [worker for pool in self._pools.values() for worker in pool.ready.values()]
        for worker in running + (self._ranks.workers if self._ranks else []):
            worker.actor.send(remote_call(Actor.use_threads, self.placements[worker.role.name].threads))

    @asynccontextmanager
    async def _lifetime(self) -> AsyncIterator[None]:
        for role, placement in self.placements.items():
            self.monitor.ready(role, 0, placement.workers)
        if self._marker:
            self._marker.touch()
        try:
            async with in_background(self.monitor.export()):
                yield
        finally:
            await self._stop(list(self._pools))
            self._reservation.release()
            if self._marker:
                self._marker.unlink(missing_ok=True)

    async def _start(self) -> None:
        """Starts the roles that are not running."""
        if learner := self.placements.get(LEARNER.name):
            self._ranks = Ranks(self._config, self._launcher, learner, self._reservation)
        for role in self.placements:
            if role not in (LEARNER.name, *self._colocated, *self._pools):
                self._add_pool(ROLES[role])
        await together(self._start_learners(), *(pool.started() for pool in self._pools.values()))
        if self._config.cluster.wait_for_nodes is True:
            self.scale({})  # the threads, for the nodes that have come
        if self._ranks and self.has(REFERENCE):
            call = remote_call(ReferenceActor.frozen_heads)
            _, (heads,) = await self.pool(REFERENCE).produce(call, 1, Label("its head to send"))
            await self._ranks.on_all(remote_call(LearnerActor.set_reference_heads, fetched_on_arrival(heads)))

    async def _drain(self) -> None:
        """Waits for the rollouts of an attempt that lost its learners. The next one finds them in the journal."""
        for role in (ROLLOUT, ENVIRONMENT):
            if role.name in self._pools:
                await self._pools[role.name].drain()

    async def _start_learners(self) -> None:
        """Starts the ranks, and then one by one the roles that are colocated with them."""
        if self._ranks:
            await self._ranks.start()
            if self._colocated:
                self._resident = self._resident_roles(
                    self._config.in_precision(self.ranks.precision), self.ranks.gpu_bytes
                )
                self.monitor.note(
                    f"Roles that stay on the GPUs while others work: {', '.join(self._resident) or 'none'}."
                )
            for role in sorted(self._colocated, key=lambda role: ROLES[role].starts_alone):
                await self._add_pool(ROLES[role]).started()

    def _add_pool(self, role: Role[A]) -> Pool[A]:
        if self._config.cluster.in_process and role in (REWARD, ENVIRONMENT):
            self._pools[role.name] = cast(Pool[A], InProcessPool(role, self._context, self.monitor))
            return self._pools[role.name]
        placement = self.placements[role.name]
        context = replace(self._context, gpu_share=placement.share, colocated=placement.colocated)
        limit = Limit(self._config.cluster.hang_timeout, "cluster.hang_timeout")
        create = partial(self._create, role)
        pool = Pool(
            role, self._launcher, create, lambda index: self._reservation.vacate((role.name, index)), context, limit
        )
        self._pools[role.name] = pool
        pool.resize(placement.workers)
        return pool

    async def _stop(self, roles: list[str]) -> None:
        """Stops the pools of these roles, and the learners."""
        for role in roles:
            if role in self._pools:
                await self._pools.pop(role).stop()
        if self._ranks:
            self._ranks.stop()
            self._ranks = None

    def _create(self, role: Role[A], index: int) -> Worker[A]:
        placement = self.placements[role.name]
        if placement.colocated:
            first = placement.first_host(index, len(self.ranks.sites))
            return self._launcher.create(
                role, index, placement, None, self.ranks.sites[first : first + placement.shards]
            )
        place = self._reservation.place_of((role.name, index), placement.demand)
        return self._launcher.create(role, index, placement, place)

    def _gpu_lease(self) -> GpuLease:
        if self._colocated:
            return GpuLease((LEARNER.name, *self._colocated), self._sleep)
        # On-policy, each of these has a thread for every core.
        reference = self.placements.get(REFERENCE.name)
        share_cores = reference and not reference.gpus and self._config.cluster.reference.cpus == "auto"
        return GpuLease((ROLLOUT.name, REFERENCE.name) if share_cores and not self._config.sync.offset else ())

    async def _sleep(self, role: str) -> None:
        call = remote_call(Actor.release_cache if role in self._resident else Actor.sleep)
        if role == LEARNER.name:
            await self.ranks.without_lease(call)
        elif role in self._pools:
            await self._pools[role].on_all(call)
