"""Which prompt fills which slot of which batch. A function of the seed, so it has no state to save."""

import math
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import Self

import numpy as np

from rlsys.config.schema import Config
from rlsys.runs.identity import Parent
from rlsys.utils.seeding import Stream, stream_seed


class PromptOrder:
    """The order in which a run draws its rows, `per_batch` at a time.

    `sizes` holds the number of rows of each source, which lie end to end, and `weights` their shares of the draws.
    """

    def __init__(
        self,
        sizes: int | Sequence[int],
        per_batch: int,
        seed: int,
        *,
        weights: Sequence[float] = (1,),
        shuffle: bool = True,
        parent: Parent | None = None,
    ) -> None:
        """With a `parent`, it begins at that one's step."""
        self._parent = parent
        sizes = [sizes] if isinstance(sizes, int) else sizes
        self._sources = [range(start, stop) for start, stop in pairwise(accumulate(sizes, initial=0))]
        self._weights = tuple(weights)
        self._per_batch = per_batch
        self._seed = seed
        self._shuffle = shuffle

    @classmethod
    def of(cls, config: Config, sizes: int | Sequence[int], parent: Parent | None = None) -> Self:
        """Returns the order that a config gives to sources of these `sizes`."""
        data = config.data
        weights = [source.weight for source in data.sources("train") if source.weight]
        return cls(sizes, data.prompts_per_step, config.run.seed, weights=weights, shuffle=data.shuffle, parent=parent)

    def all_draws(self, config: Config) -> Iterator[int]:
        """Yields the index of every row that a run may draw, in order, including replacements for tied groups."""
        for batch in range(config.run.steps):
            for slot in range(self._per_batch):
                for attempt in range(config.rollout.tie_retries + 1):
                    yield self.index(batch, slot, attempt)

    def index(self, batch: int, slot: int, attempt: int = 0) -> int:
        """Returns the row for a slot of a batch. Each pass over a source has every row once.

        A later `attempt` draws from all the rows of the same source.
        """
        overall = batch * self._per_batch + slot
        if self._parent:
            overall = self._parent.position(overall - self._parent.step * self._per_batch)
        source, earlier = self._turn(overall)
        rows = self._sources[source]
        if attempt:
            return rows[stream_seed(self._seed, Stream.REPLACEMENT, batch, slot, attempt) % len(rows)]
        epoch, position = divmod(earlier, len(rows))
        place = (epoch, source) if source else (epoch,)
        return rows[_permutation(self._seed, place, len(rows))[position] if self._shuffle else position]

    def source_rows(self, row: int) -> range:
        """Returns all the rows of the source that has this `row`."""
        return next(rows for rows in self._sources if row in rows)

    def _turn(self, draw: int) -> tuple[int, int]:
        """Returns the source of the draw with that number, and how many earlier draws that source has had."""
        if len(self._sources) == 1:
            return 0, draw
        sources, earlier = _turns(self._weights, 1 << max(12, draw.bit_length()))
        return int(sources[draw]), int(earlier[draw])


@lru_cache(maxsize=2)
def _turns(weights: tuple[float, ...], draws: int) -> tuple[np.ndarray, np.ndarray]:
    """Does as `PromptOrder._turn` for all of that many `draws`.

    Each source's turns are evenly spaced, by its weight, so that every stretch of the run has the mixture's shares.
    """
    counts = [math.ceil((draws + len(weights)) * weight / sum(weights)) + 1 for weight in weights]
    sources = np.repeat(np.arange(len(weights)), counts)
    earlier = np.concatenate([np.arange(count) for count in counts])
    order = np.argsort((earlier + 0.5) / np.array(weights)[sources], kind="stable")[:draws]
    return sources[order], earlier[order]


@lru_cache(maxsize=256)
def _permutation(seed: int, place: tuple[int, ...], size: int) -> np.ndarray:
    # RandomState's streams are frozen across NumPy versions; Generator's are not.
    return np.random.RandomState(stream_seed(seed, Stream.ORDER, *place) % 2**32).permutation(size)
