"""Parquet, the Arrow files of `save_to_disk`, and data sets on the hub."""

import mmap
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.parquet

from rlsys.column_names import plain_names
from rlsys.data.tables.table import Shard
from rlsys.extras import import_extra


def read(path: Path) -> Shard:
    try:
        mapped = pyarrow.memory_map(str(path)) if path.suffix.lower() == ".arrow" else _unpacked(path)
        return _shard(str(path), path.parent, pyarrow.ipc.open_stream(mapped).read_all(), [path])
    except (OSError, ValueError, pyarrow.ArrowException) as error:
        raise ValueError(f"cannot read {path} as {path.suffix[1:].title()}: {error}") from None


def from_hub(name: str, subset: str | None, split: str) -> Shard:
    datasets = import_extra("datasets", "hub")
    try:
        loaded = datasets.load_dataset(name, subset, split=split)
    except Exception as error:
        cause = " ".join(str(error).split())[:300]
        raise ValueError(
            f"{name} is no file or folder, and the hub did not supply its split {split}: {cause}"
        ) from None
    return _shard(f"{name} ({split})", Path.cwd(), loaded.data.table, ())


def _unpacked(path: Path) -> Any:
    """Into a temporary file, so that a column of images need not fit in memory."""
    with pyarrow.parquet.ParquetFile(path) as source, tempfile.TemporaryFile() as file:
        with pyarrow.ipc.new_stream(file, source.schema_arrow) as writer:
            for batch in source.iter_batches(1024):
                writer.write_batch(batch)
        file.flush()
        return pyarrow.py_buffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))


def _shard(name: str, folder: Path, rows: Any, files: Sequence[Path]) -> Shard:
    plain_names(rows.column_names)
    return Shard(
        name, folder, len(rows), lambda at: rows.slice(at, 1).to_pylist(maps_as_pydicts="lossy")[0], files=files
    )
