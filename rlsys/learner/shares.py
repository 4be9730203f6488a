"""Cutting a batch into updates, and each update into the shares of the ranks.

It needs only sizes and rewards. So the driver does it, and a rank never hears of another's groups.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from rlsys.learner.advantages import Rewards, batch_advantages
from rlsys.learner.algorithm import Algorithm
from rlsys.trajectory import Advantages, Completion

Completions = Sequence[Sequence[Completion]]  # by group


@dataclass(frozen=True)
class Example:
    """A scored trajectory."""

    slot: int  # its group's index in the batch
    member: int  # its index in the group
    reward: float = 0.0
    advantage: float = 0.0
    weight: float = 0.0  # of each of its steps in the loss of its update


@dataclass(frozen=True)
class Share:
    """One rank's part of a batch."""

    updates: Sequence[Sequence[Example]]
    stale: bool = False  # whether the old policy is the sampler's, and not the learner's own

    @property
    def slots(self) -> list[int]:
        """The indices in the batch of the groups that this rank needs."""
        return sorted({example.slot for examples in self.updates for example in examples})


def share_batch(
    algorithm: Algorithm,
    batch: int,
    completions: Completions,
    rewards: Sequence[Rewards],
    ranks: int,
    *,
    stale: bool,
    scores: Sequence[Mapping[str, Rewards]] = (),
) -> tuple[list[Share], Advantages]:
    """Returns each rank's share of batch number `batch`, and the advantages. A critic's advantages come later.

    Groups stay whole within a mini-batch, so that they still share their prompts. `scores` holds for each group what
    each reward gave; without it, the job has only one.
    """
    scores = scores or [dict.fromkeys(algorithm.reward_weights, of_group) for of_group in rewards]
    totals, by_group = batch_advantages(algorithm, batch, completions, rewards, scores)
    mini_batches = []  # for each, the examples of each rank
    advantages = Advantages()
    for slots in np.array_split(np.arange(len(completions)), algorithm.config.mini_batches):
        examples = [
            Example(slot, member, totals[slot][member], advantage)
            for slot in slots.tolist()
            for member, advantage in by_group[slot].items()
        ]
        weights = algorithm.step_weights([completions[example.slot][example.member].length for example in examples])
        examples = [replace(example, weight=weight) for example, weight in zip(examples, weights, strict=True)]
        advantages |= {(example.slot, example.member): example.advantage for example in examples}
        trained = [example for example in examples if example.advantage or not algorithm.needs_advantage]
        mini_batches.append(_split_over_ranks(trained, completions, ranks))
    return [Share(updates, stale) for updates in zip(*mini_batches, strict=True)], advantages


def share_all(completions: Completions, ranks: int) -> list[Share]:
    """Returns shares that cover every trajectory once, for scoring without training."""
    examples = [Example(slot, member) for slot, group in enumerate(completions) for member in range(len(group))]
    return [Share([rank_examples]) for rank_examples in _split_over_ranks(examples, completions, ranks)]


def owned_indices(count: int, rank: int, ranks: int) -> range:
    """Returns the indices of the `count` buckets or files that `rank` handles. Even a few are spread over all nodes."""
    stride = max(1, ranks // max(1, count))  # with fewer items than ranks, only one rank in this many gets any
    return range(0) if rank % stride else range(rank // stride, count, ranks)


def _split_over_ranks(examples: Sequence[Example], completions: Completions, ranks: int) -> list[list[Example]]:
    """Returns each rank's examples, of about equal work. They are consecutive, so few prompts run on two ranks."""
    group_sizes = Counter(example.slot for example in examples)
    costs = np.zeros(len(examples))
    for index, example in enumerate(examples):
        # A trajectory pays for its steps, and for its part of the prefix that the group shares.
        completion = completions[example.slot][example.member]
        costs[index] = completion.length + completion.forced / group_sizes[example.slot]
    by_rank: list[list[Example]] = [[] for _ in range(ranks)]
    for example, rank in zip(examples, (np.cumsum(costs) - costs / 2) * ranks // max(costs.sum(), 1), strict=True):
        by_rank[min(int(rank), ranks - 1)].append(example)
    return by_rank
