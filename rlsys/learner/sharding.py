"""Loading a policy for ZeRO-3, such that a rank reads only its part and never holds more than a layer of the rest."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import deepspeed
import torch
from torch import Tensor, nn

from rlsys.config.schema import Config
from rlsys.learner.engine import own_part, zero_settings
from rlsys.model.hollow import HollowPolicy
from rlsys.model.loading import ready_policy
from rlsys.model.policy import Policy
from rlsys.model.precision import compute_type
from rlsys.utils.tensors import local_device


@torch.no_grad()
def load_sharded_policy(config: Config) -> Policy:
    """Does as `load_policy`, with the model's parameters partitioned over the ranks, which must all call it."""
    dtype = compute_type(config)
    hollow = HollowPolicy(config, dtype)
    policy = hollow.policy
    partitioned = set(policy.parameters())  # a frozen tower is not among them
    partitioner = _Partitioner(zero_settings(config.cluster.learner, dtype, local_device()), dtype)
    for parameter, value in hollow.stored_values(hollow.names):
        if parameter in partitioned:
            partitioner.fill(parameter, value)
        else:
            parameter.data = value.to(dtype, copy=True)
    with _gathering_layers(policy):
        return ready_policy(policy, config)


@contextmanager
def gathered(parameters: Iterable[Tensor]) -> Iterator[None]:
    """Within the block, all ranks have the whole of those `parameters` that are partitioned."""
    gathering = deepspeed.zero.GatheredParameters([own for own in parameters if hasattr(own, "ds_id")])
    # `Float32Arithmetic` would have DeepSpeed gather into copies.
    with torch._C.DisableTorchFunction():
        gathering.__enter__()
    try:
        yield
    finally:
        with torch._C.DisableTorchFunction():
            gathering.__exit__(None, None, None)


class _Partitioner:
    """Makes ZeRO-3 parameters one at a time. DeepSpeed would take a whole model, or one that is being built."""

    def __init__(self, settings: Mapping[str, Any], dtype: torch.dtype) -> None:
        self._settings = settings
        self._dtype = dtype
        self._first: Any = None

    def fill(self, parameter: Any, value: Tensor) -> None:
        """Partitions a placeholder, and reads this rank's part of its `value`."""
        parameter.data = torch.empty(value.shape, dtype=self._dtype, device=local_device())
        if self._first is None:
            self._first = parameter
            deepspeed.zero.Init(nn.ParameterList([parameter]), config_dict_or_path=self._settings, dtype=self._dtype)
        else:
            self._first.convert_to_zero_parameters(param_list=[parameter])
        parameter.ds_tensor.copy_(own_part(value))


@contextmanager
def _gathering_layers(policy: Policy) -> Iterator[None]:
    """Lets the policy run before DeepSpeed's engine exists: a layer is whole while it runs, and all else always."""
    in_layers = {parameter for layer in policy.layers() for parameter in layer.parameters()}
    with ExitStack() as stack:
        stack.enter_context(gathered(own for own in policy.parameters() if own not in in_layers))
        for layer in policy.layers():
            running = stack.enter_context(ExitStack())
            stack.enter_context(layer.register_forward_pre_hook(partial(_gather_layer, running)))
            stack.enter_context(layer.register_forward_hook(partial(_release_layer, running), always_call=True))
        yield


def _gather_layer(running: ExitStack, layer: nn.Module, *_: Any) -> None:
    running.enter_context(gathered(layer.parameters()))


def _release_layer(running: ExitStack, *_: Any) -> None:
    running.close()
