"""Layers that carry a state from token to token, in a `Pattern`: LFM2's convolutions and Qwen3.5's linear attention.

transformers has no hook in them, as it has in attention. So while a decoder layer is called with `pattern=...`, its
mixer runs the function below that is named for it, on the mixer's own weights. `probes.py` compares the result.
"""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from rlsys.model.tree.attention import Pattern


def recurrent_mixers(model: nn.Module) -> list[nn.Module]:
    """Returns the model's modules that carry a state and can follow a pattern."""
    return [module for module in model.modules() if type(module).__name__ in _MIXERS]


def follow_patterns(model: nn.Module) -> None:
    """Makes the model's `recurrent_mixers` follow the `pattern` that it is called with. Without one, they are stock."""
    mixers = set(recurrent_mixers(model))
    for layer in model.modules():
        for mixer in mixers.intersection(layer.children()):
            layer.forward = partial(_layer_forward, layer.forward, mixer)


@contextmanager
def replaced_forward(module: nn.Module, forward: Callable[..., Tensor]) -> Iterator[None]:
    """Makes calls of `module` inside the block run `forward`."""
    previous = vars(module).get("forward")  # `route_linears` may have set one
    module.forward = forward
    try:
        yield
    finally:
        del module.forward
        if previous is not None:
            module.forward = previous


def _layer_forward(forward: Callable[..., Any], mixer: nn.Module, *args: Any, **options: Any) -> Any:
    if "pattern" not in options:
        return forward(*args, **options)

    def mix(hidden_states: Tensor, **_: Any) -> Tensor:
        return _MIXERS[type(mixer).__name__](mixer, options["pattern"], hidden_states[0])[None]

    with replaced_forward(mixer, mix):
        return forward(*args, **options)


def _gated_convolution(mixer: Any, pattern: Pattern, hidden: Tensor) -> Tensor:
    """Returns the output [tokens, width] of LFM2's short convolution, which has a gate before it and one after."""
    input_gate, output_gate, signal = mixer.in_proj(hidden).chunk(3, -1)
    return mixer.out_proj(output_gate * _convolve(mixer.conv, pattern, input_gate * signal))


def _gated_delta_net(mixer: Any, pattern: Pattern, hidden: Tensor) -> Tensor:
    """Returns the output [tokens, width] of Qwen3.5's linear attention (arXiv 2412.06464)."""
    heads = mixer.num_v_heads
    convolved = functional.silu(_convolve(mixer.conv1d, pattern, mixer.in_proj_qkv(hidden)))
    query, key, value = convolved.split([mixer.key_dim, mixer.key_dim, mixer.value_dim], -1)
    query, key = (
        part.unflatten(-1, (mixer.num_k_heads, -1)).repeat_interleave(heads // mixer.num_k_heads, 1)
        for part in (query, key)
    )
    log_decay = -mixer.A_log.float().exp() * functional.softplus(mixer.in_proj_a(hidden).float() + mixer.dt_bias)
    write_rate = mixer.in_proj_b(hidden).sigmoid()
    inputs = (query, key, value.unflatten(-1, (heads, -1)), log_decay, write_rate)
    empty = log_decay.new_zeros(heads, mixer.head_k_dim, mixer.head_v_dim)
    recalled = pattern.scan(mixer, partial(_delta_rule, inspect.getmodule(type(mixer))), inputs, empty)
    gated = mixer.norm(recalled.flatten(0, 1), mixer.in_proj_z(hidden).view(-1, mixer.head_v_dim))
    return mixer.out_proj(gated.view(len(hidden), -1))


def _delta_rule(family: Any, inputs: Sequence[Tensor], lengths: Tensor, states: Tensor) -> tuple[Tensor, Tensor]:
    """A `Recurrence` on the kernels of the `family`'s module. Padding neither decays a state nor writes to it."""
    query, key, value, log_decay, write_rate = inputs
    is_decoding = query.shape[1] == 1 and not torch.is_grad_enabled()
    kernel = family.torch_recurrent_gated_delta_rule if is_decoding else family.torch_chunk_gated_delta_rule
    options = {"initial_state": states, "output_final_state": True, "use_qk_l2norm_in_kernel": True}
    return kernel(query, key, value, g=log_decay, beta=write_rate, **options)


def _convolve(convolution: nn.Conv1d, pattern: Pattern, signal: Tensor) -> Tensor:
    """Returns the causal convolution of each channel of `signal` [tokens, channels]. Its state is the last inputs."""
    reach = convolution.kernel_size[0] - 1

    def recurrence(inputs: Sequence[Tensor], lengths: Tensor, states: Tensor) -> tuple[Tensor, Tensor]:
        joined = torch.cat([states, inputs[0]], 1)
        output = functional.conv1d(joined.mT, convolution.weight, convolution.bias, groups=convolution.groups).mT
        last = lengths[:, None] + torch.arange(reach, device=lengths.device)
        return output, joined.take_along_dim(last[..., None], 1)

    def scan(signal: Tensor) -> Tensor:
        return pattern.scan(convolution, recurrence, [signal], signal.new_zeros(reach, signal.shape[1]))

    with replaced_forward(convolution, scan):  # ZeRO-3 gathers a module's weights when it is called
        return convolution(signal)


_MIXERS = {
    "Lfm2ShortConv": _gated_convolution,
    "Lfm2MoeShortConv": _gated_convolution,
    "Qwen3_5GatedDeltaNet": _gated_delta_net,
    "Qwen3_5MoeGatedDeltaNet": _gated_delta_net,
}
