"""Keeping a learner's tensors in main memory while another role has the card.

DeepSpeed's `offload_states` serves only some stages and optimisers. Emptying each storage in place serves all, since
every view of it stays valid.
"""

from collections.abc import Iterator
from dataclasses import is_dataclass
from typing import Any

import torch
from torch import Tensor


class Parked:
    def __init__(self, holder: Any, device: torch.device) -> None:
        """Takes all the tensors on `device` in `holder`, which may be lists and dicts of them."""
        storages = (tensor.untyped_storage() for tensor in _tensors(holder) if tensor.device == device)
        distinct = {storage.data_ptr(): storage for storage in storages if storage.resizable() and storage.nbytes()}
        self._copies = []
        for storage in distinct.values():
            copy = torch.empty(storage.nbytes(), dtype=torch.uint8, pin_memory=device.type == "cuda")
            self._copies.append((storage, copy.untyped_storage().copy_(storage)))
            storage.resize_(0)

    def bring_back(self) -> None:
        while self._copies:
            storage, copy = self._copies.pop()
            storage.resize_(copy.nbytes()).copy_(copy)


def _tensors(holder: Any) -> Iterator[Tensor]:
    if isinstance(holder, Tensor):
        yield holder
        yield from _tensors([getattr(holder, "ds_tensor", None), holder.grad if holder.is_leaf else None])
    elif is_dataclass(holder) and hasattr(holder, "buffer"):  # one of DeepSpeed's buckets
        yield from _tensors(holder.buffer)
    elif isinstance(holder, dict | list | tuple):
        for item in holder.values() if isinstance(holder, dict) else holder:
            yield from _tensors(item)
