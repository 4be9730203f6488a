"""What a step's logits say: the choice's log-probability, the entropy, and the divergence from a reference."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from rlsys.objectives.common import MAX_LOG_RATIO, bounded_exp, precise, require, require_choice, require_shape

FULL_DIVERGENCES = ("jsd", "reverse_kl", "forward_kl")  # the reverse KL is KL(policy, reference)
SAMPLED_DIVERGENCES = ("k1", "k2", "k3")

# Floors that keep an impossible class from giving 0/0 or 0 x infinity.
_LOG_FLOOR = -1e4
_FLOOR = 1e-30


@dataclass(frozen=True)
class StepScores:
    """The current policy's scores of some steps. All are [steps, factors] and carry gradients.

    A step is one decision, and a factor is one categorical choice in it. A token is a step with one factor.
    """

    logprobs: Tensor
    divergence: Tensor | None = None
    entropy: Tensor | None = None


def score_logits(
    logits: Tensor,  # [steps, factors, classes], already divided by the temperature
    choices: Tensor,  # [steps, factors]
    *,
    reference_logits: Tensor | None = None,
    divergence: str = "jsd",
    entropy: bool = False,
) -> StepScores:
    """Returns the choices' log-probabilities, and if asked the entropy and the divergence over all classes.

    The divergence needs `reference_logits`, which get no gradient.
    """
    require(logits.dim() == 3, "logits", "[steps, factors, classes]", list(logits.shape))
    require_shape(logits.shape[:2], choices=choices)
    require_shape(logits.shape, reference_logits=reference_logits)
    logits = precise(logits)
    if reference_logits is not None:
        require_choice("divergence", divergence, FULL_DIVERGENCES)
        reference_logits = reference_logits.detach().to(logits.dtype)
    return StepScores(*_Scores.apply(logits, choices.long(), reference_logits, divergence, entropy))


def sampled_divergence(logprobs: Tensor, reference_logprobs: Tensor, divergence: str = "k3") -> Tensor:
    """Returns an estimate of KL(policy, reference) from the chosen classes alone, shaped like `logprobs`.

    The gradient of `k1` is that of the KL which it estimates: k1 times the gradient of `logprobs`.
    """
    require_choice("divergence", divergence, SAMPLED_DIVERGENCES)
    require_shape(logprobs.shape, reference_logprobs=reference_logprobs)
    gap = precise(reference_logprobs.detach()) - precise(logprobs)
    if divergence == "k1":
        # The gradient of -gap averages 0, and would not restrain the policy. The multiplier is 1, but has a gradient.
        return -gap.detach() * (1 - (gap - gap.detach()))
    if divergence == "k2":
        return gap.square() / 2
    assert divergence == "k3"
    # Past the bound only the linear term would have a gradient, and it points away from the reference.
    gap = gap.clamp(max=MAX_LOG_RATIO)
    return bounded_exp(gap) - gap - 1


class _Scores(torch.autograd.Function):
    """Forms the logits' gradient directly, in a third of the passes over the classes that autograd would make.

    For any f(p) with p = softmax(z), df/dz = u - p sum(u), where u = p df/dp is the "pull" of f. Adding a
    multiple of p to u leaves df/dz the same, so each pull is computed in whichever such form is simplest.
    """

    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, choices: Tensor, reference: Tensor | None, kind: str, with_entropy: bool
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        log_p = logits.log_softmax(-1).clamp_(min=_LOG_FLOOR)
        p = logits.softmax(-1)  # compiled, the two share their exponentials
        divergence = entropy = divergence_pull = entropy_pull = None
        if reference is not None:
            divergence, divergence_pull = _divergence(kind, p, log_p, reference)
        if with_entropy:
            entropy_pull = (p * log_p).neg_()
            entropy = entropy_pull.sum(-1)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(p, choices, divergence_pull, entropy_pull)
        return log_p.gather(-1, choices[..., None])[..., 0], divergence, entropy

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, logprob_grad: Tensor | None, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        p, choices, *pulls = ctx.saved_tensors
        terms = [pull * grad[..., None] for pull, grad in zip(pulls, grads, strict=True) if grad is not None]
        total = sum(terms[1:], terms[0]) if terms else torch.zeros_like(p)
        if logprob_grad is not None:
            total.scatter_add_(-1, choices[..., None], logprob_grad[..., None])
        return total.addcmul_(p, total.sum(-1, keepdim=True), value=-1), None, None, None, None


def _divergence(kind: str, p: Tensor, log_p: Tensor, reference: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the divergence from the `reference` logits and its pull, both exactly 0 for equal distributions."""
    if kind == "reverse_kl":
        log_q = reference.log_softmax(-1).clamp_(min=_LOG_FLOOR)
        pull = log_q.neg_().add_(log_p).mul_(p)
        value = pull.sum(-1)
    elif kind == "forward_kl":
        log_q = reference.log_softmax(-1).clamp_(min=_LOG_FLOOR)
        q = reference.softmax(-1)
        value = log_q.sub_(log_p).mul_(q).sum(-1)
        pull = q.neg_().add_(p)
    else:
        assert kind == "jsd"
        p = p.clamp(min=_FLOOR)
        q = reference.softmax(-1).clamp_(min=_FLOOR)
        mean = torch.lerp(p, q, 0.5)
        pull = (p / mean).log_().mul_(p).mul_(0.5)
        value = pull.sum(-1) + torch.div(q, mean, out=mean).log_().mul_(q).sum(-1) / 2
    # Not in place: compiled by torch 2.11, an output that an in-place operation gave has a gradient of 0.
    return value.clamp(min=0), pull
