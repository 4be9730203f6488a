"""The command `rlsys world import`: finding the format, importing each recording, and splitting them."""

import hashlib
import re
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from rlsys.errors import InputError, blaming
from rlsys.kinds.world.episodes import HELD_OUT, IMPORT_SETTINGS, MANIFEST, TRAIN, read_manifest, write_manifest
from rlsys.kinds.world.importing import action_tables, decoding
from rlsys.kinds.world.importing.journal import open_journal
from rlsys.kinds.world.importing.lerobot import INFO, open_lerobot
from rlsys.kinds.world.importing.npz import open_npz
from rlsys.kinds.world.importing.pieces import Piece, Shaping, write_pieces
from rlsys.kinds.world.importing.rlds import SHARD, open_rlds
from rlsys.kinds.world.importing.source import Choices, Source
from rlsys.kinds.world.importing.videos import open_videos
from rlsys.reporting.terminal import Terminal
from rlsys.utils.folders import users_files

_SECONDS_BETWEEN_LINES = 10
_PIECE_FILE = re.compile(r"(.*-)?\d+-[0-9a-f]{12}\.npz")


def import_episodes(
    source: Path,
    destination: Path,
    *,
    camera: str | None,
    actions: Sequence[str] | None,
    size: tuple[int, int],
    crop: float,
    every: int,
    fps: float | None,
    held_out: float,
    piece: int,
    seed: int,
) -> None:
    """Writes the episodes of `source` and their manifest into `destination`, or goes on with an earlier import there.

    A damaged episode is skipped, and is named on the terminal and in the manifest.
    """
    terminal = Terminal()
    opened = _open_source(source, Choices(camera, actions, fps))
    shaping = Shaping(size, crop, every, piece)
    fields = {"format": opened.format, "camera": opened.camera, "actions": ", ".join(opened.actions) or "none"}
    terminal.facts({"episodes": f"{len(opened.recordings):,}"} | {key: text for key, text in fields.items() if text})
    for note in opened.notes:
        terminal.say(f"warning: {note}")
    settings: dict[str, Any] = {"source": str(source.resolve()), **fields, **asdict(shaping)}
    settings |= {"fps": fps, "held_out": held_out, "seed": seed}
    skipped: dict[str, str] = {}

    def skip(recording_id: str, cause: str) -> None:
        skipped[recording_id] = cause
        terminal.say(f"skipped {recording_id}: {cause}")

    with open_journal(destination, settings) as journal:
        next_line = time.monotonic() + _SECONDS_BETWEEN_LINES
        with terminal.progress(0, len(opened.recordings), "importing"):
            for done, recording in enumerate(opened.recordings, 1):
                try:
                    if not journal.has(recording):
                        journal.add(recording, write_pieces(recording, shaping, destination))
                except InputError:
                    raise
                except (ValueError, OSError) as error:
                    stays = "; what was imported of it earlier stays" if recording.id in journal.imported else ""
                    skip(recording.id, f"{error}{stays}")
                terminal.advance(done)
                if time.monotonic() > next_line:
                    terminal.say(f"{done:,} of {len(opened.recordings):,} episodes")
                    next_line = time.monotonic() + _SECONDS_BETWEEN_LINES
        written = {name: entry.pieces for name, entry in journal.imported.items()}
        if gone := written.keys() - {recording.id for recording in opened.recordings}:
            terminal.say(
                f"{len(gone):,} episodes of an earlier import, such as {min(gone)}, have left the source. They stay."
            )
        misfits = _misfits(written)
        for recording_id, cause in misfits.items():
            skip(recording_id, cause)
        stated = {name: journal.imported[name].split for name in sorted(written.keys() - misfits.keys())}
        if not stated:
            raise InputError(f"SOURCE: none of the {len(skipped):,} episodes of {source} could be imported")
        splits = _splits(stated, _earlier_splits(destination), held_out, seed)
        write_manifest(destination, source.resolve().name, _cases(written, splits, terminal), skipped=skipped)
        _remove_leftovers(destination, written)
    _summarise(terminal, destination, splits, [piece for name in splits for piece in written[name]], len(skipped))


def _open_source(source: Path, choices: Choices) -> Source:
    """Returns the recordings of a folder, or of one file, in whichever format it has."""
    if not source.exists():
        raise InputError(f"SOURCE: {source} does not exist; a data set on the hub must be downloaded first")
    if (source / INFO).is_file():
        _refuse_fps(choices)
        return open_lerobot(source, choices)
    folder = source if source.is_dir() else source.parent
    with blaming("SOURCE"):
        files = users_files(folder) if source.is_dir() else _with_companions(source)
    imports = {file.parent for file in files if file.name == IMPORT_SETTINGS and file.parent != folder}
    files = [file for file in files if file.parent not in imports]
    if nested := next((file for file in files if file.parts[-2:] == INFO.parts), None):
        raise InputError(f"SOURCE: {nested.parents[1]} is a LeRobot data set; import it by itself")
    found = {
        "TFRecord shards": [file for file in files if SHARD.fullmatch(file.name)],
        "NPZ files": [file for file in files if file.suffix.lower() == ".npz"],
        "videos": [file for file in files if file.suffix.lower() in decoding.SUFFIXES],
    }
    present = [f"{name} such as {of_format[0]}" for name, of_format in found.items() if of_format]
    if not present:
        raise InputError(
            f"SOURCE: {source} has no {INFO} of LeRobot's, no .tfrecord shards, no .npz files, and no videos "
            f"({', '.join(decoding.SUFFIXES)})"
        )
    if len(present) > 1:
        raise InputError(f"SOURCE: {source} has {' and '.join(present)}; name a folder with only one of these")
    if found["videos"]:
        return open_videos(folder, files, choices)
    _refuse_fps(choices)
    if found["NPZ files"]:
        return open_npz(folder, found["NPZ files"], choices)
    return open_rlds(folder, found["TFRecord shards"], choices)


def _with_companions(file: Path) -> list[Path]:
    """Returns a file, with the table and the text of the same name if it is a video."""
    suffixes = (*action_tables.SUFFIXES, ".txt") if file.suffix.lower() in decoding.SUFFIXES else ()
    return [
        file,
        *(path for path in file.parent.iterdir() if path.stem == file.stem and path.suffix.lower() in suffixes),
    ]


def _refuse_fps(choices: Choices) -> None:
    if choices.fps:
        raise InputError("--fps: is for a folder of videos; thin frames and actions with --every")


def _misfits(written: Mapping[str, Sequence[Piece]]) -> dict[str, str]:
    """Returns the cause for each recording that repeats another, or whose actions are unlike those of most."""
    widths = Counter(pieces[0].action_values for pieces in written.values())
    endings = Counter(pieces[0].last_frame_has_row for pieces in written.values())
    usual_ending = endings[True] >= endings[False]
    firsts: dict[tuple[str, ...], str] = {}
    causes = {}
    for name, pieces in written.items():
        usual = widths.most_common(1)[0][0]
        first = firsts.setdefault(tuple(piece.sha256 for piece in pieces), name)
        if pieces[0].action_values != usual:
            causes[name] = f"its actions have {pieces[0].action_values} values, and those of most episodes {usual}"
        elif pieces[0].last_frame_has_row not in (None, usual_ending):
            causes[name] = (
                f"it has one row {'fewer' if usual_ending else 'more'} for its frames than other videos have, and "
                "nothing shows where; mend that, or number its rows in a column frame, counted from 0"
            )
        elif first != name:
            causes[name] = f"it is the same as {first}"
    return causes


def _earlier_splits(folder: Path) -> dict[str, str]:
    if not (folder / MANIFEST).is_file():
        return {}
    with blaming("NEW_FOLDER"):
        return {case.episode[1]: case.split for case in read_manifest(folder)}


def _splits(stated: Mapping[str, str | None], earlier: Mapping[str, str], share: float, seed: int) -> dict[str, str]:
    """Returns each recording's split: the one `stated` by the source if that holds any out, or else a random one.

    A recording keeps the split that it had `earlier`, since a model may have trained on it.
    """
    splits = {name: earlier.get(name, split or TRAIN) for name, split in stated.items()}
    if set(stated.values()) - {None, TRAIN}:
        return splits
    wanted = min(len(splits) - 1, max(1, round(share * len(splits)))) if share else 0
    missing = max(0, wanted - sum(split != TRAIN for split in splits.values()))
    new = sorted(splits.keys() - earlier.keys(), key=lambda name: hashlib.sha256(ascii((seed, name)).encode()).digest())
    return splits | dict.fromkeys(new[:missing], HELD_OUT)


def _cases(
    written: Mapping[str, Sequence[Piece]], splits: Mapping[str, str], terminal: Terminal
) -> list[dict[str, Any]]:
    """Returns the manifest's cases. A held-out piece that training has too, such as a long pause, is left out."""
    trained = {piece.sha256 for name, split in splits.items() if split == TRAIN for piece in written[name]}
    cases = []
    for name, split in splits.items():
        for piece in written[name]:
            case_id = f"{name}+{piece.start}" if piece.start else name
            if split != TRAIN and piece.sha256 in trained:
                terminal.say(f"left out {case_id}: a training episode has the same frames")
                continue
            case = {"id": case_id, "episode_id": name, "split": split}
            cases.append(case | {"file": piece.file, "sha256": piece.sha256, "frames": piece.frames})
    return cases


def _remove_leftovers(folder: Path, written: Mapping[str, Sequence[Piece]]) -> None:
    """Removes the pieces of recordings that have changed, or that turned out to be damaged."""
    current = {piece.file for pieces in written.values() for piece in pieces}
    for file in folder.glob("*.npz"):
        if file.name not in current and _PIECE_FILE.fullmatch(file.name):
            file.unlink()


def _summarise(
    terminal: Terminal, folder: Path, splits: Mapping[str, str], pieces: Sequence[Piece], skipped: int
) -> None:
    counts = ", ".join(f"{count:,} {split}" for split, count in sorted(Counter(splits.values()).items()))
    lengths = [piece.frames for piece in pieces]
    instructed = sum(piece.has_instruction for piece in pieces if not piece.start)
    terminal.say(
        f"{len(splits):,} episodes ({counts}) are in {folder}, as {len(pieces):,} files of {min(lengths)} to "
        f"{max(lengths)} frames. Values in an action: {pieces[0].action_values}. With an instruction: {instructed:,}."
    )
    if set(splits.values()) == {TRAIN}:
        terminal.say("None is held out, so there is nothing for data.eval.")
    if skipped:
        terminal.say(f"Skipped: {skipped:,}, as {folder / MANIFEST} lists. Mend them, and the same command adds them.")
