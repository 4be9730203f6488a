"""A prefix that one pass computes, and several later passes continue.

They read detached copies of its keys, values and states, on which their gradients add up. The prefix's own backward
pass comes after all of theirs, and takes that sum back through it once.
"""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn


@dataclass(eq=False)
class KeptPrefix:
    """What a pass over an unbranched prefix has left, up to position `stop`. It is empty before and after."""

    stop: int
    shift: int = 0  # as `Policy.shift` gives it, for this pass's tokens
    tensors: dict[nn.Module, list[Tensor]] = field(default_factory=dict)  # a layer's keys and values, or its last state


@dataclass(frozen=True)
class Link:
    """How a pass hangs together with others: the prefixes that it continues, and where it keeps its own tokens."""

    before: tuple[KeptPrefix, ...] = ()
    kept: KeptPrefix | None = None

    @property
    def start(self) -> int:
        """The number of nodes at the start of the pass's tree that it does not compute."""
        return self.before[-1].stop if self.before else 0

    def release(self) -> None:
        """Frees what the pass has kept."""
        if self.kept:
            self.kept.tensors = {}


class LinkMemory:
    """The `Memory` of one forward pass with this `link`."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._made: dict[nn.Module, list[Tensor]] = {}
        self._is_recording = link.kept is not None

    def exchange(self, layer: nn.Module, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        if self._is_recording:
            self._made[layer] = [key, value]
        if not self._link.before:
            return key, value
        keys, values = zip(*(prefix.tensors[layer] for prefix in self._link.before), (key, value), strict=True)
        return torch.cat([part.to(key.dtype) for part in keys], 1), torch.cat(
            [part.to(key.dtype) for part in values], 1
        )

    def state_after(self, layer: nn.Module, node: int) -> Tensor:
        return self._link.before[-1].tensors[layer][0]

    def keep_state(self, layer: nn.Module, node: int, state: Tensor) -> None:
        if self._is_recording:
            self._made[layer] = [state]

    def finish(self, hidden: Tensor) -> Tensor:
        """Fills `link.kept`. Returns the pass's `hidden` states, whose backward pass now takes up later gradients."""
        made, self._made = self._made, {}
        self._is_recording = False  # activation checkpointing runs the layers again
        if self._link.kept is None:
            return hidden
        self._link.kept.tensors = {layer: list(map(_detached, parts)) for layer, parts in made.items()}
        originals = [part for parts in made.values() for part in parts]
        return _TakeUpGradients.apply(hidden, self._link.kept, *originals) if hidden.requires_grad else hidden


def _detached(tensor: Tensor) -> Tensor:
    if not tensor.requires_grad:
        return tensor
    # Many passes add to its gradient, which bf16 would round away.
    return tensor.detach().to(torch.promote_types(tensor.dtype, torch.float32)).requires_grad_()


class _TakeUpGradients(torch.autograd.Function):
    """Passes `hidden` through, and gives each of the `originals` the gradient that its kept copy has by then."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, kept: KeptPrefix, *originals: Tensor) -> Tensor:
        ctx.kept = kept
        return hidden.view_as(hidden)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return grad, None, *(copy.grad for copies in ctx.kept.tensors.values() for copy in copies)
