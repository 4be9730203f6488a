"""Rows, shards and tables: the form in which every file format is read."""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import Any

from rlsys.data.column_names import plain_names

MOST_ROW_BYTES = 64 << 20
MOST_DEPTH = 64


@dataclass(frozen=True)
class Row:
    """One decoded row of a user's file."""

    where: str  # its file and number, for messages
    values: dict[str, Any]  # by plain name
    spellings: dict[str, str]  # the plain name of each column that the file spells otherwise
    folder: Path  # where its relative paths start


@dataclass(frozen=True)
class Shard:
    """The rows of one file, as its format stores them."""

    name: str
    folder: Path
    size: int
    read: Callable[[int], dict[str, Any]]  # raises ValueError with the cause
    line: Callable[[int], int] = lambda index: index + 1
    files: Sequence[Path] = ()  # all that another machine needs to read it
    content: str = ""  # without files: a digest by which two shards of the same rows are recognised
    is_cut: bool = False  # its function has more rows


class Table(Sequence[Row]):
    """The rows of `shards`, end to end. `decode` takes a row's cells by plain name, and gives its `values`."""

    def __init__(self, shards: Sequence[Shard], decode: Callable[[dict[str, Any]], dict[str, Any]]) -> None:
        self.shards = shards
        self._decode = decode
        self._starts = list(accumulate((shard.size for shard in shards), initial=0))

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: Any) -> Any:
        shard_index = bisect_right(self._starts, index) - 1
        shard = self.shards[shard_index]
        index -= self._starts[shard_index]
        line = shard.line(index)
        where = f"{shard.name}, row {index + 1}" + ("" if line == index + 1 else f" (line {line})")
        try:
            cells = shard.read(index)
            _check_size(cells)
            names = plain_names(list(cells))
            values = self._decode(dict(zip(names, cells.values(), strict=True)))
            _check_size(values)  # JSON in a cell has levels of its own
        except RecursionError:
            raise ValueError(f"{where}: {_too_deep()}") from None
        except ValueError as error:
            raise ValueError(f"{where}: {error}") from None
        headings = map(str.strip, cells)
        spellings = {heading: name for heading, name in zip(headings, names, strict=True) if heading != name}
        return Row(where, values, spellings, shard.folder)


def too_large(size: int) -> ValueError:
    """Returns the error to raise for a row of `size` bytes, which is over the limit."""
    return ValueError(f"it has {size >> 20:,} MiB, over the limit of {MOST_ROW_BYTES >> 20} for a row")


def _too_deep() -> ValueError:
    return ValueError(f"it is nested over the limit of {MOST_DEPTH} levels")


def _check_size(row: dict[str, Any]) -> None:
    level = list(row.values())
    size = 0
    for _ in range(MOST_DEPTH):
        size += sum(len(item) for item in level if isinstance(item, str | bytes))
        nested = [item.values() if isinstance(item, dict) else item for item in level if isinstance(item, dict | list)]
        if size > MOST_ROW_BYTES:
            raise too_large(size)
        if not nested:
            return
        level = [item for items in nested for item in items]
    raise _too_deep()
