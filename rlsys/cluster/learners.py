"""The learner ranks, as one thing that trains, publishes weights and saves."""

from pathlib import Path

from rlsys.cluster.actors import LearnerActor
from rlsys.cluster.remote import remote_call
from rlsys.cluster.roles import ROLLOUT
from rlsys.cluster.weight_sync import WeightSync
from rlsys.cluster.workers import Workers
from rlsys.config.schema import Config
from rlsys.learner.algorithm import Algorithm
from rlsys.learner.shares import owned_indices, share_all, share_batch
from rlsys.runs.checkpoints import Checkpoint
from rlsys.trajectory import Advantages, Batch, GroupRecord
from rlsys.utils.files import staged_folder


class Learners:
    """Trains on all the ranks. `weights` holds the versions that they have published."""

    def __init__(self, config: Config, workers: Workers) -> None:
        self._algorithm = Algorithm(config)
        self._ranks = ranks = workers.ranks
        self._is_decoupled = config.is_decoupled
        self._size = config.cluster.learner.workers
        self._version = 0
        colocated = workers.has(ROLLOUT) and workers.placements[ROLLOUT.name].colocated
        sparse = config.sends_changes(ranks.precision, colocated=colocated) and not config.algorithm.supervised
        self.weights = WeightSync(ranks, lambda: self._version, sparse=sparse)

    async def train(self, batch: Batch) -> tuple[dict[str, float], Advantages]:
        """Trains one batch, and returns its metrics and its advantages."""
        completions = [group.completions for group in batch.groups]
        rewards = [group.trained for group in batch.groups]
        stale = batch.version != self._version and not self._is_decoupled
        shares, advantages = share_batch(
            self._algorithm,
            self._version,
            completions,
            rewards,
            self._size,
            stale=stale,
            scores=[group.scores for group in batch.groups],
        )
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

    async def begin_saving(self, checkpoint: Checkpoint, versions: list[int]) -> None:
        """Has the ranks copy their state, and the older of the published `versions`, to write it into `checkpoint`."""
        checkpoint.versions = [version for version in versions if version != self._version]
        older = (self.weights.to_save(checkpoint.versions, rank) for rank in range(self._size))
        calls = [remote_call(LearnerActor.begin_saving, checkpoint.path, of_rank, moments=True) for of_rank in older]
        checkpoint.learner = (await self._ranks.on_each(calls))[0]

    async def finish_saving(self) -> None:
        """Waits until the ranks have written their files. Raises RunError if one could not."""
        await self._ranks.without_lease(remote_call(LearnerActor.finish_saving))

    async def damage(self, checkpoint: Checkpoint) -> str | None:
        """Has each rank read its share of a checkpoint's files through. Returns what is wrong with one, if anything."""
        files = list(checkpoint.files.items())
        shares = (owned_indices(len(files), rank, self._size) for rank in range(self._size))
        calls = [remote_call(LearnerActor.damage, checkpoint.path, dict(files[i] for i in share)) for share in shares]
        return next(filter(None, await self._ranks.on_each(calls)), None)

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
            await self._ranks.on_all(remote_call(LearnerActor.begin_saving, folder, (), moments=False))
            await self.finish_saving()
            await self.export(folder, destination)
