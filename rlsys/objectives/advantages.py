"""Advantages. A group advantage maps the rewards [trajectories] of one group to float64 of the same shape."""

import torch
from torch import Tensor

from rlsys.objectives.common import require, require_shape

_EPSILON = 1e-6


def group_centered(rewards: Tensor) -> Tensor:
    """Returns each reward minus the group's mean. Equal rewards give exactly 0."""
    require(rewards.dim() == 1, "rewards", "one group, [trajectories]", list(rewards.shape))
    require(bool(rewards.isfinite().all()), "rewards", "finite", rewards)
    shifted = rewards.double() - rewards[:1].double()
    return shifted - shifted.mean()


def group_normalized(rewards: Tensor) -> Tensor:
    """Returns GRPO's advantages: centred rewards over their sample standard deviation, or 0 without any spread."""
    centered = group_centered(rewards)
    if len(centered) < 2 or (deviation := centered.std()) <= _EPSILON:
        return torch.zeros_like(centered)
    return centered / (deviation + _EPSILON)


def batch_standardized(advantages: Tensor) -> Tensor:
    """Returns a whole batch's advantages with a mean of 0 and a sample standard deviation of 1, or else all 0."""
    if len(advantages) < 2 or (deviation := advantages.std()) <= _EPSILON:
        return torch.zeros_like(advantages)
    mean = advantages.mean()
    # Centred groups have a mean of 0 but for rounding, which must not give a tied group a gradient.
    return (advantages - (mean if mean.abs() > 1e-12 * deviation else 0)) / (deviation + _EPSILON)


def leave_one_out(rewards: Tensor) -> Tensor:
    """Returns RLOO's advantages: each reward minus the mean of the others. With no others it is 0."""
    return group_centered(rewards) * len(rewards) / max(len(rewards) - 1, 1)


def group_balanced(rewards: Tensor, generator: torch.Generator | None = None) -> Tensor:
    """Returns RED-Drop's advantages, which balance the rewards below the mean against the others.

    Where those below are the majority, a random surplus of them gets 0, and the remaining rewards are centred again.
    """
    centered = group_centered(rewards)
    # A reward that equals the mean must not fall below it by rounding.
    below = torch.nonzero(centered < -1e-12 * rewards.abs().sum())[:, 0]
    surplus = max(0, 2 * len(below) - len(rewards))
    kept = torch.ones_like(centered, dtype=torch.bool)
    kept[below[torch.randperm(len(below), generator=generator)[:surplus]]] = False
    return torch.zeros_like(centered).masked_scatter(kept, group_centered(rewards[kept]))


def gae(rewards: Tensor, values: Tensor, *, gamma: float = 1.0, gae_lambda: float = 0.95) -> tuple[Tensor, Tensor]:
    """Returns generalised advantages and returns for one trajectory, all [steps]. The value after its end is 0."""
    require(0 <= gamma <= 1, "gamma", "from 0 to 1", gamma)
    require(0 <= gae_lambda <= 1, "gae_lambda", "from 0 to 1", gae_lambda)
    require_shape([len(rewards)], rewards=rewards, values=values)
    values = values.detach().double()
    next_values = torch.cat([values[1:], values.new_zeros(1)])[: len(values)]
    advantage = 0.0
    backwards = []
    for td_error in reversed((rewards.double() + gamma * next_values - values).tolist()):
        advantage = td_error + gamma * gae_lambda * advantage
        backwards.append(advantage)
    advantages = values.new_tensor(backwards[::-1])
    return advantages, advantages + values
