"""Cutting a batch into updates, and each update into the shares of the ranks. Every rank gets the same answer."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from rlsys.learner.algorithm import Algorithm
from rlsys.trajectory import Group, Trajectory

Rewards = Sequence[float | None]  # None leaves a trajectory out


@dataclass(frozen=True)
class Example:
    """A scored trajectory."""

    slot: int  # its group's place in the batch
    member: int  # its place in the group
    trajectory: Trajectory
    reward: float
    advantage: float
    weight: float  # of each of its steps in the loss of its update


def plan_updates(
    algorithm: Algorithm, batch: int, groups: Sequence[Group], rewards: Sequence[Rewards]
) -> list[list[Example]]:
    """The examples of each mini-batch. Groups stay whole, so they still share their prompts."""
    updates = []
    for slots in np.array_split(np.arange(len(groups)), algorithm.config.mini_batches):
        found = []
        for slot in slots.tolist():
            scored = {member: reward for member, reward in enumerate(rewards[slot]) if reward is not None}
            advantages = algorithm.advantages(list(scored.values()), batch, slot)
            found += [
                (slot, member, groups[slot].trajectories[member], reward, advantage)
                for (member, reward), advantage in zip(scored.items(), advantages, strict=True)
            ]
        weights = algorithm.step_weights([trajectory.count() for _, _, trajectory, _, _ in found])
        updates.append([Example(*parts, weight) for parts, weight in zip(found, weights, strict=True)])
    return updates


def share_of(examples: Sequence[Example], rank: int, ranks: int) -> list[Example]:
    """A run of examples with about 1/ranks of the work. A run, so that few prompts are computed on two ranks."""
    sizes = np.bincount([example.slot for example in examples]) if examples else np.empty(0)
    # A trajectory pays for its own steps, and for its part of the prefix that the group shares.
    costs = np.array([e.trajectory.count() + _forced(e.trajectory) / sizes[e.slot] for e in examples], float)
    owners = (np.cumsum(costs) - costs / 2) * ranks // max(costs.sum(), 1)
    return [example for example, owner in zip(examples, owners, strict=True) if min(owner, ranks - 1) == rank]


def _forced(trajectory: Trajectory) -> int:
    return max(0, sum(len(segment.tokens) for segment in trajectory.segments) - trajectory.count())
