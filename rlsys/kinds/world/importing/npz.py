"""A folder of NPZ files, one for each episode, with the arrays `image` and `action` as RLVR-World writes them."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

from rlsys.errors import InputError
from rlsys.kinds.world.episodes import open_arrays
from rlsys.kinds.world.importing.source import (
    INSTRUCTION_NAMES,
    Choices,
    Recording,
    Source,
    Steps,
    choose_actions,
    choose_camera,
    joined_actions,
    split_named,
)


def open_npz(folder: Path, files: Sequence[Path], choices: Choices) -> Source:
    """Returns the episodes in `files`, which lie in and below `folder`. The first whole one shows the fields."""
    cameras, numeric, pickled = _fields(files)
    camera = choose_camera(cameras, choices)
    actions = choose_actions(numeric, choices)

    instructions = [name for name in INSTRUCTION_NAMES if name not in pickled]
    notes = [f"the array {name!r} is pickled, and so is not read" for name in pickled]

    def recording(file: Path) -> Recording:
        name = file.relative_to(folder)
        prefix = file.name.partition("_eps_")[0]  # as in train_eps_00000000.npz
        split = split_named([*name.parts[:-1], prefix])
        return Recording(name.as_posix(), [file], partial(_read, file, camera, actions, instructions), split)

    return Source("NPZ", list(map(recording, files)), actions, camera, notes)


def _fields(files: Sequence[Path]) -> tuple[list[str], list[str], list[str]]:
    """Returns the names of the arrays of frames, of those with numbers for each frame, and of the pickled ones."""
    for file in files:
        cameras = []
        numeric = []
        pickled = []
        with suppress(ValueError), open_arrays(file) as arrays:  # a damaged file is named when it is imported
            for name in arrays:
                try:
                    array = np.asarray(arrays[name])
                except ValueError:
                    pickled.append(name)
                    continue
                if _is_frames(array):
                    cameras.append(name)
                elif _is_numeric(array):
                    numeric.append(name)
            if cameras:
                return cameras, numeric, pickled
    raise InputError(f"SOURCE: no NPZ file, such as {files[0]}, has an array of uint8 [frames, height, width, 3]")


def _read(file: Path, camera: str, actions: Sequence[str], instructions: Sequence[str]) -> Steps:
    with open_arrays(file) as arrays:
        if lacking := [name for name in (camera, *actions) if name not in arrays]:
            raise ValueError(f"it has no array {lacking[0]!r}")
        frames = np.asarray(arrays[camera])
        columns = [np.asarray(arrays[name]) for name in actions]
        cells: list[object] = next((np.ravel(arrays[name]).tolist() for name in instructions if name in arrays), [])
    if not _is_frames(frames):
        raise ValueError(f"{camera} must be uint8 [frames, height, width, 3], not {frames.dtype} {list(frames.shape)}")
    for name, column in zip(actions, columns, strict=True):
        if not _is_numeric(column):
            raise ValueError(f"{name} must be numbers [frames, values], not {column.dtype} {list(column.shape)}")
    texts = [text.decode() if isinstance(text, bytes) else text for text in cells if isinstance(text, str | bytes)]
    return Steps(map(Image.fromarray, frames), joined_actions(columns), next(filter(None, texts), ""))


def _is_frames(array: np.ndarray) -> bool:
    return array.dtype == np.uint8 and array.ndim == 4 and array.shape[-1] == 3 and array.size > 0


def _is_numeric(array: np.ndarray) -> bool:
    return array.dtype.kind in "biuf" and array.ndim in (1, 2) and array.size > 0
