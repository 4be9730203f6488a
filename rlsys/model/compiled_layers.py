"""A stock model's decoder layers, compiled, so that norms, rotary embedding, activation and residuals are fused.

Attention follows a `Pattern`, which no compiler can trace. So a layer runs as two graphs, with attention between them.
Each traces the layer's whole stock `forward`, and the compiler drops all that the graph's result does not need. All
layers share the two graphs, which take the weights as inputs.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rlsys.model.compiling import compiled, vary, why_too_narrow
from rlsys.model.lora import expert_weights
from rlsys.model.policy import Policy
from rlsys.model.tree.attention import LayerRule, Pattern
from rlsys.model.tree.prefix_tree import PrefixTree

_GPU_ALIGNMENT = 16
_TRIAL_TOKENS = np.arange(3, 10)


class _UnknownInput(Exception):
    """A layer takes something whose axis of tokens cannot be told."""


def compile_layers(policy: Policy, *, sharded: bool = False) -> None:
    """Compiles the layers of the language model where it can, and notes in `policy.eager_layers_because` why not.

    It runs a trial pass, so call it in the gradient mode in which the policy will run. `sharded` says that ZeRO-3 will
    partition the weights.
    """
    policy.eager_layers_because = _why_layers_stay_eager(policy, sharded)
    if policy.eager_layers_because:
        return
    for layer in _decoder_layers(policy):
        layer.forward = partial(_forward, layer)
    try:
        policy(PrefixTree.build([_TRIAL_TOKENS % policy.model.get_input_embeddings().num_embeddings]))
    except _UnknownInput as error:
        keep_layers_eager(policy, str(error))
    except (torch._dynamo.exc.TorchDynamoException, torch._dynamo.exc.FailOnRecompileLimitHit) as error:
        keep_layers_eager(policy, f"torch cannot compile them ({str(error).strip().splitlines()[0]})")


def keep_layers_eager(policy: Policy, reason: str) -> None:
    """Undoes `compile_layers`, if that has compiled them."""
    if policy.eager_layers_because is None:
        policy.eager_layers_because = reason
        for layer in _decoder_layers(policy):
            del layer.forward


def compilation(policy: Policy) -> str:
    """Returns in words how much of the policy is compiled, and why not more."""
    if policy.uncompiled_because:
        return f"without compiled kernels: {policy.uncompiled_because}"
    if policy.eager_layers_because:
        return f"with compiled kernels but uncompiled layers: {policy.eager_layers_because}"
    return "with compiled kernels and layers"


def _why_layers_stay_eager(policy: Policy, sharded: bool) -> str | None:
    if reason := policy.uncompiled_because or why_too_narrow(policy.width):
        return reason
    if not policy.shares_prefixes:
        return "it runs separate sequences"
    if policy.is_recurrent:
        return "some are recurrent"
    if expert_weights(policy.text_model):
        return "they route tokens to experts"
    if not _decoder_layers(policy):
        return "transformers does not say which they are"
    # DeepSpeed lays the weights end to end after they were compiled for, and a GPU's kernel relies on their alignment.
    if policy.device.type == "cuda" and any(weight.nbytes % _GPU_ALIGNMENT for weight in policy.parameters()):
        return f"the size of a weight is no multiple of {_GPU_ALIGNMENT} bytes"
    return "ZeRO-3 gathers their weights one by one" if sharded else None


def _decoder_layers(policy: Policy) -> list[nn.Module]:
    of_text_model = set(policy.text_model.modules())
    return [layer for layer in policy.layers() if layer in of_text_model]


def _forward(layer: nn.Module, hidden: Tensor, *arguments: Any, pattern: Pattern, **options: Any) -> Any:
    """Does as the layer's own `forward`, for `hidden` [1, tokens, width]."""
    hidden = hidden.contiguous()
    _mark_tokens((hidden, *arguments, *options.values()), hidden.shape[1])
    module, query, key, value, rule = compiled(_before_attention)(layer, (hidden, *arguments), options)
    attended = vary(pattern.attend(module, query, key, value, rule).to(value.dtype).contiguous(), 0)
    return compiled(_after_attention)(layer, (hidden, *arguments), options, attended)


def _mark_tokens(value: Any, tokens: int) -> None:
    """Marks the axis of tokens in a layer's input. It follows the batch's, of size 1."""
    if isinstance(value, tuple):
        for part in value:
            _mark_tokens(part, tokens)
    elif isinstance(value, Tensor):
        axis = 1 if len(value) == 1 else 2  # rotary positions may have an axis of their own before the batch's
        if value.shape[axis - 1 : axis + 1] != (1, tokens):
            raise _UnknownInput(f"they take a tensor of the shape {list(value.shape)} for {tokens} tokens")
        vary(value, axis)
    elif isinstance(value, Mapping):
        raise _UnknownInput("they hand tensors to each other")


def _before_attention(layer: nn.Module, arguments: tuple[Any, ...], options: dict[str, Any]) -> tuple[Any, ...]:
    """Returns the arguments with which the layer calls `Pattern.attend`."""
    calls = []

    def attend(module: nn.Module, query: Tensor, key: Tensor, value: Tensor, rule: LayerRule) -> Tensor:
        calls.append((module, query, key, value, rule))
        return value.new_zeros(query.shape[1], len(query), value.shape[2])

    type(layer).forward(layer, *arguments, **options, pattern=_StandIn(attend))
    (call,) = calls  # a layer that attends twice has no such two graphs, and so stays uncompiled
    return call


def _after_attention(layer: nn.Module, arguments: tuple[Any, ...], options: dict[str, Any], attended: Tensor) -> Any:
    """Returns the layer's output, given what `Pattern.attend` has returned."""
    return type(layer).forward(layer, *arguments, **options, pattern=_StandIn(lambda *_: attended))


class _StandIn:
    """Takes the place of the `Pattern` while a layer is traced."""

    def __init__(self, attend: Callable[..., Tensor]) -> None:
        self.attend = attend
