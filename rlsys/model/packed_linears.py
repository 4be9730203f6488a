"""Linear layers for decoding on a CPU, where a few rows meet weights that come from main memory for every token."""

import math
from collections.abc import Callable
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from rlsys.model import onednn, products
from rlsys.model.compiling import cpu_kernel

_PANEL = 16  # columns, as in the kernel
_MOST_ROWS = 128  # more would not stay in the cache, and are better served by a library's product
_KERNEL_ARGUMENTS = ("const float*", "const float*", "float*", "long", "long", "long", "long")

# The operator calls the weight's attribute `packed_product`, which holds the packed copy. A compiled graph sees only
# the weight, so packing again compiles nothing.
_LIBRARY = torch.library.Library("rlsys", "FRAGMENT")
_LIBRARY.define("packed_linear(Tensor rows, Tensor weight, Tensor? bias) -> Tensor")
_LIBRARY.impl("packed_linear", lambda rows, weight, bias: weight.packed_product(rows, weight, bias), "CPU")
_LIBRARY.impl("packed_linear", onednn.empty_product, "Meta")

Product = Callable[[Tensor, Tensor, Tensor | None], Tensor]


def pack_linears(module: nn.Module, *, compiles: bool) -> None:
    """Gives the linear layers of `module` a second copy of their weights, in the order in which a product reads them.

    Call it again whenever the weights change. Where a job `compiles`, float32 takes our kernel, and otherwise oneDNN's.
    """
    for layer in module.modules():
        if type(layer) is nn.Linear and layer.weight.is_cpu:
            weight: Any = layer.weight
            weight.packed_product = None  # so that two packed copies never exist
            weight.packed_product = _packed_product(weight.detach(), compiles)
            if weight.packed_product:
                # A method, where a partial would have each layer compiled apart.
                layer.forward = MethodType(_forward, layer)  # type: ignore[method-assign]


def _packed_product(weight: Tensor, compiles: bool) -> Product | None:
    if compiles and weight.dtype == torch.float32:
        return _Panels(weight).multiply
    if onednn.supports(weight):
        packed = onednn.pack(weight)
        return lambda rows, _, bias: onednn.product(rows, packed, bias)
    return None


def _forward(layer: nn.Linear, rows: Tensor) -> Tensor:
    return torch.ops.rlsys.packed_linear.default(rows, layer.weight, layer.bias)


class _Panels:
    """A float32 weight as our kernel reads it, [columns / _PANEL, depth, _PANEL]."""

    def __init__(self, weight: Tensor) -> None:
        self._width, self._depth = weight.shape
        padding = -self._width % _PANEL
        padded = nn.functional.pad(weight, (0, 0, 0, padding)) if padding else weight
        self._panels = padded.unflatten(0, (-1, _PANEL)).mT.contiguous()
        self._columns = self._width + padding
        self._kernel = cpu_kernel(("packed_product.cpp",), _KERNEL_ARGUMENTS)

    def multiply(self, rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """Returns what torch's `linear` does. `weight` is the one that was packed."""
        *leading, depth = rows.shape
        count = math.prod(leading)
        # The kernel checks nothing, so torch gets all that it could not serve, and raises for what is wrong.
        if not 0 < count <= _MOST_ROWS or depth != self._depth or rows.dtype != torch.float32:
            return products.linear(rows, weight, bias)
        result = rows.new_empty(*leading, self._columns)
        self._kernel(rows.contiguous(), self._panels, result, count, depth, self._columns, torch.get_num_threads())
        if self._columns > self._width:
            result = result[..., : self._width].contiguous()
        return result if bias is None else result.add_(bias)
