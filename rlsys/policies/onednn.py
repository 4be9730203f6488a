"""Linear layers through oneDNN, which on a CPU is faster than torch's default where there are few rows."""

from functools import partial

import torch
from torch import Tensor, nn

_TYPICAL_ROWS = 32


def pack_linears(module: nn.Module) -> None:
    """For decoding, where the library would repack every weight matrix for each token.

    Call it again whenever the weights change. It holds a second copy of them.
    """
    for layer in module.modules():
        if type(layer) is nn.Linear and supports(layer.weight):
            packed = torch.ops.mkldnn._reorder_linear_weight(layer.weight, _TYPICAL_ROWS)
            layer.forward = partial(linear, packed, layer.bias)  # type: ignore[method-assign]


def supports(weight: Tensor) -> bool:
    if weight.device.type != "cpu" or not torch.backends.mkldnn.is_available():
        return False
    return weight.dtype == torch.float32 or torch.ops.mkldnn._is_mkldnn_bf16_supported()


def linear(weight: Tensor, bias: Tensor | None, rows: Tensor) -> Tensor:
    """Without a gradient."""
    return torch.ops.mkldnn._linear_pointwise(rows, weight, bias, "none", [], "")
