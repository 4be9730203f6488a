"""Which colocated roles can stay on their GPU while the others work, so that a step moves as little as it must."""

from collections.abc import Mapping
from itertools import chain, combinations

from rlsys.cluster.placement import Placement
from rlsys.config.schema import Config
from rlsys.errors import InputError
from rlsys.sizing.memory import Memory, role_memory
from rlsys.sizing.workload import Workload

PROCESS_BYTES = 1e9  # on a GPU, for each process there: its CUDA context, and the buffers of cuBLAS and NCCL
# Staying is only a saving, so it is chosen with room for the planner's error, and for what an allocator leaves unused.
_CAUTIOUS_SHARE = 0.75


def resident_roles(placements: Mapping[str, Placement], config: Config, gpu_bytes: float) -> list[str]:
    """Returns the roles that stay on the learners' GPUs, which have `gpu_bytes` each, while other roles work."""
    if config.cluster.resident != "auto":
        return list(config.cluster.resident)
    if not gpu_bytes or config.kind.has_extra_heads or config.kind.sees_images:
        return []  # nothing plans for codecs and towers
    try:
        job = Workload.of(config)
    except InputError:  # nor for a reward model that is an encoder
        return []
    return choose_resident(config, shared_gpu(job, placements, "torch"), gpu_bytes)


def shared_gpu(job: Workload, placements: Mapping[str, Placement], engine: str) -> dict[str, Memory]:
    """Returns by role the memory of all its workers on the fullest of the learners' GPUs."""
    memories = {"learner": role_memory("learner", job, engine)}
    for role, placement in placements.items():
        if placement.colocated:
            memory = role_memory(role, job, engine)
            count = round(1 / placement.share)
            least_working = count * (memory.least - memory.held)
            memories[role] = Memory(count * memory.held, count * memory.working, 0, least_working)
    return memories


def choose_resident(config: Config, memories: Mapping[str, Memory], gpu_bytes: float) -> list[str]:
    """Returns the roles whose staying saves the most bytes, and leaves every role the room for its peak.

    Rollout never stays, since an engine's cache takes what is free.
    """
    if config.cluster.resident != "auto":
        return [role for role in memories if role in config.cluster.resident]
    room = _CAUTIOUS_SHARE * gpu_bytes - PROCESS_BYTES * len(memories)
    candidates = [role for role in memories if role != "rollout"]
    choices = chain.from_iterable(combinations(candidates, count) for count in range(1, len(candidates) + 1))

    def leaves_room(staying: tuple[str, ...]) -> bool:
        return all(
            memories[role].peak + sum(memories[other].held for other in staying if other != role) <= room
            for role in memories
        )

    def saved(staying: tuple[str, ...]) -> float:
        return sum(moved_bytes(role, memories[role]) for role in staying)

    possible = [staying for staying in choices if leaves_room(staying)]
    return list(max(possible, key=saved)) if possible else []


def moved_bytes(role: str, memory: Memory) -> float:
    """Returns the bytes that a role which does not stay moves in a step. The reference's copy is made only once."""
    return memory.held * (1 if role == "reference" else 2)
