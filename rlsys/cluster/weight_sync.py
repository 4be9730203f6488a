"""How a version of the weights travels: from the learner ranks, through the object store, to engines and checkpoints.

A version is references to buckets. Each rank publishes, writes and reads back only those that it owns. The buckets are
return values, so the driver owns them, and they outlive their ranks. No other code sees a bucket's reference.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from rlsys.cluster.actors import LearnerActor, RolloutActor
from rlsys.cluster.pool import Setup
from rlsys.cluster.ranks import Ranks
from rlsys.cluster.remote import Call, fetch, fetch_all, remote_call
from rlsys.learner.shares import owned_indices
from rlsys.learner.storage import version_files
from rlsys.model.weights import Bucket
from rlsys.trajectory import Ref


@dataclass(frozen=True)
class Published:
    """One version of the weights. A pool pushes it to each engine before that engine's first work with it."""

    version: int
    push: Setup[RolloutActor]


class WeightSync:
    """Publishes the versions of one job's weights, and holds those that are still needed."""

    def __init__(self, ranks: Ranks, current_version: Callable[[], int]) -> None:
        self._ranks = ranks
        self._current_version = current_version
        self._buckets: dict[int, list[Ref[Bucket]]] = {}  # by version

    async def publish(self, version: int) -> Published:
        """Returns the current version of the weights, or an older one that `keep_only` has kept."""
        if version not in self._buckets:
            assert version == self._current_version()
            await self._collect(version, self._ranks.buckets, lambda _: remote_call(LearnerActor.weights))
        buckets = self._buckets[version]
        # Not by number: after a restart a version is made again, on a GPU with other rounding.
        return Published(version, Setup(buckets[0].hex(), remote_call(RolloutActor.load, version, _Arriving(buckets))))

    async def keep_only(self, versions: list[int]) -> None:
        """Holds exactly these versions. Ray frees the others once no rollout in flight refers to them."""
        self._buckets = {version: kept for version, kept in self._buckets.items() if version in versions}
        for version in versions:
            await self.publish(version)

    def to_save(self, versions: Sequence[int], rank: int) -> Iterable[tuple[int, int, Bucket]]:
        """Returns a rank's part of the published `versions`, as an argument for `LearnerActor.save`."""
        ranks = len(self._ranks.workers)
        return _ArrivingOneByOne(
            [
                (version, index, self._buckets[version][index])
                for version in versions
                for index in owned_indices(len(self._buckets[version]), rank, ranks)
            ]
        )

    async def restore(self, checkpoint: Path, version: int) -> None:
        """Publishes an older `version` that the folder `checkpoint` holds."""
        files = version_files(checkpoint, version)

        def read(indices: range) -> Call[LearnerActor, Iterator[Bucket | None]]:
            return remote_call(LearnerActor.stored_weights, [files[index] for index in indices])

        await self._collect(version, len(files), read)

    async def _collect(
        self, version: int, count: int, call_for: Callable[[range], Call[LearnerActor, Iterator[Bucket | None]]]
    ) -> None:
        """Publishes `count` buckets. `call_for` takes the indices of a rank's buckets, and gives the call for them."""
        ranks = len(self._ranks.workers)
        by_rank = [owned_indices(count, rank, ranks) for rank in range(ranks)]
        refs = await self._ranks.produce(list(map(call_for, by_rank)), list(map(len, by_rank)))
        buckets = {index: refs[rank][place] for rank in range(ranks) for place, index in enumerate(by_rank[rank])}
        self._buckets[version] = [buckets[index] for index in range(count)]


@dataclass(frozen=True)
class _Arriving:
    """A version's buckets, which the actor that iterates over them fetches from all nodes at once."""

    refs: list[Ref[Bucket]]

    def __iter__(self) -> Iterator[Bucket]:
        return iter(fetch_all(self.refs))


@dataclass(frozen=True)
class _ArrivingOneByOne:
    """Buckets with their version and index, each of which is fetched when the iteration reaches it."""

    refs: list[tuple[int, int, Ref[Bucket]]]

    def __iter__(self) -> Iterator[tuple[int, int, Bucket]]:
        return ((version, index, fetch(ref)) for version, index, ref in self.refs)
