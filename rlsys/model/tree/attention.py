"""The hook through which a stock Hugging Face model attends in a pattern of ours.

A model on this implementation is called with `pattern=...`, which transformers hands down to every attention layer.

Two kernels serve the patterns: torch's fused one, and plain products for the models that it cannot serve. Those have
capped scores (Gemma 2), sinks (gpt-oss), or keys and values of different sizes (DeepSeek).
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

IMPLEMENTATION = "rlsys"

_WIDEST_VECTOR = 16  # floats
_KERNEL_TYPES = (torch.float32, torch.bfloat16)
# SDPA's own kernel for the CPU. Called directly, it also gives the logarithm of the softmax's denominator.
_FLASH = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu

# Takes inputs [runs, length, ...] that are padded with zeros, the runs' lengths, and their states [runs, ...] before.
# Returns the outputs [runs, length, ...], and the states after each run's last token.
Recurrence = Callable[[Sequence[Tensor], Tensor, Tensor], tuple[Tensor, Tensor]]


class UnsupportedAttention(Exception):
    """The model's attention does something that our patterns do not reproduce."""


@dataclass(frozen=True)
class TwoWayImages:
    """The layers in which each position of an image sees all of that image, as in Gemma. Text is causal in all."""

    full: bool = False
    sliding: bool = False

    def at(self, window: int | None) -> bool:
        """Returns whether the layers with this sliding window, or with none, are among them."""
        return self.full if window is None else self.sliding


CAUSAL = TwoWayImages()


@dataclass(frozen=True)
class LayerRule:
    """How one layer turns queries and keys into weights."""

    scale: float
    window: int | None  # a query sees this many positions, its own included
    softcap: float | None
    sinks: Tensor | None = None  # [heads]: the score of one more key, which every query sees and whose value is 0

    def scores(self, query: Tensor, key: Tensor) -> Tensor:
        """Returns the scores [..., queries, keys], in float32 at least, of inputs [..., queries or keys, size]."""
        scores = _unrounded_product(query, key.mT) * self.scale
        return scores if self.softcap is None else (scores / self.softcap).tanh() * self.softcap

    def attend(self, query: Tensor, key: Tensor, value: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
        """Returns attention without the sinks, and for each query the logarithm of its softmax's denominator.

        Inputs and output are [batch, heads, tokens, size]. `bias` is added to the scores.
        """
        if self.has_cpu_kernel(query, value):
            return _FLASH(query, key, value, attn_mask=bias, scale=self.scale)
        scores = self.scores(query, key) + bias
        return scores.softmax(-1).to(value.dtype) @ value, scores.logsumexp(-1)

    def has_cpu_kernel(self, query: Tensor, value: Tensor) -> bool:
        """Returns whether `attend` takes the CPU's fused kernel, whose second result has no gradient."""
        return self.is_plain(query, value) and query.is_cpu and query.stride(-1) == 1

    def fits_our_kernels(self, query: Tensor, value: Tensor) -> bool:
        """Returns whether the C++ kernels in `model/kernels` can attend for this layer, in float32."""
        is_whole_vectors = query.shape[-1] % _WIDEST_VECTOR == 0
        is_supported_type = query.dtype in _KERNEL_TYPES and value.dtype in _KERNEL_TYPES
        return self.is_plain(query, value) and query.is_cpu and is_whole_vectors and is_supported_type

    def is_plain(self, query: Tensor, value: Tensor) -> bool:
        """Returns whether the layer has no cap, no sinks, and keys and values of one size."""
        return self.softcap is None and self.sinks is None and query.shape[-1] == value.shape[-1]


def with_sinks(output: Tensor, normalizers: Tensor, sinks: Tensor | None) -> Tensor:
    """Returns attention's `output` [..., queries, size] as it is once the `sinks` [...] have taken their weight."""
    if sinks is None:
        return output
    return (output * (normalizers - sinks[..., None]).sigmoid()[..., None]).to(output.dtype)


def _unrounded_product(left: Tensor, right: Tensor) -> Tensor:
    """Returns `left @ right` in float32 at least. Both have the same leading axes.

    In bf16 a score of 100 could be off by 0.25, and so its weight by 28%.
    """
    if left.dtype != torch.bfloat16:
        return left @ right
    needs_gradient = torch.is_grad_enabled() and (left.requires_grad or right.requires_grad)
    if needs_gradient or not _has_mixed_bmm(left.device):
        return left.float() @ right.float()
    # This makes no float32 copy of the KV cache, but it has no backward pass.
    product = torch.bmm(left.flatten(0, -3), right.flatten(0, -3), out_dtype=torch.float32)
    return product.unflatten(0, left.shape[:-2])


@cache
def _has_mixed_bmm(device: torch.device) -> bool:
    """Whether `torch.bmm` can give float32 from bf16 there, as it can on NVIDIA's GPUs from Ampere on."""
    return device.type == "cuda" and torch.version.hip is None and torch.cuda.get_device_capability(device) >= (8, 0)


def to_attention_dtype(tensor: Tensor) -> Tensor:
    """Returns `tensor` in the type to attend in. On a CPU, attention is faster in float32 than in bf16."""
    return tensor.float() if tensor.is_cpu and tensor.dtype == torch.bfloat16 else tensor


class Attention(Protocol):
    """Decides which keys each query sees, and computes attention accordingly."""

    def attend(self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, rule: LayerRule) -> Tensor:
        """Returns [tokens, heads, size] from inputs [heads, tokens, size]. Key and value may have fewer heads."""


class Pattern(Attention, Protocol):
    """Decides what comes before each token of a pass, for layers that attend and for layers that carry a state."""

    def scan(self, layer: nn.Module, recurrence: Recurrence, inputs: Sequence[Tensor], initial: Tensor) -> Tensor:
        """Returns the outputs [tokens, ...] for `inputs` [tokens, ...]. A sequence starts in the state `initial`."""


@dataclass(frozen=True)
class MaskStandIn:
    """Stands in for the mask. Some models state a layer's window only through the mask that they give it."""

    window: int | None


def _mask(*, local_size: int | None = None, **_: Any) -> MaskStandIn:
    return MaskStandIn(local_size)


def _attention(
    layer: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    *,
    pattern: Pattern | None = None,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **other: Any,
) -> tuple[Tensor, None]:
    if pattern is None or not isinstance(attention_mask, MaskStandIn):
        raise UnsupportedAttention("its layers build their own attention mask")
    if extra := [name for name, item in other.items() if isinstance(item, Tensor) and "position" not in name]:
        raise UnsupportedAttention(f"its attention also takes {', '.join(extra)}")
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    sinks = None if s_aux is None else s_aux.to(torch.float32, copy=True)  # ZeRO-3 empties the parameter after the call
    rule = LayerRule(scale, attention_mask.window, softcap, sinks)
    return pattern.attend(layer, query[0], key[0], value[0], rule).to(value.dtype)[None], None


AttentionInterface.register(IMPLEMENTATION, _attention)
AttentionMaskInterface.register(IMPLEMENTATION, _mask)
