"""Attention on a prefix tree, at a cost of nodes x depth instead of nodes squared.

In depth-first order, a block of queries sees only itself and the ancestors of its first node.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rlsys.policies.attention import LayerRule
from rlsys.policies.tree import PrefixTree

# Larger blocks waste work on masked pairs; smaller ones launch more kernels.
_BLOCK = {"cpu": 96, "cuda": 512}


@dataclass(frozen=True)
class Block:
    queries: slice
    keys: Tensor  # [keys], nodes
    visible: Tensor  # [queries, keys], bool


class TreeAttention:
    def __init__(self, tree: PrefixTree, device: torch.device, nodes: np.ndarray | None = None) -> None:
        self._tree = tree
        self._nodes = np.arange(len(tree)) if nodes is None else nodes
        self._device = device
        self._blocks: dict[int | None, list[Block]] = {}

    def attend(self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, rule: LayerRule) -> Tensor:
        return _Blockwise.apply(query, key, value, self.blocks(rule.window), rule)

    def blocks(self, window: int | None) -> list[Block]:
        if window not in self._blocks:
            size, nodes = _BLOCK[self._device.type], len(self._nodes)
            self._blocks[window] = [self._block(at, min(at + size, nodes), window) for at in range(0, nodes, size)]
        return self._blocks[window]

    def _block(self, start: int, stop: int, window: int | None) -> Block:
        ends, positions = self._tree.ends, self._tree.positions
        queries = self._nodes[start:stop, None]
        keys = np.flatnonzero(ends[: queries[-1, 0] + 1] > queries[0, 0])
        visible = (keys <= queries) & (queries < ends[keys])
        if window is not None:
            visible &= positions[queries] - positions[keys] < window
            seen = visible.any(0)
            keys, visible = keys[seen], np.ascontiguousarray(visible[:, seen])
        return Block(slice(start, stop), *(torch.from_numpy(part).to(self._device) for part in (keys, visible)))


class _Blockwise(torch.autograd.Function):
    """The backward pass gathers each block's keys again. Keeping them would hold a prefix once for every block."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, blocks: list[Block], rule: LayerRule) -> Tensor:
        # Node by node, [nodes, heads, size], so that a gather copies whole rows.
        key, value = (part.transpose(0, 1).contiguous() for part in (key, value))
        ctx.save_for_backward(query, key, value)
        ctx.blocks, ctx.rule = blocks, rule
        return torch.cat([_attend(*_gather(block, query, key, value), block.visible, rule) for block in blocks])

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value = ctx.saved_tensors
        # A prefix gathers gradient from many blocks, which bf16 would round away.
        wide = torch.promote_types(key.dtype, torch.float32)
        query_grad = torch.empty_like(query)
        key_grad, value_grad = key.new_zeros(key.shape, dtype=wide), value.new_zeros(value.shape, dtype=wide)
        for block in ctx.blocks:
            q, k, v = (part.detach().requires_grad_() for part in _gather(block, query, key, value))
            with torch.enable_grad():
                output = _attend(q, k, v, block.visible, ctx.rule)
            q_grad, k_grad, v_grad = torch.autograd.grad(output, (q, k, v), grad[block.queries])
            query_grad[:, block.queries] = q_grad
            key_grad.index_add_(0, block.keys, k_grad.transpose(0, 1).to(wide))
            value_grad.index_add_(0, block.keys, v_grad.transpose(0, 1).to(wide))
        return (
            query_grad,
            key_grad.to(key.dtype).transpose(0, 1),
            value_grad.to(value.dtype).transpose(0, 1),
            None,
            None,
        )


def _gather(block: Block, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    key, value = (part.index_select(0, block.keys).transpose(0, 1) for part in (key, value))
    return query[:, block.queries], key, value


def _attend(query: Tensor, key: Tensor, value: Tensor, visible: Tensor, rule: LayerRule) -> Tensor:
    # The query heads that share a key head become the head axis, over which the keys are views.
    query = query.unflatten(0, (len(key), -1))
    key, value = (part[:, None].expand(-1, query.shape[1], -1, -1) for part in (key, value))
    return rule.attend(query, key, value, visible).flatten(0, 1).transpose(0, 1)
