"""Numerical rules and argument checks that all objectives share."""

from collections.abc import Collection, Sequence

import torch
from torch import Tensor

MAX_LOG_RATIO = 20.0


def precise(tensor: Tensor) -> Tensor:
    """Loss arithmetic is float32 at least."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def bounded_exp(log_ratio: Tensor) -> Tensor:
    return log_ratio.clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO).exp()


def require(valid: bool, name: str, rule: str, value: object) -> None:
    if not valid:
        raise ValueError(f"{name} must be {rule}, not {value!r}")


def require_choice(name: str, value: str, choices: Collection[str]) -> None:
    require(value in choices, name, f"one of {', '.join(choices)}", value)


def require_shape(shape: Sequence[int], **tensors: Tensor | None) -> None:
    """Broadcasting would turn a mismatch into a plausible, wrong loss."""
    for name, tensor in tensors.items():
        if tensor is not None and tensor.shape != tuple(shape):
            raise ValueError(f"the shape of {name} must be {list(shape)}, not {list(tensor.shape)}")
