"""The memory of one worker of each role. `benchmarks/rank_memory.py` sets these sums beside measured processes."""

import math
from dataclasses import dataclass

from rlsys.learner.bucket_sizes import BUCKET_ELEMENTS, LIVE_BUCKETS, STEP_BUCKETS
from rlsys.model.head import CHUNK_ELEMENTS
from rlsys.sizing.shape import ModelShape
from rlsys.sizing.workload import Workload

_ALL_REDUCE_ELEMENTS = 5e8  # in one of DeepSpeed's buckets at stage 1


@dataclass(frozen=True)
class Memory:
    """The bytes of one worker, or one of its shards."""

    held: float  # on its GPU, also between its calls
    working: float  # on its GPU, beyond that, at the peak of a call
    offloaded: float = 0.0  # in main memory, by `cluster.learner.offload`
    least_working: float | None = None  # with which an engine still runs, on fewer sequences at a time

    @property
    def peak(self) -> float:
        return self.held + self.working

    @property
    def least(self) -> float:
        return self.held + (self.working if self.least_working is None else self.least_working)


def role_memory(role: str, job: Workload, engine: str) -> Memory:
    """Returns the memory of a worker of `role`. `engine` is "torch" or "vllm"."""
    if role == "learner":
        return _learner(job)
    if role == "rollout":
        return _rollout(job, engine)
    if role == "reference":
        tokens = job.live_tokens(job.config.cluster.reference.workers)
        return Memory(job.value_bytes * job.reference.parameters, _inference(job, job.reference, tokens))
    shapes = [job.shapes[reward.model] for reward in job.config.rewards if reward.model and role == "reward_model"]
    working = max((_inference(job, shape, job.config.model.micro_batch_tokens) for shape in shapes), default=0)
    return Memory(job.value_bytes * sum(shape.parameters for shape in shapes), working)


def _learner(job: Workload) -> Memory:
    config = job.config
    layout = config.cluster.learner
    ranks = layout.workers
    size = job.value_bytes
    shape = job.policy
    trained = job.trained
    runs_whole = ranks == 1 and size == 4 and layout.offload == "none" and layout.zero_stage < 3
    stage = 0 if runs_whole else layout.zero_stage
    bucket = BUCKET_ELEMENTS[job.device]

    weights: float = size * (shape.parameters + (trained if config.lora.rank else 0))
    reference_head = 0
    if config.reference_on_learners and not config.reference_is_base:
        weights += size * job.reference.parameters
    elif config.algorithm.reference.beta and not config.reference_on_learners:
        reference_head = size * job.reference.classes * job.reference.width
    weights /= ranks if stage == 3 else 1

    # In float32: AdamW's two moments, the master weights, and the gradients as they accumulate.
    optimizer = (8 if stage == 0 and size == 4 else 12) * trained / (ranks if stage else 1)
    gradients = (size if stage == 0 else 4) * trained / (ranks if stage >= 2 else 1)
    if stage == 3:
        stepping = 4 * min(trained / ranks, STEP_BUCKETS * bucket + shape.largest_tensor / ranks)
    elif stage == 0:
        stepping = 0 if size == 4 else 4 * trained
    elif stage == 1:
        stepping = 4 * min(trained, _ALL_REDUCE_ELEMENTS)
    else:
        stepping = 4 * trained / ranks
    # The head and a layer whole, with their gradients on the way to the other ranks.
    head = shape.classes * shape.width
    gathered = size * (head + shape.largest_layer + LIVE_BUCKETS * bucket) * (stage == 3)
    reducing = 0 if config.lora.rank else (4 + size) * head + 4 * min(bucket, trained) * (stage >= 2)
    reducing += size * trained * (stage == 1)
    tokens = job.live_tokens(ranks)
    passing = _activations(job, tokens) + _logits(job, tokens) + gathered + reducing

    on_host = 0.0
    if layout.offload != "none":
        gradients *= 2 if stage == 3 else 1  # the optimiser gets a copy of its own
        on_host = optimizer + stepping + (gradients if stage >= 2 else 0) + (weights if layout.offload == "all" else 0)
    state = weights + optimizer + gradients + reference_head
    if on_host:
        return Memory(state + stepping - on_host, passing, on_host)
    return Memory(state, max(passing, stepping))


def _activations(job: Workload, tokens: int) -> float:
    """Returns the bytes that a forward pass keeps for its backward pass, as uncompiled layers do."""
    shape = job.policy
    size = job.value_bytes
    norms = 2 * (4 + 2 * size) * shape.width
    attention = (4 + 3 * size) * (shape.query_width + shape.key_width)
    mlp = size * (4 * shape.mlp_width + 2 * shape.routes * shape.width)
    layer = norms + attention + mlp
    if job.config.model.activation_checkpointing:
        return tokens * (shape.layers * size * shape.width + 2 * layer)
    return tokens * shape.layers * layer


def _logits(job: Workload, tokens: int) -> float:
    """Returns the bytes of the float32 tensors that one chunk of the head makes."""
    copies = 8 if job.config.algorithm.reference.beta else 5
    return copies * 4 * min(CHUNK_ELEMENTS[job.device], tokens * job.policy.classes)


def _inference(job: Workload, shape: ModelShape, tokens: int) -> float:
    """Returns the bytes of a forward pass without gradient: one layer's work, and the keys and values of a prompt."""
    layer = 3 * shape.mlp_width + (6 + 2 * shape.routes) * shape.width + 2 * shape.query_width
    return job.value_bytes * tokens * layer + job.prompt_tokens * _cache_bytes(job, shape)


def _rollout(job: Workload, engine: str) -> Memory:
    config = job.config
    shape = job.policy
    shards = config.rollout.tensor_parallel
    weights = job.value_bytes * (shape.parameters + (job.trained if config.lora.rank else 0)) / shards
    width = config.sequences(evaluation=False)
    groups = math.ceil(config.data.prompts_per_step / config.cluster.rollout.workers)
    groups = max(1, min(groups, config.rollout.max_sequences // width))
    # The torch engine holds a prompt twice. vLLM can run a group's sequences one after the other.
    group_tokens = (2 if engine == "torch" else 1) * job.prompt_tokens + width * job.new_tokens
    least_tokens = group_tokens if engine == "torch" else job.sequence_tokens
    token_bytes = _cache_bytes(job, shape) / min(shards, shape.key_heads)
    prefill = _inference(job, shape, min(config.model.micro_batch_tokens, groups * job.prompt_tokens))
    computing = prefill / shards + 3 * 4 * groups * width * shape.classes
    return Memory(weights, computing + groups * group_tokens * token_bytes, 0, computing + least_tokens * token_bytes)


def _cache_bytes(job: Workload, shape: ModelShape) -> int:
    """Returns the bytes of one token's keys and values."""
    return 2 * shape.cached_layers * shape.key_width * job.value_bytes
