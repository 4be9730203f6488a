"""The learner ranks, as one thing that trains, publishes weights and saves."""

from pathlib import Path

from rlsys.cluster.actors import Published
from rlsys.cluster.pool import result, together
from rlsys.cluster.workers import Workers
from rlsys.outcomes import Batch, ScoredGroup
from rlsys.runs.checkpoints import Checkpoint


class Learners:
    """Weights travel only as `Published`, from `publish` to the rollout actors; another transport replaces that."""

    def __init__(self, workers: Workers) -> None:
        self._pool, self._buckets = workers.pools["learner"], workers.buckets
        self._version = 0
        self._published: dict[int, Published] = {}

    async def train(self, batch: Batch) -> tuple[dict[str, float], dict[tuple[int, int], float]]:
        """Returns the metrics, and the advantage of each trained trajectory by (slot, place in its group)."""
        groups = [group.ref for group in batch.groups]
        answers = await self._pool.on_all("train", groups, [group.trained for group in batch.groups], batch.references)
        self._version += 1
        return answers[0]

    async def loss(self, groups: list[ScoredGroup]) -> float:
        """The mean of -log p over their steps."""
        return (await self._pool.on_all("loss", [group.ref for group in groups]))[0]

    async def publish(self, version: int) -> Published:
        """The current version, or an older one that `keep_only` has kept."""
        if version not in self._published:
            assert version == self._version
            # The buckets are return values, so the driver owns them and they outlive the rank that made them.
            calls = [
                [actor.weights.options(num_returns=2).remote(index) for actor in self._pool.actors]
                for index in range(self._buckets)
            ]
            await together(*(result(done, "learner") for ranks in calls for done, _ in ranks))
            self._published[version] = Published(version, tuple(ranks[0][1] for ranks in calls))
        return self._published[version]

    async def keep_only(self, versions: list[int]) -> None:
        """Holds exactly these versions. Ray frees the others once no rollout in flight refers to them."""
        self._published = {version: kept for version, kept in self._published.items() if version in versions}
        for version in versions:
            await self.publish(version)

    async def save(self, checkpoint: Checkpoint, versions: list[int]) -> None:
        checkpoint.versions = [version for version in versions if version != self._version]
        older = [self._published[version] for version in checkpoint.versions]
        checkpoint.learner = (await self._pool.on_all("save", checkpoint.path, older))[0]

    async def restore(self, checkpoint: Checkpoint) -> None:
        await self._pool.on_all("restore", checkpoint.path, checkpoint.learner)
        self._version = checkpoint.step
        for version in checkpoint.versions:
            stream = self._pool.actors[0].stored_weights.remote(checkpoint.path, version)
            buckets = tuple([ref async for ref in stream])
            await result(stream.completed(), "learner")
            self._published[version] = Published(version, buckets)

    async def export(self, checkpoint: Checkpoint, destination: Path) -> None:
        await result(self._pool.actors[0].export.remote(checkpoint.path, destination), "learner")
