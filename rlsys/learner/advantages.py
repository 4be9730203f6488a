"""From the rewards of a whole batch to the advantage of each trajectory."""

from collections.abc import Mapping, Sequence

import torch

from rlsys import objectives
from rlsys.learner.algorithm import Algorithm
from rlsys.trajectory import Completion

Rewards = Sequence[float | None]  # of a group; None leaves a trajectory out
ByMember = dict[int, float]


def batch_advantages(
    algorithm: Algorithm,
    batch: int,
    completions: Sequence[Sequence[Completion]],
    rewards: Sequence[Rewards],
    scores: Sequence[Mapping[str, Rewards]],
) -> tuple[list[ByMember], list[ByMember]]:
    """Returns for each group of batch number `batch` the rewards that are trained on, and their advantages.

    `rewards` holds the groups' weighted sums, and `scores` what each reward function gave, by its name.
    """
    penalties = [
        {member: algorithm.overlong_penalty(group[member].length) for member in _present(of_group)}
        for group, of_group in zip(completions, rewards, strict=True)
    ]
    totals = [
        {member: reward + penalties[slot][member] for member, reward in _present(of_group).items()}
        for slot, of_group in enumerate(rewards)
    ]
    of_batch = torch.tensor([reward for group in totals for reward in group.values()], dtype=torch.float64)

    def within_group(slot: int, values: ByMember) -> ByMember:
        named = {name: [column[member] for member in values] for name, column in scores[slot].items()}
        return dict(zip(values, algorithm.advantages([*values.values()], batch, slot, named, of_batch), strict=True))

    def apart(slot: int) -> ByMember:
        """A reward that missed a trajectory adds nothing to its advantage."""
        has_penalty = bool(algorithm.config.overlong_share)
        advantages = within_group(slot, penalties[slot]) if has_penalty else dict.fromkeys(penalties[slot], 0.0)
        for name, column in scores[slot].items():
            scored = {member: score for member, score in _present(column).items() if member in advantages}
            for member, advantage in within_group(slot, scored).items():
                advantages[member] += algorithm.reward_weights[name] * advantage
        return advantages

    is_apart = algorithm.config.separate_rewards
    advantages = [apart(slot) if is_apart else within_group(slot, group) for slot, group in enumerate(totals)]
    if algorithm.config.standardize_batch:
        joined = torch.tensor([value for group in advantages for value in group.values()], dtype=torch.float64)
        standardized = iter(objectives.batch_standardized(joined).tolist())
        advantages = [{member: next(standardized) for member in group} for group in advantages]
    return totals, advantages


def _present(rewards: Rewards) -> ByMember:
    return {member: reward for member, reward in enumerate(rewards) if reward is not None}
