"""Attention on a prefix tree in one FlexAttention kernel, which skips the blocks that no query sees.

It is the path of a GPU, where blockwise attention launches several kernels for each block of each layer. Its gain has
not been measured: `python -m benchmarks.gpu` times the two side by side.
"""

from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention

from rlsys.model.compiling import compiled
from rlsys.model.tree.attention import CAUSAL, LayerRule, TwoWayImages, with_sinks
from rlsys.model.tree.blockwise_attention import TreeAttention
from rlsys.model.tree.prefix_tree import PrefixTree

BLOCK = 128
_SMALLEST_HEAD = 16  # that the kernel takes
_SMALLEST_TILE = 16


class FusedTreeAttention:
    """The `Attention` of a prefix tree, in one compiled kernel. With `nodes` (rising), only those have queries."""

    def __init__(
        self, tree: PrefixTree, device: torch.device, nodes: np.ndarray | None = None, images: TwoWayImages = CAUSAL
    ) -> None:
        self._tree = tree
        self._images = images
        self._device = device
        self._nodes = np.arange(len(tree)) if nodes is None else nodes
        self._masks: dict[int | None, BlockMask] = {}
        self._unfused = TreeAttention(tree, device, nodes, images)

    def attend(self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, rule: LayerRule) -> Tensor:
        value_size = value.shape[-1]
        options = kernel_options(max(key.shape[-1], value_size), query.dtype, shared_memory(self._device))
        if options is None:
            return self._unfused.attend(layer, query, key, value, rule)
        query, key, value = map(_kernel_input, (query, key, value))
        cap = rule.softcap
        capped = None if cap is None else lambda score, *_: (score / cap).tanh() * cap
        kernel = partial(compiled(flex_attention, all_sizes_vary=True), enable_gqa=True, kernel_options=options)
        arguments = (query, key, value, capped, self.mask(rule.window), rule.scale)
        if rule.sinks is None:
            output = kernel(*arguments)
        else:
            output, extra = kernel(*arguments, return_aux=AuxRequest(lse=True))
            output = with_sinks(output, extra.lse, rule.sinks)
        return output[0, :, : len(self._nodes), :value_size].transpose(0, 1)

    def mask(self, window: int | None) -> BlockMask:
        """Returns FlexAttention's block mask, for layers with this sliding window or with none."""
        if window not in self._masks:
            self._masks[window] = self._build_mask(window)
        return self._masks[window]

    def _build_mask(self, window: int | None) -> BlockMask:
        """Builds the mask from the bounds of each block, so that nothing has the size of queries x keys."""
        tree = self._tree
        # A padding query repeats the last one, and a padding key has no descendants.
        nodes = np.pad(self._nodes, (0, _padding(len(self._nodes))), "edge")
        ends, depths = (np.pad(part, (0, _padding(len(tree)))) for part in (tree.ends, tree.positions))
        shallowest = np.zeros_like(nodes) if window is None else depths[nodes] - window + 1
        last_seen = tree.last_seen(two_way=self._images.at(window))[nodes]

        first_query, last_query = _block_bounds(nodes[:, None])
        _, max_last_seen = _block_bounds(last_seen[:, None])
        min_shallowest, max_shallowest = _block_bounds(shallowest[:, None])
        first_key, last_key = _block_bounds(np.arange(len(ends)))
        min_end, max_end = _block_bounds(ends)
        min_depth, max_depth = _block_bounds(depths)
        # Both are [blocks of queries, blocks of keys].
        some = (first_key <= max_last_seen) & (first_query < max_end) & (max_depth >= min_shallowest)
        every = (last_key <= first_query) & (last_query < min_end) & (min_depth >= max_shallowest)
        node, last, floor, end, depth = map(self._tensor, (nodes, last_seen, shallowest, ends, depths))

        def sees(_: Tensor, __: Tensor, query: Tensor, key: Tensor) -> Tensor:
            return (key <= last[query]) & (node[query] < end[key]) & (depth[key] >= floor[query])

        partly = self._key_blocks(some & ~every)
        wholly = self._key_blocks(every)
        return BlockMask.from_kv_blocks(*partly, *wholly, BLOCK, sees, (len(nodes), len(ends)))

    def _key_blocks(self, blocks: np.ndarray) -> tuple[Tensor, Tensor]:
        """Returns for each block of queries how many blocks of keys are true in `blocks`, and which."""
        order = np.argsort(~blocks, axis=1, stable=True)
        return self._tensor(blocks.sum(1))[None, None], self._tensor(order)[None, None]

    def _tensor(self, array: np.ndarray) -> Tensor:
        return torch.tensor(array, dtype=torch.int32, device=self._device)


def kernel_options(head_size: int, dtype: torch.dtype, shared_bytes: int | None) -> dict[str, int] | None:
    """Returns FlexAttention's options for tiles that fit in `shared_bytes`, or None if not even the smallest do.

    torch chooses tiles without regard to shared memory. Its choice fits every GPU only for 16-bit heads of up to 128:
    for Gemma's 256 it asks an L4 or A10 for 149 KiB of their 99, and Triton refuses to launch the kernel.
    """
    if shared_bytes is None or (dtype.itemsize == 2 and head_size <= 128):
        return {}
    row_bytes = dtype.itemsize << (head_size - 1).bit_length()  # the kernel rounds a head up to a power of two
    # The backward kernel holds a little over 4 tiles, and either kernel up to 6, by the GPU's generation.
    if 4 * _SMALLEST_TILE * row_bytes >= shared_bytes:
        return None
    tile = next((rows for rows in (64, 32) if 6 * rows * row_bytes <= shared_bytes), _SMALLEST_TILE)
    options = {"fwd_BLOCK_M": tile, "fwd_BLOCK_N": tile, "fwd_num_stages": 2, "fwd_num_warps": 4}
    if dtype.itemsize == 2:  # in float32 torch already takes the smallest tiles
        options |= {f"bwd_BLOCK_{axis}": tile for axis in ("M1", "N1", "M2", "N2")} | {"bwd_num_stages": 1}
    return options


@cache
def shared_memory(device: torch.device) -> int | None:
    """Returns the bytes of shared memory that one thread block may use on an NVIDIA GPU, and None elsewhere."""
    if device.type != "cuda" or torch.version.hip:
        return None
    properties: Any = torch.cuda.get_device_properties(device)  # torch's type stub lacks this field
    return properties.shared_memory_per_block_optin


def _block_bounds(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the least and the greatest value in each block along the first axis."""
    blocks = values.reshape(-1, BLOCK, *values.shape[1:])
    return blocks.min(1), blocks.max(1)


def _kernel_input(part: Tensor) -> Tensor:
    """Returns [heads, tokens, size] as a padded [1, heads, tokens, size]."""
    padded = nn.functional.pad(part[None], (0, max(0, _SMALLEST_HEAD - part.shape[-1]), 0, _padding(part.shape[1])))
    # A view, or the model's strides where nothing was added, would have further kernels compiled.
    batch = padded.contiguous()
    torch._dynamo.mark_static(batch, [1, 3])  # the kernel is built for one number and size of heads
    return batch


def _padding(length: int) -> int:
    """Returns the padding to two whole blocks or more. A ragged end or a single block would each compile anew."""
    return max(-length % BLOCK, 2 * BLOCK - length)
