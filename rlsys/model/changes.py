"""The changes from one version of the weights to the next. In bf16 at RL's learning rates, few values change."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from rlsys.errors import WrongBase
from rlsys.utils.tensors import to_tensor

_MOST_SHARE = 0.5  # of a bucket's bytes; larger changes gain too little over the bucket
_BLOCK_WORDS = 64  # of 8 bytes, which a checksum sums before it weighs them by their place


@dataclass(frozen=True)
class Change:
    """What turns a tensor into its next version."""

    shape: tuple[int, ...]
    indices: np.ndarray  # [changed], int32, into the flat tensor
    values: np.ndarray  # [changed]
    checksum: int  # of the whole new tensor

    @property
    def nbytes(self) -> int:
        return self.indices.nbytes + self.values.nbytes

    def apply(self, tensor: Tensor, name: str) -> None:
        """Changes `tensor` in place. Raises WrongBase, with its `name`, unless it then is the new version."""
        values = to_tensor(self.values)
        tensor.view(-1)[to_tensor(self.indices).to(tensor.device)] = values.to(tensor)
        if checksum(tensor.to(values.dtype)) != self.checksum:
            raise WrongBase(f"held another {name} than the one whose changes it got")


class ChangeTracker:
    """Keeps a copy of each tensor that it has last seen."""

    def __init__(self) -> None:
        self._last: dict[str, np.ndarray] = {}  # flat

    def changes(self, bucket: Mapping[str, np.ndarray]) -> dict[str, Change] | None:
        """Returns how a bucket differs from its last version, or None if it is new or much of it has changed."""
        room = _MOST_SHARE * sum(array.nbytes for array in bucket.values())
        changes = {}
        for name, array in bucket.items():
            flat = array.reshape(-1)
            last = self._last.get(name)
            if last is not None and len(flat) < 2**31:
                # As bits, since 0 equals -0, and NaN nothing.
                differs = flat.view(f"i{flat.itemsize}") != last.view(f"i{flat.itemsize}")
                room -= np.count_nonzero(differs) * (4 + flat.itemsize)
                if room >= 0:
                    indices = np.flatnonzero(differs)
                    last[indices] = values = flat[indices]
                    changes[name] = Change(array.shape, indices.astype(np.int32), values, checksum(to_tensor(array)))
                    continue
            self._last[name] = flat.copy()
        return changes if len(changes) == len(bucket) else None


def checksum(tensor: Tensor) -> int:
    """Returns a number that depends on every bit of a tensor. It is the same on any device, and quick."""
    octets = tensor.detach().reshape(-1).view(torch.uint8)
    padding = -len(octets) % (8 * _BLOCK_WORDS)
    if padding or octets.storage_offset() % 8:
        octets = nn.functional.pad(octets, (0, padding)).clone()
    sums = octets.view(torch.int64).view(-1, _BLOCK_WORDS).sum(1)  # all modulo 2 ** 64
    return int((sums * torch.arange(1, 2 * len(sums), 2, device=sums.device)).sum())
