"""The learner ranks, as one thing that trains, publishes weights and saves."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from rlsys.cluster.actors import Published
from rlsys.cluster.ranks import Ranks
from rlsys.learner.storage import version_files
from rlsys.outcomes import Batch, ScoredGroup
from rlsys.runs.checkpoints import Checkpoint


class Learners:
    """Weights travel only as `Published`, from `publish` to the rollout actors; another transport replaces that."""

    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._version = 0
        self._published: dict[int, Published] = {}

    async def train(self, batch: Batch) -> tuple[dict[str, float], dict[tuple[int, int], float]]:
        """Returns the metrics, and the advantage of each trained trajectory by (slot, place in its group)."""
        groups = [group.ref for group in batch.groups]
        answers = await self._ranks.on_all("train", groups, [group.trained for group in batch.groups], batch.references)
        self._version += 1
        return answers[0]

    async def loss(self, groups: list[ScoredGroup]) -> float:
        """The mean of -log p over their steps."""
        return (await self._ranks.on_all("loss", [group.ref for group in groups]))[0]

    async def publish(self, version: int) -> Published:
        """The current version, or an older one that `keep_only` has kept."""
        if version not in self._published:
            assert version == self._version
            buckets = [await self._bucket("weights", lambda _, at=at: at) for at in range(self._ranks.buckets)]
            self._published[version] = Published(version, tuple(buckets))
        return self._published[version]

    async def keep_only(self, versions: list[int]) -> None:
        """Holds exactly these versions. Ray frees the others once no rollout in flight refers to them."""
        self._published = {version: kept for version, kept in self._published.items() if version in versions}
        for version in versions:
            await self.publish(version)

    async def save(self, checkpoint: Checkpoint, versions: list[int]) -> None:
        checkpoint.versions = [version for version in versions if version != self._version]
        older = [self._published[version] for version in checkpoint.versions]
        checkpoint.learner = (await self._ranks.on_all("save", checkpoint.path, older))[0]

    async def restore(self, checkpoint: Checkpoint) -> None:
        await self._ranks.on_all("restore", checkpoint.path, checkpoint.learner)
        self._version = checkpoint.step
        for version in checkpoint.versions:
            files = version_files(checkpoint.path, version)
            buckets = [await self._bucket("stored_weights", lambda rank, f=f: None if rank else f) for f in files]
            self._published[version] = Published(version, tuple(buckets))

    async def export(self, checkpoint: Checkpoint, destination: Path) -> None:
        await self._ranks.run(lambda rank, actor: actor.export.remote(checkpoint.path, None if rank else destination))

    async def _bucket(self, method: str, argument: Callable[..., Any]) -> Any:
        """From rank 0. It is a return value, so the driver owns it, and it outlives the rank."""
        made = {}

        def call(rank: int, actor: Any) -> Any:
            done, made[rank] = getattr(actor, method).options(num_returns=2).remote(argument(rank))
            return done

        await self._ranks.run(call)
        return made[0]
