"""Where a step's time goes, on paper. The rates are assumed, apart from the driver's, and no GPU has confirmed them."""

import math

from rlsys.sizing.hardware import GB, NODE_GPUS
from rlsys.sizing.layout import Layout

OPERATIONS = 400e12  # a second, of one GPU
GPU_MEMORY_RATE = 2500 * GB  # a second, as all that follow
HOST_RATE = 10 * GB  # between a GPU and main memory, while all of a node's move at once
NETWORK_RATE = 2.5 * GB  # of a node, through Ray
STORAGE_RATE = 1 * GB  # of a node
CHANGES_SHARE = 0.09  # of a version's bytes, where 3% of its values change
DRIVER_SECONDS = 0.0025  # for each group


def step_seconds(layout: Layout) -> dict[str, float]:
    """Returns by part the seconds of the longest step that the job allows. Collectives are left out."""
    job = layout.job
    config = job.config
    ranks = layout.placements["learner"].workers
    forward = 2 * job.step_tokens / OPERATIONS  # seconds for each parameter, on one GPU
    seconds = (
        {"rollout": _rollout(layout)} if "rollout" in layout.placements and not config.algorithm.supervised else {}
    )
    if config.algorithm.reference.beta:
        workers = layout.placements["reference"].workers if "reference" in layout.placements else ranks
        seconds["reference"] = forward * job.reference.active / workers
    passes = (2 if config.lora.rank else 3) + config.model.activation_checkpointing
    seconds["learning"] = config.algorithm.epochs * passes * forward * job.policy.active / ranks
    seconds["moving roles"] = layout.moved_bytes / HOST_RATE
    nodes = math.ceil(layout.gpus_used / NODE_GPUS)
    sent = job.value_bytes * job.trained * (CHANGES_SHARE if layout.sends_changes else 1)
    seconds["weights to a node"] = sent / NETWORK_RATE * (nodes > 1) if "rollout" in seconds else 0
    reference = layout.placements.get("reference")
    senders = math.ceil(reference.workers / NODE_GPUS) if reference else 1
    seconds["scores to the learners"] = layout.payload_bytes / senders / NETWORK_RATE * (nodes > 1)
    seconds["driver"] = DRIVER_SECONDS * config.data.prompts_per_step
    return seconds


def checkpoint_seconds(layout: Layout) -> tuple[float, float]:
    """Returns how long training waits for a checkpoint, and how long that is then written."""
    on_a_node = min(NODE_GPUS, layout.placements["learner"].workers)
    return layout.snapshot_bytes / HOST_RATE, on_a_node * layout.snapshot_bytes / STORAGE_RATE


def _rollout(layout: Layout) -> float:
    """Each token reads the weights, and on average half of the cache that the sequences in flight end with."""
    job = layout.job
    config = job.config
    placement = layout.placements["rollout"]
    memory = layout.memories["rollout"]
    groups = math.ceil(config.data.prompts_per_step / placement.workers)
    cache = min(
        memory.working, max(0, layout.gpu_room("rollout") - layout.gpu_need("rollout")) + memory.least - memory.held
    )
    at_once = max(1.0, min(groups * job.group_size, config.rollout.max_sequences) * cache / memory.working)
    reading = (
        math.ceil(groups * job.group_size / at_once) * job.new_tokens * (memory.held + cache / 2) / GPU_MEMORY_RATE
    )
    return reading + 2 * job.policy.active * groups * job.group_tokens / OPERATIONS / placement.shards
