"""Attention on a prefix tree in two compiled kernels for the CPU, one for each pass.

They spare the gathers, masks and small calls that `TreeAttention` makes for each block. That still serves a layer
with capped scores, with sinks, with keys and values of different sizes, or with a head size that 16 does not divide.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from rlsys.model.compiling import cpu_kernel
from rlsys.model.tree.attention import CAUSAL, LayerRule, TwoWayImages
from rlsys.model.tree.blockwise_attention import TreeAttention
from rlsys.model.tree.prefix_tree import PrefixTree

_QUERIES = 32  # in a block: one for each bit of a key's `viewers`
_INPUT_TYPES = (*["const float*"] * 3, "const int64_t*", "const int64_t*", "const int32_t*")
_SIZE_TYPES = (*["long"] * 4, "float", "long")
_ARGUMENT_TYPES = {
    "forward": (*_INPUT_TYPES, *["float*"] * 2, *_SIZE_TYPES),
    "backward": (*_INPUT_TYPES, *["const float*"] * 3, *["float*"] * 3, *_SIZE_TYPES),
}


class _SeenKeys(NamedTuple):
    """The keys that each block of queries sees, one block after the other."""

    starts: Tensor  # [blocks + 1], places in the other two
    nodes: Tensor
    viewers: Tensor  # int32, in which bit q says whether the block's query q sees the node


class CpuTreeAttention:
    """The `Attention` of a prefix tree in compiled CPU kernels. With `nodes` (rising), only those have queries."""

    def __init__(
        self, tree: PrefixTree, device: torch.device, nodes: np.ndarray | None = None, images: TwoWayImages = CAUSAL
    ) -> None:
        self._blockwise = TreeAttention(tree, device, nodes, images)
        self._key_count = len(tree)
        self._query_count = len(tree if nodes is None else nodes)
        self._seen: dict[int | None, _SeenKeys] = {}

    def attend(self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, rule: LayerRule) -> Tensor:
        if not rule.fits_our_kernels(query, value):
            return self._blockwise.attend(layer, query, key, value, rule)
        # The kernels check nothing.
        assert query.shape[1] == self._query_count and key.shape[1] == self._key_count and key.shape == value.shape
        if rule.window not in self._seen:
            self._seen[rule.window] = self._seen_keys(rule.window)
        return _Kernels.apply(query.transpose(0, 1), key, value, self._seen[rule.window], float(rule.scale))

    def _seen_keys(self, window: int | None) -> _SeenKeys:
        nodes = []
        viewers = []
        for block in self._blockwise.cut_into_blocks(window, _QUERIES):
            bits = np.uint32(1) << np.arange(len(block.visible), dtype=np.uint32)
            nodes.append(block.keys)
            viewers.append((block.visible.numpy() * bits[:, None]).sum(0, np.uint32).view(np.int32))
        starts = torch.tensor([0, *map(len, nodes)]).cumsum(0)
        return _SeenKeys(starts, torch.cat(nodes), torch.from_numpy(np.concatenate(viewers)))


class _Kernels(torch.autograd.Function):
    """Query and output are [queries, heads, size], and key and value are [key heads, nodes, size].

    It computes in float32, and keeps tensors for the backward pass in the types that they have.
    """

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, seen: _SeenKeys, scale: float) -> Tensor:
        inputs = list(map(_kernel_input, (query, key, value)))
        output = inputs[0].new_empty(query.shape)  # with the same strides for one row, or a layer would compile again
        normalizers = output.new_empty(query.shape[1], len(seen.starts) - 1, _QUERIES)
        _run_kernel("forward", inputs, seen, [output, normalizers], scale)
        output = output.to(value.dtype)
        ctx.save_for_backward(query, key, value, output, normalizers)
        ctx.seen = seen
        ctx.scale = scale
        return output

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        *inputs, output, normalizers, grad = map(_kernel_input, (*ctx.saved_tensors, grad))
        grads = [torch.empty_like(inputs[0]), torch.zeros_like(inputs[1]), torch.zeros_like(inputs[2])]
        _run_kernel("backward", inputs, ctx.seen, [output, normalizers, grad, *grads], ctx.scale)
        return *grads, None, None  # autograd gives each the type of its input


def _kernel_input(tensor: Tensor) -> Tensor:
    return tensor.float().contiguous()


def _run_kernel(direction: str, inputs: list[Tensor], seen: _SeenKeys, others: list[Tensor], scale: float) -> None:
    """Calls the kernel of a pass. `inputs` are query, key and value, and `others` its further tensors."""
    count, heads, size = inputs[0].shape
    key_heads, nodes, _ = inputs[1].shape
    files = ("tree_attention.h", f"tree_attention_{direction}.cpp")
    kernel = cpu_kernel(files, _ARGUMENT_TYPES[direction], SIZE=size, QUERIES=_QUERIES)
    kernel(*inputs, *seen, *others, count, nodes, key_heads, heads // key_heads, scale, torch.get_num_threads())
