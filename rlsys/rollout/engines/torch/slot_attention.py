"""A decoding step's attention in one compiled kernel for the CPU, which reads keys and values where they lie.

It spares the copies and the twenty small operations of `PagedAttention`, which serves all that this kernel does not.
"""

import numpy as np
import torch
from torch import Tensor

from rlsys.model.compiling import cpu_kernel
from rlsys.model.tree.attention import LayerRule

_KERNEL_ARGUMENTS = (
    *["const float*"] * 3,
    "const int32_t*",
    "const int64_t*",
    "float*",
    *["long"] * 5,
    "float",
    "long",
)


class SlotAttention:
    """Attention for a decoding step of rows that hold the first `lengths` [rows] of their `slots` [rows, capacity]."""

    def __init__(self, slots: np.ndarray, lengths: np.ndarray) -> None:
        self._slots = torch.from_numpy(np.ascontiguousarray(slots, np.int32))
        self._lengths = torch.from_numpy(np.ascontiguousarray(lengths, np.int64))

    def attend(self, query: Tensor, pools: list[Tensor], rule: LayerRule) -> Tensor:
        """Returns [rows, heads, size] for `query` [heads, rows, size], from a layer's `pools` of keys and values.

        All are in float32, and the layer must be one that `fits_our_kernels`.
        """
        assert query.dtype == pools[0].dtype == pools[1].dtype == torch.float32  # the kernel checks nothing
        heads, rows, size = query.shape
        key_heads = pools[0].shape[1]
        capacity = self._slots.shape[1]
        query = query.transpose(0, 1).contiguous()
        result = query.new_empty(query.shape)
        sizes = (rows, key_heads, heads // key_heads, capacity, rule.window or capacity)
        kernel = cpu_kernel(("slot_attention.cpp",), _KERNEL_ARGUMENTS, SIZE=size)
        kernel(query, *pools, self._slots, self._lengths, result, *sizes, float(rule.scale), torch.get_num_threads())
        return result
