"""How a version of the weights travels: from the learner ranks, through the object store, to engines and checkpoints.

A version is references to buckets, and to their changes since the version before. Each rank publishes, writes and reads
back only those that it owns. They are return values, so the driver owns them, and they outlive their ranks. No other
code sees a bucket's reference.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from rlsys.cluster.actors import LearnerActor, RolloutActor
from rlsys.cluster.ranks import Ranks
from rlsys.cluster.remote import Call, fetch, fetch_all, remote_call
from rlsys.cluster.work import Setup
from rlsys.learner.shares import owned_indices
from rlsys.learner.storage import version_files
from rlsys.model.weights import Bucket, Delivered
from rlsys.trajectory import Ref


@dataclass(frozen=True)
class Published:
    """One version of the weights. A pool pushes it to each engine before that engine's first work with it."""

    version: int
    push: Setup[RolloutActor]


@dataclass(frozen=True)
class _Version:
    """A version in the object store."""

    buckets: list[Ref[Bucket]]
    changes: list[Ref[Delivered | None]]  # of each bucket since `base`; None where it is better sent whole
    base: str | None  # the name of the version that was published before, if there are changes to that

    @property
    def name(self) -> str:
        """Not its number: after a restart a version is made again, on a GPU with other rounding."""
        return self.buckets[0].hex()


class WeightSync:
    """Publishes the versions of one job's weights, and holds those that are still needed.

    If it is `sparse`, an engine that holds the version before gets only the changes.
    """

    def __init__(self, ranks: Ranks, current_version: Callable[[], int], *, sparse: bool) -> None:
        self._ranks = ranks
        self._current_version = current_version
        self._sparse = sparse
        self._versions: dict[int, _Version] = {}
        self._last_published: str | None = None
        self._bytes = 0

    async def publish(self, version: int) -> Published:
        """Returns the current version of the weights, or an older one that `keep_only` has kept."""
        if version not in self._versions:
            assert version == self._current_version()
            call = remote_call(LearnerActor.weights, self._sparse)
            buckets, changes, self._bytes = await self._collect(self._ranks.buckets, lambda _: call)
            self._versions[version] = _Version(buckets, changes, self._last_published if self._sparse else None)
            self._last_published = self._versions[version].name
        stored = self._versions[version]
        return Published(version, Setup(stored.name, partial(self._load_call, version, stored)))

    def new_bytes(self) -> int:
        """Returns what an engine that is up to date fetches for the version that is new since the last call, or 0."""
        size = self._bytes
        self._bytes = 0
        return size

    async def keep_only(self, versions: list[int]) -> None:
        """Holds exactly these versions. Ray frees the others once no rollout in flight refers to them."""
        self._versions = {version: kept for version, kept in self._versions.items() if version in versions}
        for version in versions:
            await self.publish(version)

    def to_save(self, versions: Sequence[int], rank: int) -> Iterable[tuple[int, int, Bucket]]:
        """Returns a rank's part of the published `versions`, as an argument for `LearnerActor.begin_saving`."""
        ranks = len(self._ranks.workers)
        return _ArrivingOneByOne(
            [
                (version, index, self._versions[version].buckets[index])
                for version in versions
                for index in owned_indices(len(self._versions[version].buckets), rank, ranks)
            ]
        )

    async def restore(self, checkpoint: Path, version: int) -> None:
        """Publishes an older `version` that the folder `checkpoint` holds."""
        files = version_files(checkpoint, version)

        def read(indices: range) -> Call[LearnerActor, Iterator[Any]]:
            return remote_call(LearnerActor.stored_weights, [files[index] for index in indices])

        buckets, changes, _ = await self._collect(len(files), read)
        self._versions[version] = _Version(buckets, changes, base=None)

    def _load_call(self, version: int, stored: _Version, held: str | None) -> Call[RolloutActor, None]:
        """Returns the call that gives a version to an engine, which has the one with the name `held`."""
        has_base = held is not None and held == stored.base
        arriving = _Arriving(stored.buckets, stored.changes if has_base else None)
        return remote_call(RolloutActor.load, version, arriving, self._sparse)

    async def _collect(
        self, count: int, call_for: Callable[[range], Call[LearnerActor, Iterator[Any]]]
    ) -> tuple[list[Ref[Bucket]], list[Ref[Delivered | None]], int]:
        """Returns `count` buckets, their changes, and the bytes that an engine with the base must fetch of those.

        `call_for` takes the indices of a rank's buckets, and gives the call for them.
        """
        ranks = len(self._ranks.workers)
        by_rank = [owned_indices(count, rank, ranks) for rank in range(ranks)]
        answers = await self._ranks.produce(list(map(call_for, by_rank)), [2 * len(indices) for indices in by_rank])
        buckets: dict[int, Ref[Bucket]] = {}
        changes: dict[int, Ref[Delivered | None]] = {}
        for indices, (refs, _) in zip(by_rank, answers, strict=True):
            buckets.update(zip(indices, refs[::2], strict=True))
            changes.update(zip(indices, refs[1::2], strict=True))
        size = sum(of_rank for _, of_rank in answers)
        return [buckets[index] for index in range(count)], [changes[index] for index in range(count)], size


@dataclass(frozen=True)
class _Arriving:
    """A version's buckets, or their `changes`, which the actor that iterates over them fetches all at once."""

    buckets: list[Ref[Bucket]]
    changes: list[Ref[Delivered | None]] | None

    def __iter__(self) -> Iterator[Delivered]:
        changes = fetch_all(self.changes) if self.changes else [None] * len(self.buckets)
        whole = iter(fetch_all(ref for ref, change in zip(self.buckets, changes, strict=True) if change is None))
        return (next(whole) if change is None else change for change in changes)


@dataclass(frozen=True)
class _ArrivingOneByOne:
    """Buckets with their version and index, each of which is fetched when the iteration reaches it."""

    refs: list[tuple[int, int, Ref[Bucket]]]

    def __iter__(self) -> Iterator[tuple[int, int, Bucket]]:
        return ((version, index, fetch(ref)) for version, index, ref in self.refs)
