"""DeepSpeed behind the few calls that the learner needs, the same for every ZeRO stage and precision."""

import logging
import math
import os
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import partial
from typing import Any, TypeVar

import deepspeed
import torch
import torch.distributed as dist
from deepspeed import utils as fragments
from torch import Tensor, nn

from rlsys.config.cluster import LearnerConfig
from rlsys.config.schema import OptimizerConfig
from rlsys.learner.bucket_sizes import BUCKET_ELEMENTS, LIVE_BUCKETS, STEP_BUCKETS

T = TypeVar("T")

# What is kept for each parameter: its float32 master weights, and AdamW's two moments.
STATES = ("weights", "exp_avg", "exp_avg_sq")

STAGE_3 = {"stage3_param_persistence_threshold": 100_000}  # smaller parameters stay whole


@dataclass(frozen=True)
class Rendezvous:
    """How a rank finds the others. A file, because torch's TCP store listens on every interface."""

    file: str
    rank: int = 0
    ranks: int = 1
    timeout: float = 1800.0  # seconds that a rank waits for the others, to join and in each collective


def join_ranks(rendezvous: Rendezvous, device: torch.device) -> None:
    """Joins the ranks' process group, over NCCL on a GPU and Gloo on a CPU, and sets DeepSpeed up on it."""
    deepspeed.utils.logger.setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated", FutureWarning)  # DeepSpeed's calls
    # DeepSpeed would otherwise look for a compiler, and build its shared-memory operator at start-up.
    deepspeed.ops.__compatible_ops__ = {}
    os.environ.update(RANK=str(rendezvous.rank), WORLD_SIZE=str(rendezvous.ranks), LOCAL_RANK="0")
    backend = "nccl" if device.type == "cuda" else "gloo"
    if not dist.is_initialized():
        timeout = timedelta(seconds=rendezvous.timeout)
        store = dist.FileStore(rendezvous.file, rendezvous.ranks)
        store.set_timeout(timeout)  # torch sets it only on a store of its own making
        gpu = device if device.type == "cuda" else None
        dist.init_process_group(
            backend, store=store, rank=rendezvous.rank, world_size=rendezvous.ranks, timeout=timeout, device_id=gpu
        )
        # ZeRO's collectives run in this copy of the world, which DeepSpeed would make with torch's default timeout.
        deepspeed.utils.groups._WORLD_GROUP = dist.new_group(timeout=timeout)
    deepspeed.init_distributed(backend, auto_mpi_discovery=False, verbose=False)


def gather(value: T) -> list[T]:
    """Returns the `value` of every rank, in the order of the ranks. They must have joined, and all must call it."""
    values = [value] * dist.get_world_size()
    if len(values) > 1:
        dist.all_gather_object(values, value)
    return values


class ZeroEngine:
    """Trains a module with AdamW under ZeRO. All methods are collective: every rank calls them, in the same order."""

    def __init__(
        self,
        module: nn.Module,
        value_head: nn.Module | None,
        external: Mapping[nn.Module, Sequence[Tensor]],
        config: OptimizerConfig,
        layout: LearnerConfig,
    ) -> None:
        """`value_head` is the part of `module` that has a learning rate of its own.

        `external` holds, by the module that reads them, the parameters that are read without a call of their owner.
        """
        self.rank = dist.get_rank()
        self.ranks = dist.get_world_size()
        self._parameters = {name: weight for name, weight in module.named_parameters() if weight.requires_grad}
        self.shapes = {name: getattr(own, "ds_shape", own.shape) for name, own in self._parameters.items()}
        first = next(module.parameters())
        self.dtype = first.dtype
        self._device = first.device
        # One rank has nothing to partition, and in float32 stages 1 and 2 would only copy each gradient three times.
        whole = self.ranks == 1 and self.dtype == torch.float32 and layout.offload == "none" and layout.zero_stage < 3
        self._stage = stage = 0 if whole else layout.zero_stage

        # DeepSpeed clips and skips non-finite gradients itself, except in plain float32 data parallelism.
        guarded = stage == 0 and self.dtype == torch.float32
        groups = _parameter_groups(self._parameters, value_head)
        optimizer = partial(_GuardedAdamW, max_grad_norm=config.max_grad_norm) if guarded else torch.optim.AdamW
        self._adam = optimizer(
            [{"params": list(group.values())} for group in groups],
            betas=(config.beta1, config.beta2),
            eps=config.eps,
            weight_decay=config.weight_decay,
            fused=True,
        )
        settings = zero_settings(replace(layout, zero_stage=stage), self.dtype, self._device)
        settings["gradient_clipping"] = 0.0 if guarded else config.max_grad_norm
        self._engine = deepspeed.initialize(model=module, optimizer=self._adam, config=settings)[0]
        self._engine.enable_backward_allreduce = not whole
        if stage == 3:
            for reader, parameters in external.items():
                for parameter in parameters:
                    deepspeed.zero.register_external_parameter(reader, parameter)
        # At stage 0 the optimiser holds one whole master tensor a parameter, in the order that it was given them.
        names = [name for group in groups for name in group]
        self._masters = dict(zip(names, _optimized_tensors(self._adam), strict=True)) if stage == 0 else {}
        # From stage 1 on, the optimiser holds the value head as one flat tensor.
        self._value_tensors = sum(1 if stage else len(group) for group in groups[1:])
        self._must_link_moments = stage in (1, 2) and len(groups) > 1

    def forward(self, *inputs: Any) -> Tensor:
        """Returns the module's output for `inputs`. Other passes may run between this and its `backward`."""
        loss = self._engine(*inputs)
        if self._stage == 3 and loss.requires_grad:
            # By these counts DeepSpeed knows when to free a layer in the backward pass. It has one set for all passes,
            # so a prefix's backward pass would end with the whole model gathered.
            counted = (module for module in self._engine.modules() if "ds_grads_remaining" in vars(module))
            counts = {module: module.ds_grads_remaining for module in counted}
            loss.register_hook(partial(_restore_counts, counts))
        return loss

    def backward(self, loss: Tensor) -> None:
        """Accumulates the gradient of the sum of all ranks' `loss`. DeepSpeed alone would take their mean."""
        self._engine.backward(loss * self.ranks)

    def step(self, lr: float, value_lr: float = 0.0) -> float | None:
        """Applies what has accumulated. Returns the gradient's norm before clipping, or None for a skipped update."""
        for group, rate in zip(self._adam.param_groups, (lr, value_lr), strict=False):
            group["lr"] = rate
        self._engine.step()
        if not self._engine.was_step_applied():
            return None
        if self._must_link_moments:
            self._link_moments()
        return float(self._engine.get_global_grad_norm())

    def gather(self, value: T) -> list[T]:
        """Returns the `value` of every rank, in the order of the ranks."""
        return gather(value)

    def compute_weights(self, names: Sequence[str], *, wanted: bool) -> dict[str, Tensor]:
        """Returns the named parameters, whole and in the compute type, or none on a rank where they are not `wanted`.

        They may be views, which the next step changes.
        """
        parameters = [self._parameters[name] for name in names]
        with deepspeed.zero.GatheredParameters(parameters, enabled=self._stage == 3):
            named = zip(names, parameters, strict=True) if wanted else ()
            return {name: parameter.detach().to("cpu", copy=self._stage == 3) for name, parameter in named}

    @property
    def partitions_states(self) -> bool:
        """Whether the ranks hold different parts of the STATES."""
        return self._stage > 0 and self.ranks > 1

    def fragment(self, name: str, state: str) -> tuple[int, Tensor]:
        """Returns this rank's part of one of a parameter's STATES, as a flat float32 view after its first index.

        It is not collective. The view may be empty, and on any device.
        """
        parameter: Any = self._parameters[name]
        key = None if state == "weights" else state
        if self._stage == 0:
            return 0, self._stage_0_state(name, state).flatten()
        if self._stage == 3:
            part = self._engine.optimizer.get_local_fp32_param(parameter, key).detach()
            start = self.rank * len(part)
            return start, part[: max(0, parameter.ds_numel - start)]
        if (mapping := parameter._hp_mapping) is None:
            return 0, torch.empty(0)
        return mapping.lp_fragment_address.start, mapping.get_hp_fragment(key).detach()

    @torch.no_grad()
    def write(self, name: str, state: str, value: Tensor) -> None:
        """Sets one of a parameter's STATES from the whole `value`. The compute weights follow at the next step.

        A rank touches only its own part of `value`, so of a mapped file it reads no more than that.
        """
        parameter = self._parameters[name]
        if self._stage == 0:
            self._stage_0_state(name, state).copy_(value)
            return
        set_weights = fragments.safe_set_full_fp32_param
        set_moment = fragments.safe_set_full_optimizer_state
        if self._stage == 3:
            # DeepSpeed's whole-tensor setters fail where the ranks do not divide the size.
            set_weights = fragments.safe_set_local_fp32_param
            set_moment = fragments.safe_set_local_optimizer_state
            value = own_part(value).to(self._device)
        if state == "weights":
            set_weights(parameter, value)
        else:
            set_moment(parameter, value, state)

    def set_update_counts(self, policy: int, value_head: int) -> None:
        """Sets the counts of updates that AdamW uses for the bias correction of the two parts' moments."""
        states = list(self._adam.state.values())  # in the order of the groups
        for index, state in enumerate(states):
            state["step"].fill_(policy if index < len(states) - self._value_tensors else value_head)

    def _link_moments(self) -> None:
        """Lets `fragment` and `write` reach the moments of every group.

        DeepSpeed links them to the parameters once, after the first group's first step, when the second has none yet.
        """
        self._engine.optimizer._hp_optimizer_states_linked = False
        self._engine.optimizer._lazy_init_hp_params_optimizer_state()
        self._must_link_moments = False

    def _stage_0_state(self, name: str, state: str) -> Tensor:
        master = self._masters[name]
        return master.detach() if state == "weights" else self._adam.state[master][state]


def zero_settings(layout: LearnerConfig, dtype: torch.dtype, device: torch.device) -> dict[str, Any]:
    """Returns DeepSpeed's config for a rank that computes in `dtype` on `device`, without clipping."""
    bucket = BUCKET_ELEMENTS[device.type]
    zero: dict[str, Any] = {"stage": layout.zero_stage, "overlap_comm": False, "reduce_bucket_size": bucket}
    zero["stage3_prefetch_bucket_size"] = bucket
    # By default, up to a billion parameters would be whole on every rank.
    zero["stage3_max_reuse_distance"] = 0
    zero["stage3_max_live_parameters"] = LIVE_BUCKETS * bucket
    zero["sub_group_size"] = STEP_BUCKETS * bucket
    # A layer's experts are one tensor, which every rank reads. As a leaf, it could reduce its gradients too early.
    zero["leaf_module"] = {"classes": []}
    for part in {"none": (), "optimizer": ("optimizer",), "all": ("optimizer", "param")}[layout.offload]:
        zero[f"offload_{part}"] = {"device": "cpu", "pin_memory": device.type == "cuda"}
    settings = {
        "zero_force_ds_cpu_optimizer": False,  # DeepSpeed's own would need a compiler
        "train_micro_batch_size_per_gpu": 1,
        "managed_gradient_accumulation": False,
        "bf16": {"enabled": dtype == torch.bfloat16},
        "zero_optimization": zero | STAGE_3,
    }
    # Stage 0 has no float32 accumulator.
    return settings | ({"data_types": {"grad_accum_dtype": "fp32"}} if layout.zero_stage else {})


def own_part(whole: Tensor) -> Tensor:
    """Returns this rank's part of a tensor at stage 3: flat, and padded to the size of the others."""
    size = math.ceil(whole.numel() / dist.get_world_size())
    part = whole.flatten()[dist.get_rank() * size :][:size]
    return nn.functional.pad(part, (0, size - len(part)))


def _restore_counts(counts: dict[Any, int], _: Tensor) -> None:
    for module, count in counts.items():
        module.ds_grads_remaining = count


def _parameter_groups(
    parameters: dict[str, nn.Parameter], value_head: nn.Module | None
) -> list[dict[str, nn.Parameter]]:
    """Returns the policy's parameters by name, and then the value head's if there is one."""
    if value_head is None:
        return [parameters]
    in_head = set(value_head.parameters())
    return [
        {name: parameter for name, parameter in parameters.items() if parameter not in in_head},
        {name: parameter for name, parameter in parameters.items() if parameter in in_head},
    ]


def _optimized_tensors(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    return [tensor for group in optimizer.param_groups for tensor in group["params"]]


class _GuardedAdamW(torch.optim.AdamW):
    """Clips, and skips a non-finite gradient. DeepSpeed reads `overflow` and `_global_grad_norm` after a step."""

    def __init__(self, parameters: Any, max_grad_norm: float, **options: Any) -> None:
        super().__init__(parameters, **options)
        self._max_grad_norm = max_grad_norm or math.inf
        self.overflow = False
        self._global_grad_norm = 0.0

    def step(self, closure: None = None) -> None:  # type: ignore[override]
        parameters = _optimized_tensors(self)
        for parameter in parameters:
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)  # as at the other stages, where its moments decay
        # Row by row: a float32 sum over a whole matrix is inexact, and a float64 copy of one is slow.
        norms = [torch.linalg.vector_norm(parameter.grad, dim=-1).flatten() for parameter in parameters]
        norm = torch.cat(norms).double().norm().float()
        self.overflow = not norm.isfinite()
        self._global_grad_norm = float(norm)
        if not self.overflow:
            if self._global_grad_norm > self._max_grad_norm:
                nn.utils.clip_grads_with_norm_(parameters, self._max_grad_norm, norm)
            super().step()
