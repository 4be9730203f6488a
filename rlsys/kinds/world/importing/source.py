"""What the reader of a format gives, and how it chooses among the fields of the data."""

import re
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from PIL import Image

from rlsys.data.column_names import plain_name
from rlsys.data.tables.file_names import SPLIT_WORDS
from rlsys.errors import InputError
from rlsys.kinds.world.episodes import TRAIN

INSTRUCTION_NAMES = ("instruction", "language_instruction", "natural_language_instruction", "task")


@dataclass(frozen=True)
class Choices:
    """The options of the command that a reader needs. None leaves the choice to it."""

    camera: str | None = None
    actions: Sequence[str] | None = None
    fps: float | None = None

    @property
    def wants_no_actions(self) -> bool:
        return list(map(plain_name, self.actions or ())) == ["none"]


@dataclass(frozen=True)
class Steps:
    """What one recording holds. Row t of the `actions` leads from frame t to the next."""

    frames: Iterable[Image.Image]  # decoded as they are asked for
    actions: np.ndarray | None  # numbers [frames or one fewer, values]
    instruction: str = ""
    doubt: str = ""  # why, if the actions are one fewer than the frames, the missing one need not be the last
    is_placed_by_order: bool = False  # its actions are rows of a table that does not number them


@dataclass(frozen=True)
class Recording:
    """One episode of a source. If it is damaged, `read` or its frames raise ValueError with the cause."""

    id: str
    files: Sequence[Path]  # it is imported again when one of them changes
    read: Callable[[], Steps]
    split: str | None = None  # where the source has one for it


@dataclass(frozen=True)
class Source:
    """The recordings of a data set, and the fields that are read of them."""

    format: str
    recordings: Sequence[Recording]
    actions: Sequence[str]  # in the order in which they are joined
    camera: str | None = None
    notes: Sequence[str] = field(default_factory=list)


def choose_camera(cameras: Sequence[str], choices: Choices) -> str:
    """Returns the camera that was asked for, the only one, or the one named `image`. Otherwise it lists them."""
    if choices.camera is not None:
        return _named(choices.camera, cameras, "--camera")
    if not cameras:
        raise InputError("SOURCE: it has no field with colour images")
    usual = cameras if len(cameras) == 1 else [name for name in cameras if _parts(name)[-1] == "image"]
    if len(usual) != 1:
        raise InputError(f"--camera: the source has several; choose one of {', '.join(cameras)}")
    return usual[0]


def choose_actions(fields: Sequence[str], choices: Choices) -> list[str]:
    """Returns the numeric fields that make up an action: those asked for, or else `action` or its parts, sorted."""
    if choices.wants_no_actions:
        return []
    if choices.actions is not None:
        return [_named(name, fields, "--actions") for name in choices.actions]
    whole = [name for name in fields if _parts(name) in (["action"], ["actions"])]
    chosen = whole[:1] or sorted(name for name in fields if _parts(name)[0] in ("action", "actions"))
    if not chosen:
        raise InputError(f"--actions: no field is named action; choose among {', '.join([*fields, 'none'])}")
    return chosen


def joined_actions(columns: Sequence[np.ndarray]) -> np.ndarray | None:
    """Returns fields [rows, ...] side by side as [rows, values], or None if there are none."""
    if len({len(column) for column in columns}) > 1:
        raise ValueError(f"its action fields have {' and '.join(str(len(column)) for column in columns)} rows")
    return np.concatenate([column.reshape(len(column), -1) for column in columns], 1) if columns else None


def split_named(words: Collection[str]) -> str | None:
    """Returns the split that one of `words`, such as the folders on a path, stands for."""
    for word in map(str.lower, words):
        if word in SPLIT_WORDS["train"]:
            return TRAIN
        if word in SPLIT_WORDS["eval"]:
            return word
    return None


def _named(wanted: str, fields: Sequence[str], flag: str) -> str:
    """Returns the field that has this name, or else the one whose name ends in it."""
    parts = _parts(wanted)
    matches = [name for name in fields if _parts(name) == parts]
    matches = matches or [name for name in fields if _parts(name)[-len(parts) :] == parts]
    if len(matches) != 1:
        problem = "several fields end in" if matches else "there is no field"
        raise InputError(f"{flag}: {problem} {wanted!r}; choose among {', '.join(matches or fields) or 'none'}")
    return matches[0]


def _parts(name: str) -> list[str]:
    return re.split("[./]", plain_name(name))
