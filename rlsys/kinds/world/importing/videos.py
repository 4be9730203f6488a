"""A folder of videos, each of which is an episode. Their actions are in a table beside each, or in one for all."""

import unicodedata
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from rlsys.errors import InputError, blaming
from rlsys.kinds.world.importing import action_tables, decoding
from rlsys.kinds.world.importing.action_tables import ActionTable
from rlsys.kinds.world.importing.source import Choices, Recording, Source, Steps, split_named
from rlsys.utils.files import read_text

_SAME_RATE = 1.1  # frame rates within this factor pass for one

_SPREADSHEETS = (".xlsx", ".xlsm", ".xls", ".ods", ".numbers")
_OTHER_DATA = (".txt", ".json", ".npy", ".dat", ".pkl")

_Rows = tuple[ActionTable, Sequence[int]]


def open_videos(folder: Path, files: Sequence[Path], choices: Choices) -> Source:
    """Returns the videos among `files`, which lie in and below `folder`."""
    if choices.camera is not None:
        raise InputError("--camera: a video has only one; name the folder of that camera's videos as SOURCE")
    videos = [file for file in files if file.suffix.lower() in decoding.SUFFIXES]
    stems = {_stem(video) for video in videos}
    tables = [file for file in files if file.suffix.lower() in action_tables.SUFFIXES and not choices.wants_no_actions]
    own_tables = _by_stem([file for file in tables if _stem(file) in stems])
    texts = _by_stem([file for file in files if file.suffix.lower() == ".txt" and _stem(file) in stems])
    others = [file for file in tables if _stem(file) not in stems]
    notes = [f"{file} is the table of no video" for file in others] if own_tables else []
    if not tables and not choices.wants_no_actions:
        _refuse_unread_tables([file for file in files if file not in texts.values()])
    with blaming("SOURCE"):
        shared = {} if own_tables else _shared_rows(others, videos, notes)
        first_table = next((table for table, _ in shared.values()), None) or _first_readable(list(own_tables.values()))
    columns = first_table.action_columns(choices) if first_table else []
    if choices.actions and not columns and not choices.wants_no_actions:
        raise InputError(f"--actions: {folder} has no table of actions")
    if choices.fps and columns:
        raise InputError("--fps: would part the frames from their actions; thin both with --every")
    if not choices.fps and (warning := _unequal_rates(videos)):
        notes.append(warning)

    def read(video: Path) -> Steps:
        rows = shared.get(video)
        if own_table := own_tables.get(_stem(video)):
            table = ActionTable(own_table)
            rows = (table, range(len(table.rows)))
        if rows is None and columns:
            raise ValueError("it has no actions, and other videos have")
        if rows and choices.actions is None and {*(found := rows[0].action_columns(choices))} != {*columns}:
            raise ValueError(
                f"its actions are {', '.join(found)}, and not {', '.join(columns)}; name them in --actions"
            )
        actions, instruction, doubt = rows[0].read(rows[1], columns) if rows else (None, "", "")
        if text := texts.get(_stem(video)):
            instruction = read_text(text).strip()
        by_order = rows is not None and not rows[0].numbers_its_rows
        return Steps(decoding.all_frames(video, choices.fps), actions, instruction, doubt, by_order)

    def recording(video: Path) -> Recording:
        name = video.relative_to(folder)
        table = shared[video][0].file if video in shared else own_tables.get(_stem(video))
        files = [file for file in (video, table, texts.get(_stem(video))) if file]
        return Recording(name.as_posix(), files, partial(read, video), split_named(name.parts[:-1]))

    return Source("videos", list(map(recording, videos)), columns, notes=notes)


def _refuse_unread_tables(files: Sequence[Path]) -> None:
    """Raises InputError for a file that looks like a table of actions, in a format that is not read."""
    for file in files:
        if file.suffix.lower() in _SPREADSHEETS or (
            "action" in file.stem.lower() and file.suffix.lower() in _OTHER_DATA
        ):
            raise InputError(
                f"SOURCE: {file} is not read. If it holds the actions, save it as CSV; if not, give --actions none"
            )


def _shared_rows(files: Sequence[Path], videos: Sequence[Path], notes: list[str]) -> dict[Path, _Rows]:
    """Returns each video's rows in tables that name their videos. It adds to `notes` the names that are of none."""
    by_ending: dict[str, list[Path]] = {}
    for video in videos:
        for path in (video.as_posix(), video.with_suffix("").as_posix()):
            for ending in _endings(path):
                by_ending.setdefault(ending, []).append(video)
    rows: dict[Path, _Rows] = {}
    for file in files:
        try:
            table = ActionTable(file)
            named = table.rows_by_video()
        except ValueError as error:
            raise ValueError(f"{error}. If it holds no actions, move it away, or give --actions none") from None
        unknown = []
        for name, indices in named.items():
            matches = next((by_ending[ending] for ending in _endings(name) if ending in by_ending), [])
            matches = [video for video in matches if video.is_relative_to(file.parent)] or matches
            if len(matches) > 1:
                raise ValueError(f"{file}: the video {name!r} may be {matches[0]} or {matches[1]}; write its path")
            if not matches:
                unknown.append(name)
            elif rows.setdefault(matches[0], (table, indices))[1] is not indices:
                raise ValueError(f"{file}: {matches[0]} has rows under {name!r}, and under another name or table too")
        if len(unknown) == len(named):
            raise ValueError(f"{file} names none of the videos; its first is {unknown[0]!r}")
        if unknown:
            notes.append(f"{file} has rows for {len(unknown):,} videos that are missing, such as {unknown[0]!r}")
    return rows


def _endings(path: str) -> list[str]:
    """Returns a path, and then what is left without each further leading folder."""
    parts = _folded(path).replace("\\", "/").split("/")
    return ["/".join(parts[start:]) for start in range(len(parts))]


def _first_readable(files: Sequence[Path]) -> ActionTable | None:
    for file in files[:-1]:
        with suppress(ValueError):  # it is named when its video is imported
            return ActionTable(file)
    return ActionTable(files[-1]) if files else None


def _unequal_rates(videos: Sequence[Path]) -> str | None:
    """Returns a warning if a step from frame to frame takes much longer in some videos than in others."""
    rates = []
    for video in videos:
        try:
            rates.append(decoding.frame_rate(video))
        except InputError:
            raise
        except ValueError:  # it is named when it is imported
            continue
    known = [rate for rate in rates if rate]
    if not known or max(known) <= _SAME_RATE * min(known):
        return None
    return (
        f"the videos have from {min(known):.3g} to {max(known):.3g} frames a second, which a model cannot tell apart; "
        "for videos without actions, --fps gives all one rate"
    )


def _by_stem(files: Sequence[Path]) -> dict[str, Path]:
    by_stem: dict[str, Path] = {}
    for file in files:
        if (first := by_stem.setdefault(_stem(file), file)) != file:
            raise InputError(f"SOURCE: {first} and {file} are both for one video; keep one")
    return by_stem


def _stem(file: Path) -> str:
    """Returns what a video and the files that go with it have in common: `a.mp4`, `a.csv` and `a.mp4.csv` give `a`."""
    stem = file.with_suffix("")
    return _folded(str(stem.with_suffix("") if stem.suffix.lower() in decoding.SUFFIXES else stem))


def _folded(name: str) -> str:
    return unicodedata.normalize("NFC", name).lower()
