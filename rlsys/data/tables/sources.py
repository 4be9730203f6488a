"""From `data.train` or `data.eval` to a table: a file, a folder of shards, or a data set on the hub."""

import re
from pathlib import Path

from rlsys.column_names import plain_name
from rlsys.config.paths import DATA_SUFFIXES
from rlsys.config.schema import DataConfig
from rlsys.data.tables import arrow, delimited, jsonl
from rlsys.data.tables.table import Shard, Table

_SPLITS = {"train": ("train",), "eval": ("validation", "valid", "val", "dev", "eval", "test")}
_NO_DATA = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json")


def prompt_names(data: DataConfig) -> tuple[str, ...]:
    return (plain_name(data.prompt_column),) if data.prompt_column else ("prompt", "input")


def open_table(data: DataConfig, role: str) -> Table:
    """`role` is `train` or `eval`."""
    source, split = getattr(data, role), getattr(data, f"{role}_split")
    if not Path(source).is_absolute() and not Path(source).is_file():
        if split is None and role == "eval":
            raise ValueError(f"name the held-out split of {source} in data.eval_split")
        table = Table([arrow.from_hub(source, data.subset, split or "train")])
    else:
        table = Table([_read(file, data) for file in data_files(Path(source), data, role)])
    if not len(table):
        raise ValueError(f"{source} has no rows")
    return table


def data_files(path: Path, data: DataConfig, role: str) -> list[Path]:
    """Where the names in a folder tell of splits, only those of one split."""
    if not path.is_dir():
        return [path]
    path = path / data.subset if data.subset else path
    names = sorted(file.relative_to(path) for file in path.rglob("*") if file.suffix.lower() in DATA_SUFFIXES)
    names = [name for name in names if name.name not in _NO_DATA and not any(p.startswith(".") for p in name.parts)]
    words = {name: set(re.split(r"[^a-z]+", str(name).lower())) for name in names}
    if split := getattr(data, f"{role}_split"):
        names = [name for name in names if re.search(rf"(?<![a-z]){re.escape(split)}(?![a-z])", str(name), re.I)]
    elif told := [word for own in _SPLITS.values() for word in own if any(word in words[name] for name in names)]:
        others = [str(name) for name in names if not words[name] & set(told)]
        if len(fitting := [word for word in told if word in _SPLITS[role]]) != 1 or others:
            raise ValueError(f"{path} has the splits {', '.join(told + others[:1])}; choose one in data.{role}_split")
        names = [name for name in names if fitting[0] in words[name]]
    if not names:
        raise ValueError(
            f"{path} has no {', '.join(DATA_SUFFIXES)} files" + (f" of the split {split}" if split else "")
        )
    if len(suffixes := sorted({name.suffix.lower() for name in names})) > 1:
        raise ValueError(f"{path} has {' and '.join(suffixes)} files, which may be copies; keep one kind in it")
    return [path / name for name in names]


def _read(path: Path, data: DataConfig) -> Shard:
    if (suffix := path.suffix.lower()) in (".parquet", ".arrow"):
        return arrow.read(path)
    return delimited.read(path, prompt_names(data)) if suffix in (".csv", ".tsv") else jsonl.read(path)
