"""Starting the actors of a job side by side, and ending them."""

import asyncio
import sys
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray

from rlsys.cluster.actors import LearnerActor, ReferenceActor, RewardActor, RolloutActor
from rlsys.cluster.connection import Connection
from rlsys.cluster.placement import Node, Placement
from rlsys.cluster.pool import Pool, result, together
from rlsys.errors import RunError
from rlsys.files import partial_name
from rlsys.plan import Plan

_ACTORS = {"rollout": RolloutActor, "reference": ReferenceActor, "reward": RewardActor, "learner": LearnerActor}

# glibc would hand each large tensor back to the kernel, and pay for its page faults again at every step.
_ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(16 << 30)}


@dataclass(frozen=True)
class Workers:
    pools: Mapping[str, Pool]
    buckets: int  # in a version of the weights
    separate_because: str | None  # why the model shares no prefixes, if it does not


def cluster_nodes() -> list[Node]:
    offers = (node["Resources"] for node in ray.nodes() if node["Alive"])
    return [Node(offer.get("CPU", 0), offer.get("GPU", 0), offer.get("object_store_memory", 0)) for offer in offers]


@asynccontextmanager
async def start_workers(
    plan: Plan, placements: Mapping[str, Placement], connection: Connection, checkpoint: Path | None = None
) -> AsyncIterator[Workers]:
    """Starts the roles in `placements`. With a `checkpoint`, rollout workers start on its weights."""
    config = plan.config
    pools = {
        role: Pool(role, [_create(role, placement, connection) for _ in range(placement.workers)])
        for role, placement in placements.items()
    }
    rendezvous = partial_name(Path(config.run.dir) / "rendezvous")
    arguments: dict[str, Any] = {
        "rollout": lambda _: (config, checkpoint, sys.path),
        "reference": lambda _: (config,),
        "reward": lambda _: (config, sys.path, plan.background),
        "learner": lambda rank: (config, str(rendezvous), rank, sys.path),
    }
    try:
        calls = {
            (role, index): actor.start.remote(*arguments[role](index))
            for role, pool in pools.items()
            for index, actor in enumerate(pool.actors)
        }
        answers = await _started(calls, config.cluster.start_timeout)
        if "reference" in pools:
            await pools["learner"].on_all("set_reference_heads", pools["reference"].actors[0].frozen_heads.remote())
        yield Workers(pools, *(answers.get(("learner", 0)) or (0, answers["rollout", 0])))
    finally:
        for pool in pools.values():
            for actor in pool.actors:
                ray.kill(actor)
        rendezvous.unlink(missing_ok=True)


def _create(role: str, placement: Placement, connection: Connection) -> Any:
    env = connection.worker_env | {"TOKENIZERS_PARALLELISM": "false"}
    env |= dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS"), str(placement.threads))
    if not placement.gpus:
        env |= _ALLOCATOR | {"CUDA_VISIBLE_DEVICES": ""}  # Ray would leave every card visible
    actor: Any = ray.remote(_ACTORS[role])
    return actor.options(num_cpus=placement.cpus, num_gpus=placement.gpus, runtime_env={"env_vars": env}).remote()


async def _started(calls: Mapping[tuple[str, int], Any], timeout: float) -> dict[tuple[str, int], Any]:
    """An actor that cannot be placed would wait for ever."""
    try:
        async with asyncio.timeout(timeout):
            answers: Sequence[Any] = await together(*(result(ref, role) for (role, _), ref in calls.items()))
    except TimeoutError:
        _, waiting = ray.wait(list(calls.values()), num_returns=len(calls), timeout=0)
        late = ", ".join(f"{role} {index}" for (role, index), ref in calls.items() if ref in waiting)
        free = ray.available_resources()
        raise RunError(
            f"cluster.start_timeout: after {timeout:g} s these workers had not started: {late}. "
            f"The cluster has {free.get('CPU', 0):g} CPUs and {free.get('GPU', 0):g} GPUs free"
        ) from None
    return dict(zip(calls, answers, strict=True))
