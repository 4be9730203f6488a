"""The files of `data.train` or `data.eval`, together with the images or episodes that the model reads through them."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rlsys.config.schema import Config
from rlsys.data.dataset import Attachments
from rlsys.data.images import is_image_file, source_of
from rlsys.data.tables.sources import open_table
from rlsys.data.tables.table import Row
from rlsys.kinds import possible_kinds


def attachments(config: Config, which: str) -> Attachments:
    """Returns what another machine needs to read the one source of `data.train` or `data.eval`. Raises ValueError.

    `model.kind: auto` here means that the kind is not known, and gives what a model of any kind would read.
    Images that a row names by an absolute path are left out, as the row would not lead to a copy.
    """
    kinds = possible_kinds(config)
    for kind in kinds:
        if files_of_kind := kind.data_files(Path(config.data.sources(which)[0].path)):
            return files_of_kind

    table = open_table(config.data, which)
    for shard in table.shards:
        if shard.size:
            try:
                shard.read(0)  # rows are parsed when they are drawn, and a link may lead to any file
            except ValueError as error:
                raise ValueError(f"{shard.name}, row 1: {error}") from None
    is_image: dict[Path, bool] = {}  # for each file that a row names as an image
    if any(kind.reads_image_files for kind in kinds):
        for index in range(len(table)):
            row = table[index]
            for file in _image_files([cell for kind in kinds for cell in kind.images_in_row(row)], row):
                if file not in is_image:
                    is_image[file] = is_image_file(file)
    return Attachments(
        files=[file for shard in table.shards for file in shard.files],
        media=[file for file in is_image if is_image[file]],
        not_images=[file for file in is_image if not is_image[file]],
    )


def _image_files(cells: list[Any], row: Row) -> Iterator[Path]:
    """Yields the existing files that these cells of the row name by a relative path."""
    items = [item for cell in cells for item in (cell if isinstance(cell, list) else [cell]) if item is not None]
    for item in items:
        try:
            source = source_of(item, row.folder)
        except ValueError:
            continue  # it names no file; a model that reads it refuses the row, with this cause
        if isinstance(source, Path) and os.path.isfile(source):  # noqa: PTH113 (it never raises)
            as_written = source_of(item, Path())
            if isinstance(as_written, Path) and not as_written.is_absolute():
                yield source
