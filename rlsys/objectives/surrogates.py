"""Surrogates: what each factor's log-probability is moved to maximise."""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from rlsys.objectives.common import bounded_exp, precise, require, require_choice, require_shape


class SurrogateTerms(NamedTuple):
    """A surrogate's result, each part [steps, factors]. The loss of a factor is `penalty - value`."""

    value: Tensor
    clipped: Tensor | None = None  # bool, for the statistics
    penalty: Tensor | None = None  # apart, because importance weights do not apply to it


class Surrogate(Protocol):
    """A function that returns the value to maximise for each factor. All arguments are [steps, factors].

    Steps arrive in pieces, so each factor's result may depend on that factor alone.
    """

    def __call__(self, logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, /) -> Tensor | SurrogateTerms: ...


def clipped(
    logprobs: Tensor,
    old_logprobs: Tensor,
    advantages: Tensor,
    *,
    clip_low: float = 0.2,
    clip_high: float = 0.2,
    dual_clip: float | None = None,
) -> SurrogateTerms:
    """Returns PPO's clipped surrogate, with a ratio and a clip for each factor."""
    require(0 <= clip_low < 1, "clip_low", "at least 0 and below 1", clip_low)
    require(clip_high >= 0, "clip_high", "at least 0", clip_high)
    require(dual_clip is None or dual_clip > 1, "dual_clip", "above 1", dual_clip)
    logprobs, old_logprobs, advantages = _prepare(logprobs, old_logprobs, advantages)
    ratio = bounded_exp(logprobs - old_logprobs)
    outside = (ratio < 1 - clip_low) | (ratio > 1 + clip_high)
    unclipped = ratio * advantages
    bounded = ratio.clamp(1 - clip_low, 1 + clip_high) * advantages
    value = torch.where(bounded < unclipped, bounded, unclipped)
    if dual_clip is not None:
        value = torch.where((advantages < 0) & (ratio > dual_clip), dual_clip * advantages, value)
    return SurrogateTerms(value, outside)


def cispo(logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, *, ratio_cap: float = 5.0) -> SurrogateTerms:
    """Returns REINFORCE's surrogate, weighted by the capped ratio (arXiv 2506.13585). No factor loses its gradient."""
    require(ratio_cap >= 1, "ratio_cap", "at least 1", ratio_cap)
    logprobs, old_logprobs, advantages = _prepare(logprobs, old_logprobs, advantages)
    ratio = bounded_exp(logprobs.detach() - old_logprobs)
    return SurrogateTerms(ratio.clamp(max=ratio_cap) * advantages * logprobs, ratio > ratio_cap)


def sapo(
    logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, *, tau_positive: float = 1.0, tau_negative: float = 1.05
) -> SurrogateTerms:
    """Returns SAPO's surrogate (arXiv 2511.20347), whose gradient fades smoothly as the ratio leaves 1."""
    for name, tau in (("tau_positive", tau_positive), ("tau_negative", tau_negative)):
        require(tau > 0, name, "above 0", tau)
    logprobs, old_logprobs, advantages = _prepare(logprobs, old_logprobs, advantages)
    taus = torch.full_like(advantages, tau_negative).masked_fill(advantages > 0, tau_positive)
    ratio = bounded_exp(logprobs - old_logprobs)
    return SurrogateTerms(4 / taus * torch.sigmoid(taus * (ratio - 1)) * advantages)


def rec(
    logprobs: Tensor,
    old_logprobs: Tensor,
    advantages: Tensor,
    *,
    clip_mode: str = "none",
    weight: str = "none",
    regularizer: str = "none",
    regularizer_coef: float = 0.0,
    temp: float = 1.0,
    epsilon_low: float = 0.2,
    epsilon_high: float = 0.2,
    epsilon_low_prime: float = 0.6,
    epsilon_high_prime: float = 2.0,
) -> SurrogateTerms:
    """Returns REINFORCE's surrogate with a clipping mask, a weight and a regulariser (arXiv 2509.24203).

    The ratio has no gradient.
    """
    require_choice("clip_mode", clip_mode, ("none", "one-side", "two-side", "ring"))
    require_choice("weight", weight, ("none", "importance_sampling", "advantage"))
    require_choice("regularizer", regularizer, ("none", "k2", "forward-kl"))
    require(regularizer_coef >= 0, "regularizer_coef", "at least 0", regularizer_coef)
    for name, low in (("epsilon_low", epsilon_low), ("epsilon_low_prime", epsilon_low_prime)):
        require(0 < low <= 1, name, "above 0 and at most 1", low)
    for name, positive in (("epsilon_high", epsilon_high), ("epsilon_high_prime", epsilon_high_prime), ("temp", temp)):
        require(positive > 0, name, "above 0", positive)
    logprobs, old_logprobs, advantages = _prepare(logprobs, old_logprobs, advantages)
    ratio = bounded_exp(logprobs.detach() - old_logprobs)

    gains = advantages >= 0
    loses = advantages <= 0
    not_low = ratio >= 1 - epsilon_low
    not_high = ratio <= 1 + epsilon_high
    far_behind = (gains & (ratio <= 1 - epsilon_low_prime)) | (loses & (ratio >= 1 + epsilon_high_prime))
    kept = {
        "none": torch.ones_like(gains),
        "one-side": (gains & not_high) | (loses & not_low),
        "two-side": not_low & not_high,
        "ring": (not_low & not_high) | far_behind,
    }[clip_mode]

    if weight != "none":
        advantages = advantages * (ratio if weight == "importance_sampling" else (advantages / temp).exp())
    penalty = None
    if regularizer != "none":
        penalty = regularizer_coef * ((logprobs - old_logprobs).square() if regularizer == "k2" else -logprobs)
    return SurrogateTerms(torch.where(kept, advantages, 0) * logprobs, ~kept, penalty)


def _prepare(logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    require_shape(logprobs.shape, old_logprobs=old_logprobs, advantages=advantages)
    logprobs = precise(logprobs)
    return logprobs, old_logprobs.detach().to(logprobs.dtype), advantages.detach().to(logprobs.dtype)
