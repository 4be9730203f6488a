"""Attention on a prefix tree in one FlexAttention kernel, which skips the blocks that no query sees."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from rlsys.policies.attention import LayerRule
from rlsys.policies.compiling import compiled
from rlsys.policies.tree import PrefixTree

BLOCK = 128
_SMALLEST_HEAD = 16  # that the kernel takes


class FusedTreeAttention:
    def __init__(self, tree: PrefixTree, device: torch.device, nodes: np.ndarray | None = None) -> None:
        self._tree, self._device = tree, device
        self._nodes = np.arange(len(tree)) if nodes is None else nodes
        self._masks: dict[int | None, BlockMask] = {}

    def attend(self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, rule: LayerRule) -> Tensor:
        mask, cap, size = self.mask(rule.window), rule.softcap, value.shape[-1]
        query, key, value = (
            nn.functional.pad(x, (0, max(0, _SMALLEST_HEAD - x.shape[-1]), 0, _padding(x.shape[1])))[None]
            for x in (query, key, value)
        )
        for part in (query, key, value):
            torch._dynamo.mark_static(part, [1, 3])  # the kernel is built for one number and size of heads
        capped = None if cap is None else lambda score, *_: (score / cap).tanh() * cap
        output = compiled(flex_attention)(query, key, value, capped, mask, rule.scale, enable_gqa=True)
        return output[0, :, : len(self._nodes), :size].transpose(0, 1)

    def mask(self, window: int | None) -> BlockMask:
        if window not in self._masks:
            self._masks[window] = self._build(window)
        return self._masks[window]

    def _build(self, window: int | None) -> BlockMask:
        """From the bounds of each block, so that nothing has the size of queries x keys."""
        tree = self._tree
        # A padding query repeats the last one, and a padding key has no descendants.
        nodes = np.pad(self._nodes, (0, _padding(len(self._nodes))), "edge")
        ends, depths = (np.pad(part, (0, _padding(len(tree)))) for part in (tree.ends, tree.positions))
        shallowest = np.zeros_like(nodes) if window is None else depths[nodes] - window + 1

        def bounds(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            return values.reshape(-1, BLOCK).min(1), values.reshape(-1, BLOCK).max(1)

        (first, last), (low, high) = ([side[:, None] for side in bounds(part)] for part in (nodes, shallowest))
        keys, reach, depth = bounds(np.arange(len(ends))), bounds(ends), bounds(depths)
        some = (keys[0] <= last) & (first < reach[1]) & (depth[1] >= low)
        every = (keys[1] <= first) & (last < reach[0]) & (depth[0] >= high)
        own, floor, end, place = map(self._tensor, (nodes, shallowest, ends, depths))

        def sees(_: Tensor, __: Tensor, query: Tensor, key: Tensor) -> Tensor:
            return (key <= own[query]) & (own[query] < end[key]) & (place[key] >= floor[query])

        partly, wholly = self._listed(some & ~every), self._listed(every)
        return BlockMask.from_kv_blocks(*partly, *wholly, BLOCK, sees, (len(nodes), len(ends)))

    def _listed(self, blocks: np.ndarray) -> tuple[Tensor, Tensor]:
        """For each block of queries: how many blocks of keys, and which."""
        order = np.argsort(~blocks, axis=1, stable=True)
        return self._tensor(blocks.sum(1))[None, None], self._tensor(order)[None, None]

    def _tensor(self, array: np.ndarray) -> Tensor:
        return torch.tensor(array, dtype=torch.int32, device=self._device)


def _padding(length: int) -> int:
    """To two whole blocks or more, since a ragged end or a single block would each be compiled apart."""
    return max(-length % BLOCK, 2 * BLOCK - length)
