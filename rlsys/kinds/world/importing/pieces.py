"""Writing one recording as episode files, while it is decoded."""

import hashlib
import re
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from rlsys.errors import RunError
from rlsys.kinds.world.episodes import Episode, action_rows, episode_bytes, fit_frame
from rlsys.kinds.world.importing.source import Recording, Steps
from rlsys.utils.files import write_bytes

_FEWEST_FRAMES = 3  # two to see, and one to predict


@dataclass(frozen=True)
class Shaping:
    """How a recording becomes files: the options of the command of these names."""

    size: tuple[int, int]
    crop: float
    every: int
    piece: int


@dataclass(frozen=True)
class Piece:
    """One written file."""

    file: str
    sha256: str
    start: int  # its first frame, among the recording's that are kept
    frames: int
    action_values: int
    has_instruction: bool
    last_frame_has_row: bool | None = None  # of a recording whose actions are placed by their order alone


def write_pieces(recording: Recording, shaping: Shaping, folder: Path) -> list[Piece]:
    """Writes the recording into `folder`, and holds at most two pieces' frames. Raises ValueError if it is damaged."""
    steps = recording.read()
    actions = None if steps.actions is None else _joined(steps.actions, shaping.every)
    pieces: list[Piece] = []
    kept: list[np.ndarray] = []

    def write(count: int) -> None:
        start = len(pieces) * shaping.piece
        rows = np.zeros((count, 1)) if actions is None else actions[start : start + count]
        if len(rows) < count - 1:
            return  # the frames outnumber the actions, which is reported once all are counted
        episode = Episode(np.stack(kept[:count]), action_rows(rows, count), steps.instruction)
        pieces.append(_write(episode, folder, recording.id, start))

    decoded = 0
    for picture in steps.frames:
        if decoded % shaping.every == 0:
            kept.append(fit_frame(picture, shaping.size, shaping.crop))
        decoded += 1
        if len(kept) == 2 * shaping.piece:
            write(shaping.piece)
            del kept[: shaping.piece]
    _check_actions(steps, decoded)
    if len(kept) < _FEWEST_FRAMES:
        raise ValueError(f"it gives {len(kept)} frames, and the shortest clip has {_FEWEST_FRAMES}")
    write(len(kept))
    if steps.actions is None or not steps.is_placed_by_order:
        return pieces
    return [replace(piece, last_frame_has_row=len(steps.actions) == decoded) for piece in pieces]


def _joined(actions: np.ndarray, every: int) -> np.ndarray:
    """Returns the actions with each `every` rows side by side, which lead from one kept frame to the next."""
    whole = actions[: len(actions) // every * every].reshape(-1, every * actions.shape[1])
    # A table gives floats, and whole numbers too large for float32 must stay apart.
    return whole.astype(np.int64) if np.isfinite(whole).all() and (whole == whole.astype(np.int64)).all() else whole


def _check_actions(steps: Steps, frames: int) -> None:
    if steps.actions is None:
        return
    rows = len(steps.actions)
    if rows not in (frames, frames - 1):
        raise ValueError(f"it has {frames} frames and {rows} actions, so they cannot be matched")
    if steps.doubt and rows < frames:
        raise ValueError(
            f"it has {frames} frames and {rows} actions, and {steps.doubt}, so it is unclear which frame has none; "
            "in a column frame, number each action by the frame that it starts from, counted from 0"
        )
    # No clip uses the first row, nor that of the last frame.
    is_bad = ~np.isfinite(steps.actions[1 : frames - 1]).all(1)
    if is_bad.any():
        raise ValueError(f"the action of its frame {is_bad.argmax() + 1}, counted from 0, is empty or not finite")


def _write(episode: Episode, folder: Path, recording_id: str, start: int) -> Piece:
    content = episode_bytes(episode)
    sha256 = hashlib.sha256(content).hexdigest()
    # Named by its content too, so that a later import never changes a file that the manifest names.
    name = f"{re.sub(r'[^A-Za-z0-9]+', '-', recording_id)[-80:].strip('-')}-{start}-{sha256[:12]}.npz".lstrip("-")
    try:
        write_bytes(folder / name, content)
    except OSError as error:  # no fault of this recording, so it must not pass for one
        raise RunError(f"cannot write to {folder}: {error.strerror}. The same command resumes") from None
    return Piece(name, sha256, start, len(episode.images), episode.actions.shape[1], bool(episode.instruction))
