"""The learner ranks, as one thing that trains, publishes weights and saves."""

from pathlib import Path

from rlsys.cluster.actors import LearnerActor
from rlsys.cluster.ranks import Ranks
from rlsys.cluster.remote import remote_call
from rlsys.cluster.weight_sync import WeightSync
from rlsys.config.schema import Config
from rlsys.learner.algorithm import Algorithm
from rlsys.learner.shares import share_all, share_batch
from rlsys.runs.checkpoints import Checkpoint
from rlsys.trajectory import Advantages, Batch, GroupRecord
from rlsys.utils.files import staged_folder


class Learners:
    """Trains on all the ranks. `weights` holds the versions that they have published."""

    def __init__(self, config: Config, ranks: Ranks) -> None:
        self._algorithm = Algorithm(config)
        self._ranks = ranks
        self._size = config.cluster.learner.workers
        self._version = 0
        self.weights = WeightSync(ranks, lambda: self._version)

    async def train(self, batch: Batch) -> tuple[dict[str, float], Advantages]:
        """Trains one batch, and returns its metrics and its advantages."""
        completions = [group.completions for group in batch.groups]
        rewards = [group.trained for group in batch.groups]
        stale = batch.version != self._version
        shares, advantages = share_batch(self._algorithm, self._version, completions, rewards, self._size, stale=stale)
        calls = []
        for share in shares:
            groups = {slot: batch.groups[slot].ref for slot in share.slots}
            references = {slot: batch.references[slot] for slot in share.slots} if batch.references else None
            calls.append(remote_call(LearnerActor.train, share, groups, references))
        answers = await self._ranks.on_each(calls)
        for _, from_critic in answers:
            advantages |= from_critic
        self._version += 1
        return answers[0][0], advantages

    async def loss(self, groups: list[GroupRecord]) -> float:
        """Returns the mean of -log p over the groups' steps."""
        calls = [
            remote_call(LearnerActor.loss, share, {slot: groups[slot].ref for slot in share.slots})
            for share in share_all([group.completions for group in groups], self._size)
        ]
        return (await self._ranks.on_each(calls))[0]

    async def save(self, checkpoint: Checkpoint, versions: list[int]) -> None:
        """Writes the learners' state into `checkpoint`, with the older of the published `versions`."""
        checkpoint.versions = [version for version in versions if version != self._version]
        older = (self.weights.to_save(checkpoint.versions, rank) for rank in range(self._size))
        calls = [remote_call(LearnerActor.save, checkpoint.path, of_rank) for of_rank in older]
        for counters, files in await self._ranks.on_each(calls):
            checkpoint.learner = counters
            checkpoint.files |= files

    async def restore(self, checkpoint: Checkpoint) -> None:
        """Loads the learners' state from `checkpoint`, and publishes the older versions that it holds."""
        await self._ranks.on_all(remote_call(LearnerActor.restore, checkpoint.path, checkpoint.learner))
        self._version = checkpoint.step
        for version in checkpoint.versions:
            await self.weights.restore(checkpoint.path, version)

    async def export(self, checkpoint: Path | None, destination: Path) -> None:
        """Writes a checkpoint's weights, or else the starting model, as a model folder."""
        await self._ranks.on_each(
            [remote_call(LearnerActor.export, checkpoint, None if rank else destination) for rank in range(self._size)]
        )

    async def export_current(self, destination: Path) -> None:
        """Writes the current weights as a model folder, by way of their float32 masters on disk."""
        with staged_folder(destination.with_name("weights")) as folder:
            await self._ranks.on_all(remote_call(LearnerActor.save_weights, folder))
            await self.export(folder, destination)
