"""From `data.train` or `data.eval` to a table: a file, a folder of shards, a data set on the hub, or Python."""

from collections.abc import Collection
from dataclasses import replace
from functools import partial
from pathlib import Path

from rlsys.config.data import DataConfig
from rlsys.data.column_names import IMAGE_COLUMNS, plain_name
from rlsys.data.tables import arrow, delimited, jsonl, python_rows
from rlsys.data.tables.decoding import decode_row
from rlsys.data.tables.folders import choose_files
from rlsys.data.tables.table import Shard, Table
from rlsys.utils.functions import names_rows_function


def prompt_names(data: DataConfig) -> tuple[str, ...]:
    """Returns the plain names of the columns that may hold the prompt, best first."""
    return (plain_name(data.prompt_column),) if data.prompt_column else ("prompt", "instruction", "input", "messages")


def image_names(data: DataConfig) -> tuple[str, ...]:
    """Returns the plain names of the columns that may hold images."""
    return (plain_name(data.image_column), *IMAGE_COLUMNS) if data.image_column else IMAGE_COLUMNS


def open_table(data: DataConfig, role: str, seed: int = 0) -> Table:
    """Returns the rows of `data.train` or `data.eval`, which has one source. `seed` is for a function of rows."""
    (source,) = data.sources(role)
    decode = partial(decode_row, prompt_names=prompt_names(data), image_names=image_names(data))
    table = Table([python_rows.read(source, seed)] if names_rows_function(source.path) else _shards(data, role), decode)
    if not len(table):
        raise ValueError(f"{source.path} has no rows")
    return table


def _shards(data: DataConfig, role: str) -> list[Shard]:
    source = data.sources(role)[0].path
    split = getattr(data, f"{role}_split")
    path = Path(source)
    if not path.is_absolute() and not path.is_file():
        if split is None and role == "eval":
            raise ValueError(f"name the held-out split of {source} in data.eval_split")
        return [arrow.from_hub(source, data.subset, split or "train")]
    if not path.is_dir():
        return [read_file(path, prompt_names(data))]
    files = choose_files(path, data.subset, split, role)
    return [replace(read_file(file.path, prompt_names(data)), files=[file.path, *file.listed_in]) for file in files]


def read_file(path: Path, header_names: Collection[str]) -> Shard:
    """Returns the rows of one file. In CSV and TSV, the header is the first line with one of `header_names`."""
    suffix = path.suffix.lower()
    if suffix in (".parquet", ".arrow"):
        return arrow.read(path)
    if suffix in (".csv", ".tsv"):
        return delimited.read(path, header_names)
    return jsonl.read(path)
