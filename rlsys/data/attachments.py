"""The files of `data.train` or `data.eval`, together with the files that they name."""

import json
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from rlsys.column_names import plain_name
from rlsys.config.schema import DataConfig
from rlsys.data.tables.sources import image_names, open_table, prompt_names
from rlsys.episodes import MANIFEST, read_manifest
from rlsys.files import read_text
from rlsys.images import source_of

_LOOKED_AT = 1000  # rows, after which data without images is taken to have none


def attachments(data: DataConfig, which: str) -> list[Path]:
    """Without images that have an absolute path. Raises ValueError with the cause."""
    path = Path(getattr(data, which))
    if _is_manifest(file := path / MANIFEST if path.is_dir() else path, data):
        return [file, *(file.parent / case.file.relative_to(file.parent.resolve()) for case in read_manifest(file))]
    table, images = open_table(data, which), list[Path]()
    keys = image_names(data)
    for at in range(len(table)):
        if at >= _LOOKED_AT and not images and len(table) > 10 * _LOOKED_AT:
            break
        for item in _images((row := table[at]).values, keys):
            try:
                source = source_of(item, row.folder)
            except ValueError:
                continue  # for a text model, such a column is no image; otherwise the plan has the message
            if isinstance(source, Path) and source.is_relative_to(row.folder) and os.path.isfile(source):  # noqa: PTH113
                images.append(source)
    return [file for shard in table.shards for file in shard.files] + images


def _is_manifest(path: Path, data: DataConfig) -> bool:
    """One object with a list of cases, as against rows that have such a column."""
    if path.suffix.lower() != ".json" or not path.is_file() or not (text := read_text(path)).lstrip().startswith("{"):
        return False
    with suppress(ValueError, RecursionError):  # one object a line; otherwise the table's reader has the message
        return "cases" in (content := json.loads(text)) and {*map(plain_name, content)}.isdisjoint(prompt_names(data))
    return False


def _images(value: Any, keys: tuple[str, ...]) -> Iterator[Any]:
    if isinstance(value, list):
        for item in value:
            yield from _images(item, keys)
    elif isinstance(value, dict) and value.get("type") == "image":
        yield value
    elif isinstance(value, dict):
        for key, item in value.items():
            yield from (item if isinstance(item, list) else [item]) if key in keys else _images(item, keys)
