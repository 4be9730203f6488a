"""Rows from Python: a function that yields them, a list, a data frame or a `datasets.Dataset`."""

import io
import math
import os
import random
from collections.abc import Iterable, Iterator, Mapping, Sized
from contextlib import contextmanager
from datetime import date
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from rlsys.config.data import SourceConfig
from rlsys.data.digests import digest
from rlsys.data.tables import arrow
from rlsys.data.tables.table import Shard
from rlsys.errors import InputError
from rlsys.utils.functions import describe_exception, load_function, named_arguments
from rlsys.utils.text import shown


def read(source: SourceConfig, seed: int) -> Shard:
    """Returns the rows that a source's function or object gives. Raises ValueError with the cause.

    A function gets `seed` if it names it, and Python's and NumPy's generators are seeded, so that a resume has the same
    rows.
    """
    name = source.path
    try:
        given: Any = load_function(name, "path")
    except InputError as error:
        raise ValueError(str(error).removeprefix("path: ")) from None
    with _seeded(seed):
        if callable(given):
            with _naming_errors(name):
                given = given(**named_arguments(given, {"seed": seed}) | source.args)
        if hasattr(given, "_fingerprint") and isinstance(given, Sized):
            return arrow.from_dataset(name, given)
        items = _items(name, given)
        with _naming_errors(name):
            # A sequence is all there, while a generator may never end.
            rows = list(items if isinstance(items, Sized) else islice(items, source.rows + 1))
    is_cut = not isinstance(items, Sized) and len(rows) > source.rows
    plain = [_row(f"{name}, row {number}", row) for number, row in enumerate(rows[: len(rows) - is_cut], 1)]
    return Shard(name, Path.cwd(), len(plain), plain.__getitem__, content=digest(plain), is_cut=is_cut)


def _items(name: str, given: Any) -> Iterable[Any]:
    if hasattr(given, "iterrows"):  # pandas, which has several marks for an empty cell
        return given.astype(object).where(given.notna(), None).to_dict("records")
    for method in ("to_dicts", "to_pylist"):  # Polars and Arrow
        if hasattr(given, method):
            return getattr(given, method)()
    if isinstance(given, Mapping):
        raise ValueError(f"{name} is a mapping of {shown(list(given))}; choose a split, or give a list of rows")
    if isinstance(given, str | bytes) or not isinstance(given, Iterable):
        raise ValueError(f"{name} must give rows, as a list or a generator of dicts does, not {shown(given)}")
    return given


def _row(where: str, row: Any) -> dict[str, Any]:
    if isinstance(row, str):
        return {"prompt": row}
    if not isinstance(row, Mapping):
        raise ValueError(f"{where}: must be a dict of columns, or a prompt's text, not {shown(row)}")
    try:
        return _plain(row)
    except (TypeError, RecursionError) as error:
        raise ValueError(f"{where}: {error}") from None


def _plain(value: Any) -> Any:
    """Returns a copy of a cell as a file would hold it. Raises TypeError for what none could."""
    if isinstance(value, np.ndarray | np.generic):
        return _plain(value.tolist())
    if isinstance(value, str | bytes | int | float | date | None):
        return None if isinstance(value, float) and math.isnan(value) else value
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Image.Image):
        value.save(file := io.BytesIO(), "PNG")
        return file.getvalue()
    raise TypeError(f"it holds a {type(value).__name__}; a cell is text, a number, an image, or a list or dict of such")


@contextmanager
def _naming_errors(name: str) -> Iterator[None]:
    try:
        yield
    except (Exception, SystemExit) as error:
        raise ValueError(f"{name} {describe_exception(error)}") from None


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    states = random.getstate(), np.random.get_state()
    random.seed(seed)
    np.random.seed(seed)
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
