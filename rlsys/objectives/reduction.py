"""From steps to a batch. Weights are fixed before a batch is split, so no split can change the loss."""

import torch
from torch import Tensor

from rlsys.objectives.common import require, require_choice, require_shape


def step_weights(counts: Tensor, reduction: str = "trajectory", *, max_steps: int | None = None) -> Tensor:
    """The weight in the loss of one step of each trajectory, from the step counts [trajectories] of the whole batch.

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
    """The mean of `values` [steps] over each trajectory's steps, without gradient. `owners` [steps] says whose each is.

    GSPO's log-ratio is this mean of each step's mean log-ratio.
    """
    require_shape([len(owners)], values=values, owners=owners)
    sums = values.new_zeros(trajectories).index_add_(0, owners, values.detach())
    return sums / torch.bincount(owners, minlength=trajectories).clamp(min=1)
