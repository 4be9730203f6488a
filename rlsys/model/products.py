"""A model's matrix products, by the fastest way on a CPU. In float32 torch calls MKL, which may be half as fast."""

import math
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from rlsys.model import onednn

_CPU = torch.cpu.get_capabilities()
# MKL leaves AVX-512 unused on AMD's CPUs. On Intel's, or without AVX-512, oneDNN gains only with packed weights.
_MKL_IS_SLOW = "AMD" in str(_CPU.get("cpu_name")) and _CPU.get("avx512_f")
# With fewer multiplications, oneDNN's cost for each call and each new shape outweighs its gain.
MIN_MULTIPLICATIONS = 1 << 25 if _MKL_IS_SLOW else math.inf
# MKL passes over its result several times. One as wide as a vocabulary is made in slabs, which stay in the cache.
WIDE_OUTPUTS = 16_384
SLAB_OUTPUTS = 2048
_SLAB_ELEMENTS = {"cpu": 1 << 22, "cuda": 1 << 24}  # of a product that is made only to be added to a total


def route_linears(module: nn.Module) -> None:
    """Makes the linear layers of `module` that oneDNN can speed up call `linear` from now on."""
    for layer in module.modules():
        if type(layer) is nn.Linear and _gains(layer.weight):
            layer.forward = MethodType(_forward, layer)  # type: ignore[method-assign]


def linear(rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Returns what torch's `linear` does, on any device and in any type, by the fastest way."""
    # A compiled graph serves every number of rows.
    if _gains(weight) and (torch.compiler.is_compiling() or rows.numel() * len(weight) >= MIN_MULTIPLICATIONS):
        return _Linear.apply(rows, weight, bias)
    is_wide = weight.is_cpu and weight.dtype == torch.float32 and len(weight) >= WIDE_OUTPUTS
    # Autograd would make whole gradients for each slab.
    if is_wide and not (torch.is_grad_enabled() and (rows.requires_grad or weight.requires_grad)):
        return _linear_in_slabs(rows, weight, bias)
    return nn.functional.linear(rows, weight, bias)


def add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """Adds `left @ right` to `total`, whose type may be wider, and makes no second tensor of its size."""
    if total.dtype == left.dtype and not _gains(right):
        total.addmm_(left, right)
        return
    size = max(1, _SLAB_ELEMENTS[total.device.type] // total.shape[1])
    for slab, part in zip(total.split(size), left.split(size), strict=True):
        slab += linear(part, right.T)


def _linear_in_slabs(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    result = onednn.empty_product(rows, weight)
    for start in range(0, len(weight), SLAB_OUTPUTS):
        slab = slice(start, start + SLAB_OUTPUTS)
        result[..., slab] = nn.functional.linear(rows, weight[slab], None if bias is None else bias[slab])
    return result


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(rows if ctx.needs_input_grad[1] else None, weight)
        return onednn.opaque_product(rows, weight, bias)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        rows, weight = ctx.saved_tensors
        flat = grad.reshape(-1, grad.shape[-1])
        return (
            onednn.opaque_product(grad, weight.T) if ctx.needs_input_grad[0] else None,
            onednn.opaque_product(flat.T, rows.reshape(-1, weight.shape[1]).T) if ctx.needs_input_grad[1] else None,
            flat.sum(0) if ctx.needs_input_grad[2] else None,
        )


def _gains(weight: Tensor) -> bool:
    return math.isfinite(MIN_MULTIPLICATIONS) and weight.dtype == torch.float32 and onednn.supports(weight)


def _forward(layer: nn.Linear, rows: Tensor) -> Tensor:
    return linear(rows, layer.weight, layer.bias)
