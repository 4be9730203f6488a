"""Which prompt fills which slot of which batch. A function of the seed, so a resumed run needs only its step."""

from collections.abc import Iterator
from functools import lru_cache
from typing import Self

import numpy as np

from rlsys.config.schema import Config
from rlsys.runs.identity import Parent
from rlsys.utils.seeding import Stream, stream_seed


class PromptOrder:
    """The order in which a run draws from `size` rows, `per_batch` rows at a time."""

    def __init__(self, size: int, per_batch: int, seed: int, *, shuffle: bool = True, shift: int = 0) -> None:
        """`shift` is added to each slot's position in the order."""
        self._shift = shift
        self._size = size
        self._per_batch = per_batch
        self._seed = seed
        self._shuffle = shuffle

    @classmethod
    def of(cls, config: Config, size: int, parent: Parent | None = None) -> Self:
        """Returns the order that a config gives to `size` rows. With a `parent`, it begins at that one's step."""
        per_batch = config.data.prompts_per_step
        shift = parent.drawn - parent.step * per_batch if parent else 0
        return cls(size, per_batch, config.run.seed, shuffle=config.data.shuffle, shift=shift)

    def all_draws(self, config: Config) -> Iterator[int]:
        """Yields the index of every row that a run may draw, in order, including replacements for tied groups."""
        for batch in range(config.run.steps):
            for slot in range(self._per_batch):
                for attempt in range(config.rollout.tie_retries + 1):
                    yield self.index(batch, slot, attempt)

    def index(self, batch: int, slot: int, attempt: int = 0) -> int:
        """Returns the row for a slot of a batch. Each epoch has every row once; a later `attempt` draws from all."""
        if attempt:
            return stream_seed(self._seed, Stream.REPLACEMENT, batch, slot, attempt) % self._size
        epoch, position = divmod(batch * self._per_batch + slot + self._shift, self._size)
        return int(_permutation(self._seed, epoch, self._size)[position]) if self._shuffle else position


@lru_cache(maxsize=4)
def _permutation(seed: int, epoch: int, size: int) -> np.ndarray:
    # RandomState's streams are frozen across NumPy versions; Generator's are not.
    return np.random.RandomState(stream_seed(seed, Stream.ORDER, epoch) % 2**32).permutation(size)
