"""What all formats come to."""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import Any

from rlsys.column_names import plain_names

MOST_ROW_BYTES, MOST_DEPTH = 64 << 20, 64


@dataclass(frozen=True)
class Row:
    where: str
    values: dict[str, Any]  # by plain name
    spellings: dict[str, str]  # the plain name of each column that the file spells otherwise
    folder: Path  # where its relative paths start


@dataclass(frozen=True)
class Shard:
    name: str
    folder: Path
    size: int
    read: Callable[[int], dict[str, Any]]  # raises ValueError with the cause
    line: Callable[[int], int] = lambda index: index + 1
    files: Sequence[Path] = ()


class Table(Sequence[Row]):
    def __init__(self, shards: Sequence[Shard]) -> None:
        self.shards, self._ends = shards, list(accumulate(shard.size for shard in shards))

    def __len__(self) -> int:
        return self._ends[-1]

    def __getitem__(self, index: Any) -> Any:
        at = bisect_right(self._ends, index)
        shard = self.shards[at]
        index -= self._ends[at] - shard.size
        line = shard.line(index)
        where = f"{shard.name}, row {index + 1}" + ("" if line == index + 1 else f" (line {line})")
        try:
            values = shard.read(index)
            _check_size(values)
            names = plain_names(list(values))
        except ValueError as error:
            raise ValueError(f"{where}: {error}") from None
        spellings = {given.strip(): name for given, name in zip(values, names, strict=True) if given.strip() != name}
        return Row(where, dict(zip(names, values.values(), strict=True)), spellings, shard.folder)


def too_large(size: int) -> ValueError:
    return ValueError(f"it has {size >> 20:,} MiB, over the limit of {MOST_ROW_BYTES >> 20} for a row")


def _check_size(row: dict[str, Any]) -> None:
    level, size = list(row.values()), 0
    for _ in range(MOST_DEPTH):
        size += sum(len(item) for item in level if isinstance(item, str | bytes))
        nested = [item.values() if isinstance(item, dict) else item for item in level if isinstance(item, dict | list)]
        if size > MOST_ROW_BYTES:
            raise too_large(size)
        if not nested:
            return
        level = [item for items in nested for item in items]
    raise ValueError(f"it is nested over the limit of {MOST_DEPTH} levels")
