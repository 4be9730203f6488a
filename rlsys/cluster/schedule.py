"""Which version of the weights generates which batch."""

from dataclasses import dataclass
from typing import Self

from rlsys.config.schema import Config
from rlsys.runs.identity import Parent


@dataclass(frozen=True)
class Schedule:
    """Batches count from 0, and batch b is trained by version b. Timing plays no part, so runs repeat."""

    interval: int = 1
    offset: int = 0
    offline: bool = False
    supervised: bool = False  # the batches come from the data, so no version is needed
    first: int = 0  # the oldest version that the run has

    @classmethod
    def of(cls, config: Config, parent: Parent | None = None) -> Self:
        """Returns the schedule of a job, which may go on from a `parent`."""
        sync = config.sync
        first = parent.first_version if parent else 0
        if sync.streaming:
            return cls(first=first)  # the engines take each version at once, so no older one is kept
        return cls(sync.interval, sync.offset, sync.offline, config.algorithm.supervised, first)

    def version(self, batch: int) -> int:
        """Returns the version that generates `batch`."""
        if self.offline:
            return self.first
        return max(self.first, (batch - self.offset) // self.interval * self.interval)

    def startable(self, batch: int, total: int) -> range:
        """Returns the batches that may be in flight when `batch` is the next to be trained."""
        return range(batch, min(batch + self.offset + 1, total))

    def needed(self, batch: int) -> list[int]:
        """Returns the versions up to `batch` that generate it or any later batch."""
        if self.supervised:
            return []
        oldest = self.version(batch)
        later = range((oldest // self.interval + 1) * self.interval, batch + 1, self.interval)
        return [oldest] if self.offline else [oldest, *later]

    @property
    def most_versions(self) -> int:
        """The most versions that are stored at once, without the one that is held for an evaluation."""
        if self.supervised:
            return 0
        return 1 if self.offline else -(-self.offset // self.interval) + 1


def store_bytes(config: Config, parameters: int, *, gpus: bool) -> int:
    """Returns the bytes of the weight versions that are held at once.

    Off-policy there is one more: that of an evaluation, or in streaming one that an engine is still loading.
    """
    schedule = Schedule.of(config)
    versions = schedule.most_versions + (schedule != Schedule() or config.sync.streaming)
    precision = config.model.precision
    return versions * parameters * (2 if precision == "bf16" or (precision == "auto" and gpus) else 4)
