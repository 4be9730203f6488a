"""Telling a row's prompt and images from its other columns, in the layouts of TRL, verl and OpenRLHF."""

from typing import Any

from rlsys.column_names import plain_name
from rlsys.config.schema import DataConfig
from rlsys.data.tables.sources import prompt_names
from rlsys.data.tables.table import Row


def recognised(row: Row, data: DataConfig) -> tuple[dict[str, Any], dict[str, Any]]:
    """The row with `prompt` and `images` under those names, and the columns for the rewards, under both spellings."""
    values, names = row.values, prompt_names(data)
    if (source := next((name for name in names if name in values), None)) is None:
        raise ValueError(
            f"{row.where}: no {' or '.join(map(repr, names))} column; it has {', '.join(map(repr, values)) or 'none'}. "
            "Name the column in data.prompt_column"
        )
    columns = {name: value for name, value in values.items() if name != "prompt" or source != "prompt"}
    columns |= {spelling: values[name] for spelling, name in row.spellings.items() if name in columns}
    content = values[source]
    if data.as_chat and isinstance(content, str) and content:
        content = [{"role": "user", "content": content}]
    images = {}
    if data.image_column:
        if plain_name(data.image_column) not in values:
            raise ValueError(f"{row.where}: no column {data.image_column!r} (data.image_column)")
        images = {"images": values[plain_name(data.image_column)], "image": None}
    return values | images | {"prompt": content}, columns
