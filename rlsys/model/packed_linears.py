"""Linear layers for decoding on a CPU, where a few rows meet weights that come from main memory for every token."""

from collections.abc import Callable
from functools import partial
from types import MethodType

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakTensorKeyDictionary

from rlsys.model import onednn
from rlsys.model.compiling import cpu_kernel

_PANEL = 16  # columns, as in the kernel
_MOST_ROWS = 128  # more would not stay in the cache, and are better served by a library's product
_KERNEL_ARGUMENTS = ("const float*", "const float*", "float*", "long", "long", "long", "long")

# By a layer's weight, the product with its packed copy. A compiled graph sees only the weight, so it outlives the copy.
_PRODUCTS = WeakTensorKeyDictionary()

_LIBRARY = torch.library.Library("rlsys", "FRAGMENT")
_LIBRARY.define("packed_linear(Tensor rows, Tensor weight, Tensor? bias) -> Tensor")
_LIBRARY.impl("packed_linear", lambda rows, weight, bias: _PRODUCTS[weight](rows, weight, bias), "CPU")
_LIBRARY.impl("packed_linear", onednn.empty_product, "Meta")

Product = Callable[[Tensor, Tensor, Tensor | None], Tensor]


def pack_linears(module: nn.Module, *, compiles: bool) -> None:
    """Gives the linear layers of `module` a second copy of their weights, in the order in which a product reads them.

    Call it again whenever the weights change. Where a job `compiles`, float32 takes our kernel, and otherwise oneDNN's.
    """
    for layer in module.modules():
        if type(layer) is nn.Linear and layer.weight.is_cpu:
            _PRODUCTS.pop(layer.weight, None)  # so that two packed copies never exist
            if product := _packed_product(layer.weight.detach(), compiles):
                _PRODUCTS[layer.weight] = product
                # A method, where a partial would have each layer compiled apart.
                layer.forward = MethodType(_forward, layer)  # type: ignore[method-assign]


def _packed_product(weight: Tensor, compiles: bool) -> Product | None:
    if compiles and weight.dtype == torch.float32:
        padded = nn.functional.pad(weight, (0, 0, 0, -len(weight) % _PANEL)) if len(weight) % _PANEL else weight
        return partial(_multiply_panels, padded.unflatten(0, (-1, _PANEL)).mT.contiguous())
    if onednn.supports(weight):
        packed = onednn.pack(weight)
        return lambda rows, _, bias: onednn.product(rows, packed, bias)
    return None


def _forward(layer: nn.Linear, rows: Tensor) -> Tensor:
    return torch.ops.rlsys.packed_linear.default(rows, layer.weight, layer.bias)


def _multiply_panels(panels: Tensor, rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Returns what torch's `linear` does. `panels` is `weight` as [columns / _PANEL, depth, _PANEL]."""
    width, depth = weight.shape
    count = rows.numel() // depth
    # The kernel checks nothing, so torch gets all that it could not serve, and raises for what is wrong.
    if not 0 < count <= _MOST_ROWS or rows.shape[-1] != depth or rows.dtype != torch.float32:
        return onednn.linear(rows, weight, bias)
    columns = len(panels) * _PANEL
    result = rows.new_empty(*rows.shape[:-1], columns)
    kernel = cpu_kernel("packed_product.cpp", _KERNEL_ARGUMENTS)
    kernel(rows.contiguous(), panels, result, count, depth, columns, torch.get_num_threads())
    if columns > width:
        result = result[..., :width].contiguous()
    return result if bias is None else result.add_(bias)
