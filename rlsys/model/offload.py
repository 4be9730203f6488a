"""Keeping a worker's tensors in main memory while a colocated role has its GPU.

`Module.to` moves only registered parameters and buffers, and leaves views of them behind. DeepSpeed's `offload_states`
serves only some stages and optimisers. Emptying each storage in place serves all, since every view of it stays valid.
"""

import gc
from collections.abc import Iterator
from logging import Logger
from types import FrameType, FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor

from rlsys.utils.tensors import local_device, release_memory

# Through these, an object refers to the whole process.
_NOT_SEARCHED = (type, ModuleType, FunctionType, FrameType, Logger)


class Offloaded:
    """Frees the GPU memory of every tensor that `holder` refers to, at any depth. Use none of them until `reload`.

    A tensor is not copied again if it is `unchanged_since` an earlier offload that has kept its copies.
    """

    def __init__(self, holder: object, unchanged_since: "Offloaded | None" = None) -> None:
        device = local_device()
        if device.type == "cuda":
            torch.cuda.synchronize(device)  # DeepSpeed also works on streams other than the current one
        kept = unchanged_since._copies if unchanged_since else {}
        self._copies: dict[torch.UntypedStorage, torch.UntypedStorage] = {}
        for storage in [tensor.untyped_storage() for tensor in _tensors(holder)]:
            # Tensors may share a storage, which is empty the second time.
            if storage.device == device and storage.resizable() and storage.nbytes():
                self._copies[storage] = kept[storage] if storage in kept else _copy_to_host(storage)
                storage.resize_(0)
        release_memory()

    def reload(self, *, keep_copies: bool = False) -> None:
        """Puts every tensor back on the GPU, and frees its copy in main memory unless it is to `keep_copies`."""
        for storage in list(self._copies):
            copy = self._copies[storage] if keep_copies else self._copies.pop(storage)
            storage.resize_(copy.nbytes()).copy_(copy)


def _copy_to_host(storage: torch.UntypedStorage) -> Any:
    copy = torch.empty(storage.nbytes(), dtype=torch.uint8, pin_memory=storage.device.type == "cuda")
    return copy.untyped_storage().copy_(storage)


def _tensors(holder: object) -> Iterator[Tensor]:
    """Yields the dense tensors that can be reached from `holder` through attributes, containers and gradients."""
    seen: dict[int, object] = {}  # holds each object, so that no id is used twice
    pending: list[Any] = [holder]
    while pending:
        item = pending.pop()
        if id(item) in seen or issubclass(type(item), _NOT_SEARCHED):
            continue
        seen[id(item)] = item
        pending.extend(filter(gc.is_tracked, gc.get_referents(item)))
        if issubclass(type(item), Tensor) and item.layout == torch.strided:
            yield item
            if item.is_leaf:
                pending.append(item.grad)
