"""Which prompt fills which slot of which batch. A function of the seed, so a resumed run needs only its step."""

from functools import lru_cache

import numpy as np

from rlsys.seeding import Stream, stream_seed


class PromptOrder:
    def __init__(self, size: int, per_batch: int, seed: int, *, shuffle: bool = True) -> None:
        self._size, self._per_batch, self._seed, self._shuffle = size, per_batch, seed, shuffle

    def index(self, batch: int, slot: int, attempt: int = 0) -> int:
        """Passes over the data follow each other with no row left out. Later attempts draw from all rows."""
        if attempt:
            return stream_seed(self._seed, Stream.REPLACEMENT, batch, slot, attempt) % self._size
        epoch, place = divmod(batch * self._per_batch + slot, self._size)
        return int(_permutation(self._seed, epoch, self._size)[place]) if self._shuffle else place


@lru_cache(maxsize=4)
def _permutation(seed: int, epoch: int, size: int) -> np.ndarray:
    # RandomState's streams are frozen across NumPy versions; Generator's are not.
    return np.random.RandomState(stream_seed(seed, Stream.ORDER, epoch) % 2**32).permutation(size)
