"""Weights as buckets of named arrays: the form in which they are published and stored."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from rlsys.errors import InputError, RunError
from rlsys.model.changes import Change
from rlsys.utils.tensors import to_tensor

BUCKET_BYTES = 256 << 20

Bucket = dict[str, np.ndarray]
Delivered = Mapping[str, np.ndarray | Change]  # a bucket as an engine gets it: whole, or as changes to what it holds

B = TypeVar("B", bound=Delivered)


def plan_buckets(sizes: Mapping[str, int]) -> list[list[str]]:
    """Returns the names, in order, in buckets of at most BUCKET_BYTES by their `sizes`. A larger tensor goes alone."""
    buckets: list[list[str]] = []
    used = 0
    for name, size in sizes.items():
        if not buckets or used + size > BUCKET_BYTES:
            buckets.append([])
            used = 0
        buckets[-1].append(name)
        used += size
    return buckets


def load_extra_weights(module: nn.Module, file: Path, keys: str, *, trained: bool) -> None:
    """Loads a `module` that rlsys adds to a model from `file`, which may be absent unless the model is `trained`.

    Raises InputError if it does not fit. The message names `keys`, the settings that decide the module's shape.
    """
    if not file.exists():
        if trained:
            raise InputError(f"model.path: {file} is missing")
        return
    try:
        module.load_state_dict(load_file(file))
    except (SafetensorError, RuntimeError) as error:
        cause = " ".join(str(error).split())[:200]
        raise InputError(f"model.path: {file} is damaged, or does not fit {keys}: {cause}") from None


def checked_tensors(parameters: Mapping[str, Tensor], buckets: Iterable[Bucket]) -> Iterator[dict[str, Tensor]]:
    """Yields the buckets as tensors. Raises RunError unless they hold each of `parameters` once, and nothing else."""
    for bucket in _checked(parameters, buckets):
        yield {name: to_tensor(array) for name, array in bucket.items()}


@torch.no_grad()
def load_buckets(parameters: Mapping[str, Tensor], buckets: Iterable[Delivered]) -> None:
    """Puts the buckets into `parameters` in place, so tied weights stay tied. Raises RunError unless they fit."""
    for bucket in _checked(parameters, buckets):
        for name, part in bucket.items():
            if isinstance(part, Change):
                part.apply(parameters[name], name)
            else:
                parameters[name].copy_(to_tensor(part))


def _checked(parameters: Mapping[str, Tensor], buckets: Iterable[B]) -> Iterator[B]:
    missing = dict(parameters)
    for bucket in buckets:
        for name, part in bucket.items():
            if name not in missing or missing.pop(name).shape != part.shape:
                raise RunError(f"the weights hold {name} {list(part.shape)}, which the model does not have")
        yield bucket
    if missing:
        raise RunError(f"the weights lack {len(missing)} of the model's parameters, such as {next(iter(missing))}")
