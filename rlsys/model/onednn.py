"""The matrix product of oneDNN, the library that torch ships for CPUs beside MKL."""

import torch
from torch import Tensor

_TYPICAL_ROWS = 32
_IS_BUILT = torch.backends.mkldnn.is_available()


def supports(weight: Tensor) -> bool:
    """Returns whether oneDNN can multiply by `weight` on this machine."""
    if not weight.is_cpu or not _IS_BUILT:
        return False
    return weight.dtype == torch.float32 or torch.ops.mkldnn._is_mkldnn_bf16_supported()


def pack(weight: Tensor) -> Tensor:
    """Returns a copy of `weight` in the order in which `product` reads it for a few rows."""
    return torch.ops.mkldnn._reorder_linear_weight(weight, _TYPICAL_ROWS)


def product(rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Returns what torch's `linear` does, without gradient. `weight` may be packed."""
    return torch.ops.mkldnn._linear_pointwise(rows, weight, bias, "none", [], "")


def empty_product(rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Returns an empty tensor of the shape of a linear layer's result."""
    return rows.new_empty(*rows.shape[:-1], len(weight))


# Inductor cannot lower oneDNN's own operator for a varying number of rows, and calls this one as it is.
opaque_product = torch.library.custom_op("rlsys::onednn_product", product, mutates_args=())
opaque_product.register_fake(empty_product)
