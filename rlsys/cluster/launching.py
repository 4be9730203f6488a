"""Making actors: what they ask of Ray, and the wait until they are ready."""

import asyncio
import os
import sys
import time
from collections.abc import AsyncIterator, Awaitable, Sequence
from contextlib import asynccontextmanager, nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Generic, TypeVar

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from rlsys.cluster.actors import A, Actor, Site, Started, Surroundings
from rlsys.cluster.calls import NoPlace, result, within
from rlsys.cluster.connection import Connection
from rlsys.cluster.gpu_sharing import Gpu, GpuLease, GpuLocks
from rlsys.cluster.monitor import Monitor
from rlsys.cluster.placement import Placement, listed
from rlsys.cluster.precisions import Precisions
from rlsys.cluster.remote import ActorHandle, Call, remote_call
from rlsys.cluster.reservation import ReservedPlace
from rlsys.cluster.roles import Role, StartContext
from rlsys.config.secrets import FORWARDED
from rlsys.errors import RunError
from rlsys.kinds import KINDS
from rlsys.utils.allocator import ALLOCATOR
from rlsys.utils.given_objects import pickled_functions

T = TypeVar("T")

_POLL_SECONDS = 1.0
_MOST_CALLS = 100_000  # to an async actor. At Ray's default of 1,000, waiting turns would keep a heartbeat out


@dataclass(frozen=True)
class Worker(Generic[A]):
    """One actor, with what the driver knows of it."""

    role: Role[A]
    name: str
    actor: ActorHandle[A]
    placement: Placement
    place: ReservedPlace | None  # None if it asks Ray for nothing
    gpus: set[Gpu] = field(default_factory=set)  # filled once it is placed

    async def call(self, call: Call[A, T]) -> T:
        """Sends a call to the actor, and returns its result. It raises as `calls.result` does."""
        return await result(self.actor.send(call), self.role)


@dataclass(frozen=True)
class Launcher:
    """Creates, places and starts the workers of one job."""

    run: str  # its name
    connection: Connection
    monitor: Monitor
    gpu_lease: GpuLease
    timeout: float
    marker: Path | None  # a new file in the run folder, which each worker must see
    secrets: set[str]
    precisions: Precisions
    gpu_locks: GpuLocks = field(default_factory=GpuLocks)

    def create(
        self, role: Role[A], index: int, placement: Placement, place: ReservedPlace | None, hosts: Sequence[Site] = ()
    ) -> Worker[A]:
        """Asks Ray for a worker, and returns at once. A colocated one runs on the GPUs that Ray gave its `hosts`."""
        env = self.connection.worker_env | {"TOKENIZERS_PARALLELISM": "false"}
        env["RAY_WARN_BLOCKING_GET_INSIDE_ASYNC"] = "0"  # an engine waits for new weights only while it is idle
        env |= dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS"), str(placement.threads))
        strategy: Any = place.strategy if place else "SPREAD"
        if hosts:
            gpus = ",".join(host.gpus for host in hosts)
            env |= {"CUDA_VISIBLE_DEVICES": gpus, "RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}
            strategy = NodeAffinitySchedulingStrategy(hosts[0].node, soft=False)
        elif not placement.gpus:
            env |= ALLOCATOR | {"CUDA_VISIBLE_DEVICES": ""}  # Ray would leave every GPU visible
        runtime_env: dict[str, Any] = {"env_vars": env}
        if self.connection.forking_python and not placement.uses_gpus:
            runtime_env["py_executable"] = self.connection.forking_python
        name = f"{role.name} {index}"
        actor = ActorHandle(
            role.actor,
            self.run,
            name,
            num_cpus=0 if hosts else placement.cpus,  # its hosts' place has room for it
            num_gpus=placement.gpus,
            resources=dict(placement.resources),
            scheduling_strategy=strategy,
            runtime_env=runtime_env,
            **({"max_concurrency": _MOST_CALLS} if role.is_async else {}),
        )
        return Worker(role, name, actor, placement, place)

    async def place(self, worker: Worker[A]) -> Site:
        """Waits until a worker has a process, and returns where. Raises RunError if that takes too long."""
        # Secrets go in a call, since Ray logs a runtime environment and shows it in the dashboard.
        env = {name: os.environ[name] for name in os.environ.get(FORWARDED, "").split()}
        enter = remote_call(
            Actor.enter, Surroundings(sys.path, KINDS, env, self.marker, self.secrets, pickled_functions())
        )
        site = await self._wait(worker, worker.call(enter))
        worker.gpus.update((site.node, gpu) for gpu in site.gpus.split(",") if gpu)
        return site

    @asynccontextmanager
    async def starting(self, workers: Sequence[Worker[A]]) -> AsyncIterator[None]:
        """Surrounds the `start` of workers of one role that load together, and waits until their GPUs allow it."""
        role = workers[0].role
        gpus = (gpu for worker in workers for gpu in worker.gpus)
        async with (
            self.gpu_lease.hold(role.name) if self.gpu_lease.shares_memory else nullcontext(),
            self.gpu_locks.hold(gpus, exclusive=role.starts_alone),
        ):
            yield

    async def require_gpu(self, worker: Worker[A]) -> None:
        """Raises InputError if the worker was given GPUs that its torch cannot use."""
        if worker.placement.uses_gpus:
            await worker.call(remote_call(Actor.require_gpu, worker.role.name))

    async def start(self, worker: Worker[A], context: StartContext) -> Started:
        """Has a placed worker load its model, and returns its report. Call it within `starting`."""

        async def load() -> Started:
            await self.require_gpu(worker)
            config = self.precisions.config_for(context.config, worker.role.name, on_gpu=worker.placement.uses_gpus)
            return await worker.call(worker.role.start(replace(context, config=config)))

        late = RunError(f"cluster.start_timeout: {worker.name} did not load its model within {self.timeout:g} s")
        may_compile = context.config.model.compile and worker.role.runs_a_model(context.config)
        with self.monitor.progress.waiting_for(f"{worker.name} to load" + " or compile" * may_compile):
            started = await within(self.timeout, load(), late)
        if started.precision:
            self.precisions.record(worker.role.name, started.precision)
        for note in started.notes:
            self.monitor.note(note)
        return started

    async def _wait(self, worker: Worker[A], entered: Awaitable[Site]) -> Site:
        """An actor whose place is gone would wait for ever. Meanwhile an autoscaler sees what it asks for."""
        task = asyncio.ensure_future(entered)
        deadline = time.monotonic() + self.timeout
        late = f"cluster.start_timeout: after {self.timeout:g} s"
        try:
            with self.monitor.progress.waiting_for(f"{worker.name} to start") as wait:
                while not (await asyncio.wait([task], timeout=_POLL_SECONDS))[0]:
                    lacking = _lacking(worker.place)
                    if wait.for_resources and not lacking:
                        deadline = time.monotonic() + self.timeout  # it has only now begun to start
                    wait.for_resources = bool(lacking)
                    wait.what = f"a place for {worker.name}: {lacking}" if lacking else f"{worker.name} to start"
                    if time.monotonic() < deadline:
                        continue
                    if lacking:
                        raise NoPlace(f"{late} {worker.name} had no place: {lacking}")
                    raise RunError(f"{late} the process of {worker.name} had not started, though it has its place")
            return task.result()
        finally:
            task.cancel()


def _lacking(place: ReservedPlace | None) -> str:
    """Returns in words what a place waits for, or nothing if it is held."""
    if place is None or place.is_held:
        return ""
    free = listed(place.bundle, ray.available_resources())
    return f"it asks for {listed(place.bundle)}, and the cluster has {free} free"
