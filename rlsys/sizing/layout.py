"""A job on some hardware: what each GPU and each node holds, and whether that fits."""

import math
from collections.abc import Iterator
from functools import cached_property

from rlsys.cluster.placement import Node, place
from rlsys.cluster.roles import needed_roles
from rlsys.cluster.schedule import store_bytes
from rlsys.config.checks import why_not_vllm
from rlsys.errors import InputError
from rlsys.objectives.distributions import SAMPLED_DIVERGENCES
from rlsys.sizing.colocation import PROCESS_BYTES, choose_resident, moved_bytes, shared_gpu
from rlsys.sizing.hardware import GB, NODE_GPUS, Hardware
from rlsys.sizing.memory import role_memory
from rlsys.sizing.workload import Workload

USABLE_SHARE = 0.9  # of a GPU; an allocator leaves the rest in pieces
_HOST_PROCESS_BYTES = 4 * GB  # of a worker with torch and CUDA loaded
_PLENTY = 1e6  # of cores and custom resources, which are not planned


class Layout:
    """Places a job as training would. Raises InputError if it asks for more GPUs than there are."""

    def __init__(self, job: Workload, hardware: Hardware) -> None:
        config = job.config
        self.job = job
        self.hardware = hardware
        roles = needed_roles(config, evaluates=bool(config.data.eval))
        resources = {name: _PLENTY for role in roles for name in getattr(config.cluster, role).resources}
        nodes = [Node(_PLENTY, gpus, resources=resources) for gpus in hardware.node_sizes]
        placements = place(config, roles, nodes)
        self.placements = {role: placement for role, placement in placements.items() if placement.uses_gpus}
        if "learner" not in self.placements:
            raise InputError("cluster.learner.gpus: is 0, so there is nothing to plan for GPUs")
        if self.gpus_used > hardware.gpus:
            raise InputError(f"cluster: the job asks for {self.gpus_used} GPUs")
        self.engine = "torch" if config.rollout.engine == "torch" or why_not_vllm(config) else "vllm"
        if job.policy.heads % config.rollout.tensor_parallel:
            raise InputError(f"rollout.tensor_parallel: must divide the model's {job.policy.heads} attention heads")
        self.memories = {role: role_memory(role, job, self.engine) for role in self.placements}
        self._shared = shared_gpu(job, self.placements, self.engine)
        self.is_colocated = len(self._shared) > 1
        cautious = shared_gpu(job, self.placements, "torch")  # as training, which chooses before an engine starts
        self.resident = choose_resident(config, cautious, hardware.gpu_bytes) if self.is_colocated else []

    @property
    def gpus_used(self) -> int:
        return math.ceil(sum(placement.workers * placement.gpus for placement in self.placements.values()) - 1e-9)

    @property
    def sends_changes(self) -> bool:
        rollout = self.placements.get("rollout")
        return bool(rollout and self.job.config.sends_changes(self.job.precision, colocated=rollout.colocated))

    @property
    def moved_bytes(self) -> float:
        """What colocation moves between one GPU and main memory in a step."""
        return sum(moved_bytes(role, self._shared[role]) for role in self._shared if self._is_moved(role))

    @property
    def payload_bytes(self) -> float:
        """What the reference workers send the learners for a step."""
        config = self.job.config
        if "reference" not in self.placements:
            return 0
        steps = config.data.prompts_per_step * self.job.group_size * self.job.new_tokens
        if config.algorithm.reference.divergence in SAMPLED_DIVERGENCES:
            return 4 * steps
        sends_logits = config.algorithm.reference.payload == "logits"
        return steps * (
            4 * self.job.reference.classes if sends_logits else self.job.value_bytes * self.job.reference.width
        )

    @property
    def store_bytes(self) -> float:
        """What a node's object store holds: versions of the weights, and a share of the reference's batches."""
        config = self.job.config
        reference = self.placements.get("reference")
        nodes = math.ceil(reference.workers / NODE_GPUS) if reference else 1
        return store_bytes(config, self.job.trained, gpus=True) + (config.sync.offset + 1) * self.payload_bytes / nodes

    @property
    def snapshot_bytes(self) -> float:
        """What a rank copies to main memory for a checkpoint, if there is room."""
        return 12 * self.job.trained / self.placements["learner"].workers

    def gpu_need(self, role: str) -> float:
        """Returns the bytes on a GPU while `role` works there with the least that it can, those of others included."""
        if role not in self._shared:
            return self.memories[role].least + PROCESS_BYTES
        staying = sum(self._shared[other].held for other in self.resident if other != role)
        return self._shared[role].least + staying + PROCESS_BYTES * len(self._shared)

    def gpu_room(self, role: str) -> float:
        """Returns the bytes that `gpu_need` may come to."""
        placement = self.placements[role]
        return USABLE_SHARE * self.hardware.gpu_bytes * (1 if placement.colocated else placement.share)

    def host_bytes(self, role: str) -> float:
        """Returns the main memory that a role takes for each of its GPUs."""
        memory = self.memories[role]
        total = _HOST_PROCESS_BYTES + memory.offloaded + (memory.held if self._is_moved(role) else 0)
        version = self.job.value_bytes * self.job.trained
        if self.sends_changes and role == "learner":
            total += version / self.placements[role].workers
        if self.sends_changes and role == "rollout" and self.engine == "vllm":
            total += version / self.placements[role].shards
        return total

    @cached_property
    def node_bytes(self) -> float:
        """The main memory of the fullest node, with its object store and without the copy for a checkpoint."""
        by_gpu = [0.0] * self.gpus_used
        taken = 0.0
        for role, placement in self.placements.items():
            for shard in range(placement.workers * placement.shards):
                gpu = shard % self.placements["learner"].workers if placement.colocated else int(taken + 1e-9)
                by_gpu[gpu] += self.host_bytes(role)
                taken += placement.gpus / placement.shards
        return self.store_bytes + max(sum(by_gpu[first:][:NODE_GPUS]) for first in range(0, len(by_gpu), NODE_GPUS))

    def shortfalls(self) -> Iterator[str]:
        """Yields in words each way in which it does not fit."""
        for role in self.placements:
            need = self.gpu_need(role)
            if need > self.gpu_room(role):
                yield f"{role} needs {need / GB:,.0f} GB of a GPU, and can use {self.gpu_room(role) / GB:,.0f}"
        if self.hardware.node_bytes and self.node_bytes > self.hardware.node_bytes:
            yield f"a node needs {self.node_bytes / GB:,.0f} GB of main memory"

    def _is_moved(self, role: str) -> bool:
        return self.is_colocated and role in self._shared and role not in self.resident
