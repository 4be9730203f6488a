"""The one loss path. The loss of a batch is the sum of the losses of its steps, taken in any pieces.

The steps' weights are fixed before a batch is split, so no split can change the loss.
"""

from dataclasses import dataclass, fields

import torch
from torch import Tensor

from rlsys.objectives.common import bounded_exp, precise, require, require_choice, require_shape
from rlsys.objectives.distributions import StepScores
from rlsys.objectives.statistics import Statistics
from rlsys.objectives.surrogates import Surrogate, SurrogateTerms, clipped
from rlsys.trajectory import TEXT


@dataclass(frozen=True)
class StepTargets:
    """What is fixed about some steps while they are trained. None of it gets a gradient."""

    advantages: Tensor  # [steps]
    weights: Tensor  # [steps], from `step_weights`
    old_logprobs: Tensor | None = None  # [steps, factors]; None: the weights have not moved, so the current ones
    sampler_logprobs: Tensor | None = None  # [steps, factors]
    trajectory_log_ratios: Tensor | None = None  # [steps]; if given, it stands in for each factor's log-ratio (GSPO)
    returns: Tensor | None = None  # [steps]
    old_values: Tensor | None = None  # [steps]
    trajectory_gaps: Tensor | None = None  # [steps]; if given, it stands in for each factor's old minus sampler's

    def select(self, rows: Tensor | slice) -> "StepTargets":
        """Returns the targets of the steps at `rows`."""
        parts = (getattr(self, spec.name) for spec in fields(self))
        return StepTargets(*(part if part is None else part[rows] for part in parts))  # type: ignore[arg-type]


@dataclass(frozen=True)
class Objective:
    """The loss: -surrogate + beta x divergence - entropy_coef x entropy, and for a critic value_coef x its loss.

    With `divergence_in_advantage`, which is for k1, beta x divergence is taken from each factor's advantage instead.
    """

    surrogate: Surrogate = clipped
    beta: float = 0.0
    entropy_coef: float = 0.0
    importance_cap: float | None = None
    value_coef: float = 0.5
    value_clip: float | None = None
    divergence_in_advantage: bool = False
    importance_band: tuple[float, float] | None = None  # in place of the cap: a weight outside it becomes 0

    def __post_init__(self) -> None:
        for name in ("beta", "entropy_coef", "value_coef"):
            require(getattr(self, name) >= 0, name, "at least 0", getattr(self, name))
        cap = self.importance_cap
        require(cap is None or cap >= 1, "importance_cap", "at least 1", cap)
        band = self.importance_band
        is_band = band is None or (cap is None and 0 <= band[0] <= 1 <= band[1])
        require(is_band, "importance_band", "a range that holds 1, and without importance_cap", band)
        require(self.value_clip is None or self.value_clip > 0, "value_clip", "above 0", self.value_clip)

    def policy_loss(
        self, scores: StepScores, targets: StepTargets, statistics: Statistics | None = None, kind: str = TEXT
    ) -> Tensor:
        """Returns these steps' share of the batch's loss. All are of one `kind`, which names their statistics."""
        statistics = Statistics() if statistics is None else statistics
        logprobs = precise(scores.logprobs)
        _check_shapes(scores, targets)
        weights = targets.weights.detach().to(logprobs.dtype)

        def reduce(per_factor: Tensor | None, name: str) -> Tensor:
            share = (_required(per_factor, name).mean(-1) * weights).sum()
            statistics.add(name, share)
            return share

        advantages = targets.advantages.detach().to(logprobs.dtype)[:, None].expand_as(logprobs)
        if self.beta and self.divergence_in_advantage:
            advantages = advantages - self.beta * _required(scores.divergence, "reference/divergence").detach()
        terms = self._surrogate_terms(logprobs, advantages, targets, statistics, kind)
        loss = -reduce(terms.value, "loss/surrogate")
        if terms.penalty is not None:
            loss = loss + reduce(terms.penalty, "loss/regularizer")
        if self.beta:
            divergence = reduce(scores.divergence, "reference/divergence")
            if not self.divergence_in_advantage:
                loss = loss + self.beta * divergence
        if self.entropy_coef:
            loss = loss - self.entropy_coef * reduce(scores.entropy, "policy/entropy")
        statistics.add("loss/total", loss)
        for name, part in (("surrogate", terms.value), ("divergence", scores.divergence), ("entropy", scores.entropy)):
            if part is not None:
                statistics.pool(f"{kind}/{name}", part)
        return loss

    def critic_loss(self, values: Tensor, targets: StepTargets, statistics: Statistics | None = None) -> Tensor:
        """Returns the share of the batch's loss that trains the critic's `values` [steps]."""
        if targets.returns is None or targets.old_values is None:
            raise ValueError("targets.returns and targets.old_values must be given to train a critic")
        require_shape(values.shape, weights=targets.weights)
        errors = value_loss(values, targets.old_values, targets.returns, value_clip=self.value_clip)
        share = (errors * targets.weights.detach().to(errors.dtype)).sum()
        if statistics is not None:
            statistics.add("loss/value", share)
            statistics.add("loss/total", self.value_coef * share)
        return self.value_coef * share

    def _surrogate_terms(
        self, logprobs: Tensor, advantages: Tensor, targets: StepTargets, statistics: Statistics, kind: str
    ) -> SurrogateTerms:
        current = logprobs.detach()
        old = current if targets.old_logprobs is None else targets.old_logprobs.detach().to(current.dtype)
        baseline = old
        if targets.trajectory_log_ratios is not None:
            # Every factor then has the trajectory's ratio, and the factors' gradients add up to that ratio's.
            baseline = current - targets.trajectory_log_ratios.detach().to(current.dtype)[:, None]
        terms = self.surrogate(logprobs, baseline, advantages)
        if isinstance(terms, Tensor):
            terms = SurrogateTerms(terms)
        require(isinstance(terms, SurrogateTerms), "a surrogate's result", "a tensor or SurrogateTerms", terms)
        require_shape(current.shape, **{f"the surrogate's {name}": part for name, part in terms._asdict().items()})

        statistics.add(f"{kind}/steps", len(current))
        statistics.pool(f"{kind}/ratio_mean", bounded_exp(current - baseline))
        if terms.clipped is not None:
            statistics.pool(f"{kind}/clip_fraction", terms.clipped)
        statistics.pool("policy/approx_kl", (old - current).mean(-1))
        if self.importance_cap is None and self.importance_band is None:
            return terms
        return terms._replace(value=terms.value * self._importance(old, targets, statistics))

    def _importance(self, old_logprobs: Tensor, targets: StepTargets, statistics: Statistics) -> Tensor:
        """Returns each factor's weight for the way from the sampler to the old policy."""
        if targets.sampler_logprobs is None:
            raise ValueError("targets.sampler_logprobs must be given with importance_cap or importance_band")
        gap = old_logprobs - targets.sampler_logprobs.detach()
        if targets.trajectory_gaps is not None:
            gap = targets.trajectory_gaps.detach().to(gap.dtype)[:, None].expand_as(gap)
        importance = bounded_exp(gap)
        if self.importance_band:
            low, high = self.importance_band
            is_masked = (importance < low) | (importance > high)
            statistics.pool("policy/importance_masked", is_masked)
            importance = importance.masked_fill(is_masked, 0)
        else:
            importance = importance.clamp(max=self.importance_cap)
        statistics.pool("policy/importance_weight", importance)
        return importance


def value_loss(values: Tensor, old_values: Tensor, returns: Tensor, *, value_clip: float | None = None) -> Tensor:
    """Returns half the squared error of each value; with `value_clip`, the larger of that and the clipped value's."""
    require_shape(values.shape, old_values=old_values, returns=returns)
    values = precise(values)
    old_values = old_values.detach().to(values.dtype)
    returns = returns.detach().to(values.dtype)
    errors = (values - returns).square()
    if value_clip is not None:
        bounded = values.clamp(old_values - value_clip, old_values + value_clip)
        errors = torch.maximum(errors, (bounded - returns).square())
    return errors / 2


def _required(per_factor: Tensor | None, name: str) -> Tensor:
    if per_factor is None:
        raise ValueError(f"this objective has a term for {name}, but the scores do not hold it")
    return per_factor


def _check_shapes(scores: StepScores, targets: StepTargets) -> None:
    shape = scores.logprobs.shape
    require(len(shape) == 2, "logprobs", "[steps, factors]", list(shape))
    require_shape(shape, divergence=scores.divergence, entropy=scores.entropy)
    require_shape(shape, old_logprobs=targets.old_logprobs, sampler_logprobs=targets.sampler_logprobs)
    require_shape(shape[:1], advantages=targets.advantages, weights=targets.weights)
    require_shape(
        shape[:1], trajectory_log_ratios=targets.trajectory_log_ratios, trajectory_gaps=targets.trajectory_gaps
    )


def step_weights(counts: Tensor, reduction: str = "trajectory", *, max_steps: int | None = None) -> Tensor:
    """Returns the loss weight of one step of each trajectory, from the whole batch's step counts [trajectories].

    `trajectory`: the mean over a trajectory's steps, then over trajectories; one with no steps still counts.
    `token`: the mean over all steps. `constant`: the sum over all steps, divided by trajectories x `max_steps`.
    """
    require_choice("reduction", reduction, ("trajectory", "token", "constant"))
    require(counts.dim() == 1 and len(counts) > 0, "counts", "[trajectories], at least one", list(counts.shape))
    counts = counts.double()
    if reduction == "trajectory":
        return 1 / (len(counts) * counts.clamp(min=1))
    if reduction == "token":
        return torch.ones_like(counts) / counts.sum().clamp(min=1)
    require(max_steps is not None and max_steps > 0, "max_steps", "above 0 for the constant reduction", max_steps)
    return torch.ones_like(counts) / len(counts) / (max_steps or 1)


def trajectory_means(values: Tensor, owners: Tensor, trajectories: int) -> Tensor:
    """Returns the mean of `values` [steps] over each trajectory's steps, without gradient.

    `owners` [steps] holds the index of each step's trajectory. GSPO's log-ratio is this mean of each step's mean
    log-ratio.
    """
    require_shape([len(owners)], values=values, owners=owners)
    sums = values.new_zeros(trajectories).index_add_(0, owners, values.detach())
    return sums / torch.bincount(owners, minlength=trajectories).clamp(min=1)
