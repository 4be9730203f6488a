"""Heads, and scoring through one a few rows at a time, so that memory does not grow with the batch."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from rlsys.model.products import add_product, linear

# Logits in one chunk: enough rows for an efficient matrix product.
CHUNK_ELEMENTS = {"cpu": 1 << 24, "cuda": 1 << 26}

# From some rows and their logits [rows, factors, classes] to those rows' share of the loss.
ChunkLoss = Callable[[slice, Tensor], Tensor]


@dataclass(frozen=True)
class Head:
    """Hidden states to logits: softcap(scale x (W h + b)) / temperature, cut into factors."""

    weight: Tensor  # [factors x classes, width]
    bias: Tensor | None = None
    factors: int = 1
    scale: float = 1.0
    softcap: float | None = None
    temperature: float = 1.0

    def logits(self, hidden: Tensor) -> Tensor:
        """Returns the logits [rows, factors, classes] of `hidden` [rows, width], in float32 at least."""
        return self.finish(linear(hidden.to(self.weight), self.weight, self.bias))

    def finish(self, projected: Tensor) -> Tensor:
        """Returns the logits for `projected`, which is W h + b."""
        logits = projected.to(torch.promote_types(projected.dtype, torch.float32))
        if self.softcap is not None:
            logits = (logits * (self.scale / self.softcap)).tanh() * (self.softcap / self.temperature)
        elif self.scale != self.temperature:
            logits = logits * (self.scale / self.temperature)
        return logits.unflatten(-1, (self.factors, -1))

    def chunks(self, rows: int) -> Iterator[slice]:
        """Yields slices that cover `rows` rows, each with about CHUNK_ELEMENTS logits."""
        size = max(1, CHUNK_ELEMENTS[self.weight.device.type] // len(self.weight))
        return (slice(start, start + size) for start in range(0, rows, size))

    def logprobs(self, hidden: Tensor, choices: Tensor) -> Tensor:
        """Returns the log-probabilities of `choices` [rows, factors], without gradient."""
        result = hidden.new_empty(choices.shape, dtype=torch.promote_types(hidden.dtype, torch.float32))
        with torch.no_grad():
            for rows in self.chunks(len(hidden)):
                result[rows] = self.logits(hidden[rows]).log_softmax(-1).gather(-1, choices[rows, :, None])[..., 0]
        return result

    def loss(self, hidden: Tensor, chunk_loss: ChunkLoss) -> Tensor:
        """Returns the sum of `chunk_loss` over chunks of `hidden`, with gradients for `hidden` and the head alone."""
        return _ChunkedLoss.apply(hidden, self.weight, self.bias, self, chunk_loss)

    def first(self, classes: int) -> "Head":
        """Returns this head, which has one factor, with only its first `classes`."""
        return replace(self, weight=self.weight[:classes], bias=None if self.bias is None else self.bias[:classes])

    def to(self, device: torch.device) -> "Head":
        """Returns this head with its tensors on `device`."""
        return replace(self, weight=self.weight.to(device), bias=None if self.bias is None else self.bias.to(device))


class _ChunkedLoss(torch.autograd.Function):
    """Takes each chunk's gradient while its logits exist, so they are neither kept nor computed twice."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, head: Head, chunk_loss: ChunkLoss
    ) -> Tensor:
        wide = torch.promote_types(weight.dtype, torch.float32)
        total = hidden.new_zeros((), dtype=wide)
        hidden_grad = torch.empty_like(hidden)
        weight_grad = torch.zeros_like(weight, dtype=wide) if weight.requires_grad else None
        bias_grad = torch.zeros_like(bias, dtype=wide) if bias is not None and bias.requires_grad else None
        for rows in head.chunks(len(hidden)):
            projected = linear(hidden[rows], weight, bias).requires_grad_()
            with torch.enable_grad():
                loss = chunk_loss(rows, head.finish(projected))
            (grad,) = torch.autograd.grad(loss, projected)
            total += loss
            hidden_grad[rows] = linear(grad, weight.T)
            if weight_grad is not None:
                add_product(weight_grad, grad.T, hidden[rows])
            if bias_grad is not None:
                bias_grad += grad.sum(0, dtype=wide)
        ctx.grads = (hidden_grad, weight_grad, bias_grad)
        ctx.dtype = weight.dtype
        return total

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        grads = ctx.grads
        del ctx.grads  # scaled in place below, so a second backward pass must fail
        return *(None if grad is None else grad.mul_(scale).to(ctx.dtype) for grad in grads), None, None
