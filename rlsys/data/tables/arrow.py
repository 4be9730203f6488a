"""Parquet, Arrow files, and data sets on the hub."""

import json
import mmap
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow
import pyarrow.parquet

from rlsys.data.column_names import plain_names
from rlsys.data.tables.json_text import parse_json
from rlsys.data.tables.structs import Struct
from rlsys.data.tables.table import Shard
from rlsys.utils.imports import import_extra

_FEATHER_START = b"ARROW1"
_LARGEST_EXACT_FLOAT32 = 1 << 24


def read(path: Path) -> Shard:
    """Returns the rows of a `.parquet` or `.arrow` file."""
    try:
        rows = _mapped_arrow(path) if path.suffix.lower() == ".arrow" else _unpacked_parquet(path)
        plain_names(rows.column_names)
    except (OSError, ValueError, pyarrow.ArrowException) as error:
        raise ValueError(f"cannot read {path} as {path.suffix[1:].title()}: {error}") from None
    return Shard(str(path), path.parent, len(rows), lambda index: _cells(rows.slice(index, 1)), files=[path])


def from_hub(name: str, subset: str | None, split: str) -> Shard:
    """Returns the rows of one split of a hub data set."""
    datasets = import_extra("datasets", "hub")
    try:
        loaded = datasets.load_dataset(name, subset, split=split)
    except Exception as error:
        cause = " ".join(str(error).split())[:300]
        raise ValueError(
            f"{name} is no file or folder, and the hub did not supply its split {split}: {cause}"
        ) from None
    return from_dataset(f"{name} ({split})", loaded)


def from_dataset(name: str, dataset: Any) -> Shard:
    """Returns the rows of a `datasets.Dataset`."""
    if dataset.format["type"] == "custom":
        raise ValueError(f"{name} has a transform, which would not be applied; use `map` in its place")
    # Indexing follows the data set's indices mapping, which its underlying table knows nothing of.
    rows = dataset.with_format("arrow")
    return Shard(name, Path.cwd(), len(rows), lambda index: _cells(rows[index]), content=dataset._fingerprint)


def _mapped_arrow(path: Path) -> pyarrow.Table:
    """Memory-maps either Arrow format: the stream of `datasets`, or the Feather file of pandas and Polars."""
    file = pyarrow.memory_map(str(path))
    is_feather = file.read(len(_FEATHER_START)) == _FEATHER_START
    file.seek(0)
    return (pyarrow.ipc.open_file(file) if is_feather else pyarrow.ipc.open_stream(file)).read_all()


def _unpacked_parquet(path: Path) -> pyarrow.Table:
    """Unpacks Parquet into a memory-mapped temporary file, so that a column of images need not fit in memory."""
    with pyarrow.parquet.ParquetFile(path) as source, tempfile.TemporaryFile() as file:
        with pyarrow.ipc.new_stream(file, source.schema_arrow) as writer:
            for batch in source.iter_batches(1024):
                writer.write_batch(batch)
        file.flush()
        mapped = pyarrow.py_buffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    return pyarrow.ipc.open_stream(mapped).read_all()


def _cells(row: pyarrow.Table) -> dict[str, Any]:
    """Returns the cells of a table of one row."""
    cells = row.to_pylist(maps_as_pydicts="lossy")[0]
    return {field.name: _as_written(cells[field.name], field.type) for field in row.schema}


def _as_written(value: Any, arrow_type: pyarrow.DataType) -> Any:
    """Takes what Arrow gives for a value of `arrow_type`, and gives what JSON would have for it."""
    if value is None:
        return None
    if isinstance(arrow_type, pyarrow.BaseExtensionType):
        if arrow_type.extension_name == "arrow.json":  # the `Json` feature of `datasets`
            return _from_json(value)
        return _as_written(value, arrow_type.storage_type)
    if pyarrow.types.is_dictionary(arrow_type):
        return _as_written(value, arrow_type.value_type)
    if pyarrow.types.is_map(arrow_type):
        return {key: _as_written(item, arrow_type.item_type) for key, item in value.items()}
    if pyarrow.types.is_struct(arrow_type) and isinstance(value, dict):
        return Struct((field.name, _as_written(value[field.name], field.type)) for field in arrow_type)
    if isinstance(value, list) and hasattr(arrow_type, "value_type"):  # any of Arrow's five kinds of list
        item_type = arrow_type.value_type
        return [_as_written(item, item_type) for item in value]
    if pyarrow.types.is_decimal(arrow_type):
        return parse_json(f"{value:f}")
    if pyarrow.types.is_float32(arrow_type):
        return _shortest(value, np.float32)
    if pyarrow.types.is_float16(arrow_type):
        return _shortest(value, np.float16)
    return value


def _shortest(value: float, precision: Callable[[float], Any]) -> float:
    """Returns the number with the fewest digits that is `value` at that precision: 0.1 for 0.10000000149."""
    if float(value).is_integer() and abs(value) <= _LARGEST_EXACT_FLOAT32:
        return float(value)  # a float16 4112 would become 4110
    return float(str(precision(value)))


def _from_json(text: str) -> Any:
    try:
        return parse_json(text)
    except json.JSONDecodeError as error:
        if text.lstrip().startswith(("{", "[")):
            raise ValueError(f"a cell of the type JSON is not valid JSON ({error}): {text!r:.80}") from None
        return text  # `datasets` stores a string such as 007 without quotes, since its parser takes it for a number
