"""The `sample` proposer, and what every proposer does with log-probabilities first."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from rlsys.errors import RunError
from rlsys.rollout.proposers.params import SamplingParams


def require_finite(logprobs: np.ndarray) -> None:
    """Raises RunError if any of `logprobs` is NaN."""
    if np.isnan(logprobs).any():
        raise RunError("the policy's logits are not finite; if training diverged, lower optimizer.lr")


def ban(logprobs: Tensor, banned: Sequence[Sequence[int]]) -> None:
    """Sets each row's `banned` classes in `logprobs` [rows, factors, classes] to minus infinity, and no others."""
    if places := [(row, token) for row, tokens in enumerate(banned) for token in tokens]:
        rows, tokens = torch.tensor(places, device=logprobs.device).T
        logprobs[rows, :, tokens] = -torch.inf


def sample(logprobs: Tensor, streams: Sequence[np.random.Generator], params: SamplingParams) -> Tensor:
    """Returns a class for each factor of `logprobs` [rows, factors, classes]. Each row draws from its own stream."""
    if not params.temperature:
        return logprobs.argmax(-1)
    uniforms = np.concatenate([stream.random(logprobs.shape[1], np.float32) for stream in streams])
    drawn = draw(logprobs.flatten(0, 1), torch.from_numpy(uniforms).to(logprobs.device), params.top_p, params.top_k)
    return drawn.view(logprobs.shape[:2])


def draw(logits: Tensor, uniforms: Tensor, top_p: float = 1.0, top_k: int | None = None) -> Tensor:
    """Returns one class for each row of `logits` [rows, classes], by inverse CDF of `uniforms` [rows] in [0, 1)."""
    classes = None
    if top_k is not None or top_p < 1:
        logits, classes = logits.topk(min(top_k or logits.shape[-1], logits.shape[-1]))
    cdf = logits.softmax(-1).cumsum_(-1)
    mass = cdf[:, -1:]
    if top_p < 1:
        mass = cdf.gather(-1, (cdf < top_p * mass).sum(-1, keepdim=True))
    # Strictly below the mass, so that rounding cannot reach a class that was cut off.
    target = torch.minimum(uniforms[:, None] * mass, torch.nextafter(mass, torch.zeros_like(mass)))
    chosen = torch.searchsorted(cdf, target, right=True).clamp_(max=cdf.shape[-1] - 1)
    return (chosen if classes is None else classes.gather(-1, chosen))[:, 0]
