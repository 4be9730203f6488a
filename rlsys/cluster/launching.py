"""Making actors: what they ask of Ray, and the wait until they are ready."""

import asyncio
import os
import sys
import time
from collections.abc import Awaitable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from rlsys.allocator import ALLOCATOR
from rlsys.cluster.actors import ACTORS, Site, Started, Surroundings
from rlsys.cluster.calls import result, within
from rlsys.cluster.connection import Connection
from rlsys.cluster.monitor import Monitor
from rlsys.cluster.placement import Placement
from rlsys.cluster.turns import Turns
from rlsys.config.secrets import FORWARDED
from rlsys.errors import RunError

FIRST_REPORT, LATER_REPORTS = 20.0, 60.0  # seconds of waiting for a place


@dataclass(frozen=True)
class Worker:
    role: str
    name: str
    actor: Any
    placement: Placement

    def kill(self) -> None:
        ray.kill(self.actor)


@dataclass(frozen=True)
class Launcher:
    connection: Connection
    monitor: Monitor
    turns: Turns
    timeout: float
    marker: Path | None  # a new file in the run folder, which each worker must see
    secrets: set[str]

    def create(
        self, role: str, index: int, placement: Placement, strategy: Any = None, hosts: Sequence[Site] = ()
    ) -> Worker:
        """A guest runs on the cards of its `hosts`, which Ray has given to them."""
        env = self.connection.worker_env | {"TOKENIZERS_PARALLELISM": "false"}
        env |= dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS"), str(placement.threads))
        if hosts:
            cards = ",".join(host.cards for host in hosts)
            env |= {"CUDA_VISIBLE_DEVICES": cards, "RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}
            strategy = NodeAffinitySchedulingStrategy(hosts[0].node, soft=False)
        elif not placement.gpus:
            env |= ALLOCATOR | {"CUDA_VISIBLE_DEVICES": ""}  # Ray would leave every card visible
            strategy = strategy or "SPREAD"  # Ray would pile up workers that reserve next to nothing
        runtime_env: dict[str, Any] = {"env_vars": env}
        if self.connection.forking_python and not placement.on_cards:
            runtime_env["py_executable"] = self.connection.forking_python
        actor: Any = ray.remote(ACTORS[role])
        options = {"num_cpus": placement.cpus, "num_gpus": placement.gpus, "resources": dict(placement.resources)}
        made = actor.options(**options, scheduling_strategy=strategy, runtime_env=runtime_env)
        return Worker(role, name := f"{role} {index}", made.remote(name), placement)

    async def place(self, worker: Worker) -> Site:
        # Secrets go in a call, since Ray logs a runtime environment and shows it in the dashboard.
        env = {name: os.environ[name] for name in os.environ.get(FORWARDED, "").split()}
        call = result(worker.actor.enter.remote(Surroundings(sys.path, env, self.marker, self.secrets)), worker.role)
        return await self._wait(call, worker.name, worker.placement.demand)

    async def start(self, worker: Worker, *arguments: Any) -> Started:
        """Has it load its model, which on a shared card needs the turn."""
        late = RunError(f"cluster.start_timeout: {worker.name} did not load its model within {self.timeout:g} s")
        async with self.turns.of(worker.role if self.turns.share_memory else ""):
            started = await within(self.timeout, result(worker.actor.start.remote(*arguments), worker.role), late)
        if worker.placement.on_cards and not started.on_card:
            self.monitor.note(f"warning: {worker.role} workers have a GPU that torch cannot use, and run on the CPU")
        for note in started.notes:
            self.monitor.note(note)
        return started

    async def _wait(self, placed: Awaitable[Site], name: str, demand: Mapping[str, float]) -> Site:
        """An actor that cannot be placed would wait for ever. Meanwhile an autoscaler sees what it asks for."""
        task, began, pause = asyncio.ensure_future(placed), time.monotonic(), FIRST_REPORT
        try:
            while not (await asyncio.wait([task], timeout=min(pause, began + self.timeout - time.monotonic())))[0]:
                waited, free, pause = time.monotonic() - began, ray.available_resources(), LATER_REPORTS
                wants = f"It asks for {_listed(demand)}, and the cluster has {_listed(demand, free)} free"
                if waited >= self.timeout:
                    raise RunError(f"cluster.start_timeout: after {self.timeout:g} s {name} had no place. {wants}")
                self.monitor.tell("waiting", f"{name} has waited {waited:.0f} of {self.timeout:g} s. {wants}")
            return task.result()
        finally:
            task.cancel()


def _listed(demand: Mapping[str, float], amounts: Mapping[str, float] | None = None) -> str:
    amounts = demand if amounts is None else amounts
    return ", ".join(f"{amounts.get(name, 0):g} {name}" for name in demand) or "nothing"
