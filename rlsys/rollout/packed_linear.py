"""Linear layers with their weights in oneDNN's own layout, for decoding on a CPU.

A decode step multiplies a few rows by every weight matrix, and the library would repack each matrix for every token.
"""

from functools import partial

import torch
from torch import Tensor, nn

_TYPICAL_ROWS = 32


def pack_linears(module: nn.Module) -> None:
    """Call it again whenever the weights change. It holds a second copy of them."""
    for layer in module.modules():
        if type(layer) is nn.Linear and _supported(layer.weight):
            packed = torch.ops.mkldnn._reorder_linear_weight(layer.weight, _TYPICAL_ROWS)
            layer.forward = partial(_linear, packed, layer.bias)  # type: ignore[method-assign]


def _supported(weight: Tensor) -> bool:
    if weight.device.type != "cpu" or not torch.backends.mkldnn.is_available():
        return False
    return weight.dtype == torch.float32 or torch.ops.mkldnn._is_mkldnn_bf16_supported()


def _linear(packed: Tensor, bias: Tensor | None, rows: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(rows, packed, bias, "none", [], "")
