"""A data file together with the files that it names."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rlsys.data.prompts import read_rows
from rlsys.episodes import MANIFEST, read_manifest
from rlsys.images import source_of

_IMAGE_KEYS = ("image", "images", "completion_images")


def attachments(path: Path) -> list[Path]:
    """Without images that have an absolute path. Raises ValueError with the cause."""
    if path.is_dir() or _is_manifest(path):
        file = path / MANIFEST if path.is_dir() else path
        return [file, *(file.parent / case.file.relative_to(file.parent.resolve()) for case in read_manifest(file))]
    found = [path]
    for _, row in read_rows(path):
        for item in _images(row):
            try:
                source = source_of(item, path.parent)
            except ValueError:
                continue  # for a text model, such a column is no image; otherwise the plan has the message
            if isinstance(source, Path) and source.is_relative_to(path.parent) and os.path.isfile(source):  # noqa: PTH113
                found.append(source)
    return found


def _is_manifest(path: Path) -> bool:
    with path.open("rb") as stream:
        return path.suffix.lower() == ".json" and b'"cases"' in stream.read().replace(b"\0", b"")


def _images(value: Any) -> Iterator[Any]:
    if isinstance(value, list):
        for item in value:
            yield from _images(item)
    elif isinstance(value, dict) and value.get("type") == "image":
        yield value
    elif isinstance(value, dict):
        for key, item in value.items():
            yield from (item if isinstance(item, list) else [item]) if key in _IMAGE_KEYS else _images(item)
