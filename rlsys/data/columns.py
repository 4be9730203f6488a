"""Which column of a row serves as what, in the layouts of TRL, verl, OpenRLHF and Alpaca."""

import os
from dataclasses import dataclass
from typing import Any

from rlsys.config.data import DataConfig
from rlsys.config.schema import Config
from rlsys.data.answers import find_answer
from rlsys.data.column_names import IMAGE_COLUMNS, plain_name
from rlsys.data.images import image_suffixes, source_of
from rlsys.data.tables.sources import prompt_names
from rlsys.data.tables.table import Row
from rlsys.rollout.agents.tools import are_schemas

_IMAGES = ("images", "image")
_SUFFIXES = (*image_suffixes(), ".heic", ".avif")  # with two that are then refused by name
_BESIDE_AN_INSTRUCTION = ("context", "system", "history")  # data sets differ on where in the prompt these go


@dataclass(frozen=True)
class Columns:
    """A row whose prompt, images, completion and answer have been identified."""

    values: dict[str, Any]  # the row, with its `prompt`, `images` and `completion` under those names
    for_rewards: dict[str, Any]  # each column under its plain name, and as the file spells it
    roles: dict[str, str]  # by role, such as `prompt` or `answer`, the column that serves as it


def recognise(row: Row, config: Config) -> Columns:
    """Returns the row with the role of each column. Raises ValueError, naming the row, if a role is ambiguous."""
    source, content = _prompt(row, config.data)
    has_target = any(row.values.get(name) is not None for name in ("completion", "output"))
    if config.algorithm.supervised and not (has_target or config.data.prompt_column) and row.values.get("messages"):
        source, content = "messages", row.values["messages"]  # many sets repeat its first message as `prompt`
    for_rewards = {name: value for name, value in row.values.items() if name != "prompt" or source != "prompt"}
    for_rewards |= {spelling: row.values[name] for spelling, name in row.spellings.items() if name in for_rewards}
    replies = None
    if source == "messages" and isinstance(content, list) and row.values.get("completion") is None:
        content, replies = _split_conversation(content, row, config)
    if config.data.as_chat and isinstance(content, str) and content:
        content = [{"role": "user", "content": content}]
    if config.data.system_prompt and content:
        content = _with_system_message(content, config.data.system_prompt, row)
    values = row.values | {"prompt": content}
    roles = {"prompt": source}
    if image_column := _image_column(row, config):
        roles["images"] = image_column
        if config.data.image_column or image_column not in _IMAGES:
            values |= {"images": row.values[image_column], "image": None}
    if replies:
        roles["completion"] = "the assistant's turns in messages"
        values["completion"] = replies
    elif config.algorithm.supervised:
        roles["completion"] = "completion"
        if "output" in values and "completion" not in values:
            roles["completion"] = "output"
            values["completion"] = values["output"]
    if isinstance(content, list) and are_schemas(values.get("tools")):
        roles["tools"] = "tools"
    if config.rewards and (answer_column := find_answer(for_rewards, config.data.answer_column)[0]):
        roles["answer"] = answer_column
    return Columns(values, for_rewards, roles)


def _prompt(row: Row, data: DataConfig) -> tuple[str, Any]:
    """Returns the column of the prompt, and the prompt. Alpaca's is its instruction, an empty line, and its input."""
    values = row.values
    names = prompt_names(data)
    source = next((name for name in names if name in values), None)
    if source is None:
        raise ValueError(
            f"{row.where}: no {' or '.join(map(repr, names))} column; it has {', '.join(map(repr, values)) or 'none'}. "
            "Name the column in data.prompt_column"
        )
    if source != "instruction" or data.prompt_column:
        return source, values[source]
    instruction = values["instruction"]
    if unplaced := [name for name in _BESIDE_AN_INSTRUCTION if values.get(name)]:
        raise ValueError(
            f"{row.where}: it has an 'instruction' and a {unplaced[0]!r}; join them in a column 'prompt', or name the "
            "one to use in data.prompt_column"
        )
    parts = [part for part in (instruction, values.get("input")) if part is not None and str(part).strip()]
    if len(parts) > 1 and any(isinstance(part, list | dict) for part in parts):
        raise ValueError(f"{row.where}: 'instruction' or 'input' may be the prompt; name it in data.prompt_column")
    content = "\n\n".join(map(str, parts)) if len(parts) > 1 else next(iter(parts), instruction)
    return "instruction and input" if "input" in values else "instruction", content


def _split_conversation(messages: list[Any], row: Row, config: Config) -> tuple[list[Any], list[Any] | None]:
    """Returns a whole conversation as its prompt, and all from the assistant's first turn to its last."""
    turns = [
        index
        for index, message in enumerate(messages)
        if isinstance(message, dict) and message.get("role") == "assistant"
    ]
    if config.algorithm.supervised:
        if not turns or not turns[0]:
            problem = "begin with the assistant's turn" if turns else "hold no turn of the assistant's to train on"
            raise ValueError(f"{row.where}: the messages {problem}")
        return messages[: turns[0]], messages[turns[0] : turns[-1] + 1]
    if turns and turns[-1] == len(messages) - 1 and not config.data.prompt_column:
        raise ValueError(
            f"{row.where}: the messages end with the assistant's reply. algorithm.name=sft trains on that; for RL, "
            "leave it out, or have it continued with data.prompt_column=messages"
        )
    return messages, None


def _image_column(row: Row, config: Config) -> str | None:
    """Returns the column with the images that the model is shown, if one has them."""
    values = row.values
    if named := config.data.image_column:
        if plain_name(named) not in values:
            raise ValueError(f"{row.where}: no column {named!r} (data.image_column)")
        return plain_name(named)
    if not config.kind.sees_images:
        return None
    if usual := [name for name in _IMAGES if values.get(name)]:
        return usual[0]
    if any(_has_inline_image(value) for value in values.values()):
        return None
    candidates = [
        name
        for name, value in values.items()
        if _holds_images(value, row, must_exist=name not in IMAGE_COLUMNS) and name != "completion_images"
    ]
    if len(candidates) > 1 or (candidates and candidates[0] not in IMAGE_COLUMNS):
        raise ValueError(
            f"{row.where}: it has images in {' and in '.join(map(repr, candidates))}, and none in 'images' or "
            "'image'; name the column to show in data.image_column"
        )
    return candidates[0] if candidates else None


def _holds_images(value: Any, row: Row, *, must_exist: bool = False) -> bool:
    first = value[0] if isinstance(value, list) and value else value
    if isinstance(first, dict):
        return bool(first.get("bytes")) or _holds_images(
            first.get("path") or first.get("image"), row, must_exist=must_exist
        )
    if not isinstance(first, str):
        return isinstance(first, bytes)
    if first.startswith("data:image/"):
        return True
    if not first.strip().lower().endswith(_SUFFIXES):
        return False
    try:
        return not must_exist or os.path.isfile(source_of(first, row.folder))  # noqa: PTH113 (it never raises)
    except ValueError:  # a URL, or a text that is too long for a path
        return first.startswith(("http://", "https://"))


def _has_inline_image(messages: Any) -> bool:
    """Returns whether a value is a list of messages with an image's path, URL or bytes inside."""
    return any(map(named_image, message_parts(messages)))


def message_parts(value: Any) -> list[dict[str, Any]]:
    """Returns the content parts of all messages in a list, or [] for any other value."""
    messages = value if isinstance(value, list) else []
    contents = [message.get("content") for message in messages if isinstance(message, dict)]
    return [part for content in contents if isinstance(content, list) for part in content if isinstance(part, dict)]


def named_image(part: dict[str, Any]) -> Any:
    """Returns the `image`, `path` or `url` of a message's content part, or None."""
    return part.get("image") or part.get("path") or part.get("url")


def _with_system_message(content: Any, text: str, row: Row) -> Any:
    """Returns a prompt's messages after a system message of `text`, unless they begin with one of their own."""
    if isinstance(content, str):
        raise ValueError(f"{row.where}: data.system_prompt needs a prompt of messages; data.as_chat=true makes it one")
    if not isinstance(content, list) or not isinstance(content[0], dict):
        return content  # which is refused later, with its cause
    if content[0].get("role") in ("system", "developer"):
        return content
    return [{"role": "system", "content": text}, *content]
