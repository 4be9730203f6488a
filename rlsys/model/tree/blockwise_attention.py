"""Attention on a prefix tree, at a cost of nodes x depth instead of nodes squared.

In depth-first order, a block of queries sees only itself and the ancestors of its first node. This path needs no
compiler, and serves every model on every device.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention

from rlsys.model.tree.attention import CAUSAL, LayerRule, TwoWayImages, to_attention_dtype, with_sinks
from rlsys.model.tree.prefix_tree import PrefixTree

# Larger blocks waste work on masked pairs; smaller ones launch more kernels.
_BLOCK = {"cpu": 64, "cuda": 512}
# Where the mean depth is this many blocks, little of a block is masked, and it may be larger.
_DEEP_TREE_BLOCKS = 12
_DEEP_TREE_GROWTH = 3

# SDPA's own kernel for the CPU. Called directly, the backward pass needs no second forward pass.
_FLASH_BACKWARD = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward


@dataclass(frozen=True)
class Block:
    """Consecutive queries, with the keys that any of them sees."""

    queries: slice
    keys: Tensor  # [keys], nodes
    visible: Tensor  # [queries, keys], bool

    def bias(self, dtype: torch.dtype) -> Tensor:
        """Returns `visible` as a mask to add. It is made anew for each layer, since it is four times as large."""
        return self.visible.view(torch.uint8).to(dtype).reciprocal_().neg_().add_(1)  # 0 or -inf, faster than `where`


class TreeAttention:
    """The `Attention` of a prefix tree, computed block by block. With `nodes` (rising), only those have queries."""

    def __init__(
        self, tree: PrefixTree, device: torch.device, nodes: np.ndarray | None = None, images: TwoWayImages = CAUSAL
    ) -> None:
        self._tree = tree
        self._images = images
        self._nodes = np.arange(len(tree)) if nodes is None else nodes
        self._device = device
        self._blocks: dict[int | None, list[Block]] = {}

    def attend(self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, rule: LayerRule) -> Tensor:
        return _Blockwise.apply(query, key, value, rule.sinks, self.blocks(rule.window), rule)

    def blocks(self, window: int | None) -> list[Block]:
        """Returns the blocks that cover all queries, for layers with this sliding window or with none."""
        if window not in self._blocks:
            size = _BLOCK[self._device.type]
            if self._tree.positions[self._nodes].mean() > _DEEP_TREE_BLOCKS * size:
                size *= _DEEP_TREE_GROWTH
            self._blocks[window] = list(self.cut_into_blocks(window, size))
        return self._blocks[window]

    def cut_into_blocks(self, window: int | None, size: int) -> Iterator[Block]:
        """Yields new blocks of `size` queries that cover all. The last may have fewer."""
        last_seen = self._tree.last_seen(two_way=self._images.at(window))
        count = len(self._nodes)
        for start in range(0, count, size):
            yield self._block(slice(start, min(start + size, count)), window, last_seen)

    def _block(self, span: slice, window: int | None, last_seen: np.ndarray) -> Block:
        ends = self._tree.ends
        positions = self._tree.positions
        queries = self._nodes[span, None]
        keys = np.flatnonzero(ends[: last_seen[queries[-1, 0]] + 1] > queries[0, 0])
        visible = (keys <= last_seen[queries]) & (queries < ends[keys])
        if window is not None:
            visible &= positions[queries] - positions[keys] < window
            seen = visible.any(0)
            keys = keys[seen]
            visible = np.ascontiguousarray(visible[:, seen])
        device = self._device
        return Block(span, torch.from_numpy(keys).to(device), torch.from_numpy(visible).to(device))


class _Blockwise(torch.autograd.Function):
    """The backward pass gathers each block's keys again. Keeping them would hold a prefix once for every block."""

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, blocks: list[Block], rule: LayerRule
    ) -> Tensor:
        # Node by node, [nodes, heads, size], so that a gather copies whole rows.
        key, value = (part.transpose(0, 1).contiguous() for part in (key, value))
        whole = [to_attention_dtype(part) for part in (query, key, value)]
        results = [_attend(*_gather(block, *whole), block, rule) for block in blocks]
        output = torch.cat([part.flatten(0, 1).transpose(0, 1) for part, _ in results]).to(value.dtype)
        ctx.save_for_backward(query, key, value, output)
        ctx.blocks = blocks
        ctx.rule = replace(rule, sinks=None if sinks is None else sinks.detach().requires_grad_())
        ctx.normalizers = [normalizer for _, normalizer in results]
        return output

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        dtype = grad.dtype
        query, key, value, output, grad = map(to_attention_dtype, (*ctx.saved_tensors, grad))
        # A prefix gathers gradient from many blocks, which bf16 would round away.
        wide = torch.promote_types(key.dtype, torch.float32)
        query_grad = torch.empty_like(query)
        key_grad = key.new_zeros(key.shape, dtype=wide)
        value_grad = value.new_zeros(value.shape, dtype=wide)
        sinks_grad = None
        for block, normalizer in zip(ctx.blocks, ctx.normalizers, strict=True):
            inputs = _gather(block, query, key, value)
            block_grad = grad[block.queries].transpose(0, 1).unflatten(0, (key.shape[1], -1))
            block_output = output[block.queries].transpose(0, 1).unflatten(0, (key.shape[1], -1))
            if normalizer is None:
                with torch.enable_grad():
                    leaves = [part.detach().requires_grad_() for part in inputs]
                    again, _ = _attend(leaves[0], leaves[1], leaves[2], block, ctx.rule)
                if ctx.rule.sinks is None:
                    grads = torch.autograd.grad(again, leaves, block_grad)
                else:
                    grads = torch.autograd.grad(again, [*leaves, ctx.rule.sinks], block_grad)
                    sinks_grad = grads[3] if sinks_grad is None else sinks_grad + grads[3]
            else:
                options = {"attn_mask": block.bias(query.dtype), "scale": ctx.rule.scale}
                grads = _FLASH_BACKWARD(block_grad, *inputs, block_output, normalizer, 0.0, False, **options)
            query_grad[:, block.queries] = grads[0].flatten(0, 1)
            for total, part in zip((key_grad, value_grad), grads[1:3], strict=True):
                total.index_add_(0, block.keys, part.permute(2, 0, 1, 3).sum(2, dtype=wide))
        query_grad = query_grad.to(dtype)
        key_grad, value_grad = (total.to(dtype).transpose(0, 1) for total in (key_grad, value_grad))
        return query_grad, key_grad, value_grad, sinks_grad, None, None


def _gather(block: Block, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Returns a block's query, key and value, each [key heads, query heads of each, tokens, size].

    Along the second axis, keys and values are views.
    """
    query = query[:, block.queries].unflatten(0, (key.shape[1], -1))
    key, value = (part.index_select(0, block.keys).transpose(0, 1)[:, None] for part in (key, value))
    return query, key.expand(-1, query.shape[1], -1, -1), value.expand(-1, query.shape[1], -1, -1)


def _attend(query: Tensor, key: Tensor, value: Tensor, block: Block, rule: LayerRule) -> tuple[Tensor, Tensor | None]:
    """Returns a block's output, and the logarithm of the softmax's denominator where the backward kernel takes it."""
    if rule.has_cpu_kernel(query, value):
        return rule.attend(query, key, value, block.bias(query.dtype))
    if rule.softcap is None and rule.sinks is None:
        return scaled_dot_product_attention(query, key, value, attn_mask=block.visible, scale=rule.scale), None
    sinks = None if rule.sinks is None else rule.sinks.view(query.shape[:2])
    return with_sinks(*rule.attend(query, key, value, block.bias(query.dtype)), sinks), None
