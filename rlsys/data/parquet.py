"""Reading Parquet, in which `datasets` stores columns of images."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.parquet


def read_rows(path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each row, with words that say where it is. Raises ValueError with the file."""
    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            rows = (row for batch in file.iter_batches(256) for row in batch.to_pylist())
            yield from ((f"{path}, row {number}", row) for number, row in enumerate(rows, 1))
    except (OSError, pyarrow.ArrowException) as error:
        raise ValueError(f"cannot read {path} as Parquet: {error}") from None
