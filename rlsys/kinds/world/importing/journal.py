"""What an import has finished, so that the same command goes on from there.

`import.json` has the settings, and `import.jsonl` a line for each recording whose files are written.
"""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, TextIO

from filelock import FileLock, Timeout

from rlsys.errors import InputError
from rlsys.kinds.world.episodes import IMPORT_SETTINGS
from rlsys.kinds.world.importing.pieces import Piece
from rlsys.kinds.world.importing.source import Recording
from rlsys.utils.files import PARTIAL, remove_partials, write_json
from rlsys.utils.formats import IMPORT_FORMAT, read_versioned

_LINES = "import.jsonl"
_LOCK = ".lock"


@dataclass(frozen=True)
class Imported:
    """A recording whose files are written."""

    stamp: list[Any]  # of its source files at the time
    split: str | None  # the source's
    pieces: list[Piece]


class Journal:
    """The recordings that are in a folder. They stay there when their source is gone."""

    def __init__(self, folder: Path, stream: TextIO) -> None:
        self._stream = stream
        self.imported: dict[str, Imported] = {}  # by id, in the order of their first import
        stream.seek(0)
        line = "\n"
        for line in stream:
            try:
                row = json.loads(line)
                entry = Imported(row["stamp"], row["split"], [Piece(**piece) for piece in row["pieces"]])
            except (ValueError, KeyError, TypeError):
                continue  # a kill cut this line short, and its recording is imported again
            if all((folder / piece.file).is_file() for piece in entry.pieces):
                self.imported[row["id"]] = entry
        if not line.endswith("\n"):
            stream.write("\n")

    def has(self, recording: Recording) -> bool:
        """Whether the recording is imported, and its source files have not changed since."""
        return recording.id in self.imported and self.imported[recording.id].stamp == _stamp(recording)

    def add(self, recording: Recording, pieces: list[Piece]) -> None:
        """Notes that the recording's files are written."""
        entry = self.imported[recording.id] = Imported(_stamp(recording), recording.split, pieces)
        print(json.dumps({"id": recording.id, **asdict(entry)}), file=self._stream, flush=True)


@contextmanager
def open_journal(folder: Path, settings: Mapping[str, Any]) -> Iterator[Journal]:
    """Yields the journal of a new folder, or of an import with the same `settings`. Raises InputError for any other."""
    if folder.exists() and not (folder / IMPORT_SETTINGS).is_file() and not _is_unused(folder):
        raise InputError(f"{folder} exists, and holds no import to go on with; name a new folder")
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(folder / _LOCK).acquire(timeout=0)
    except Timeout:
        raise InputError(f"another import is writing to {folder}") from None
    with lock:
        if not (folder / IMPORT_SETTINGS).exists():
            write_json(folder / IMPORT_SETTINGS, {"format_version": IMPORT_FORMAT, **settings})
        stored = read_versioned(folder / IMPORT_SETTINGS, IMPORT_FORMAT, "NEW_FOLDER")
        for name, value in json.loads(json.dumps(settings)).items():
            if stored.get(name) != value:
                raise InputError(
                    f"{folder} holds an import whose {name} was {stored.get(name)}, and is now {value}; "
                    "name a new folder, or delete that one"
                )
        remove_partials(folder)
        with (folder / _LINES).open("a+", encoding="utf-8", errors="replace") as stream:
            yield Journal(folder, stream)


def _is_unused(folder: Path) -> bool:
    return folder.is_dir() and all(path.name.startswith((_LOCK, PARTIAL)) for path in folder.iterdir())


def _stamp(recording: Recording) -> list[Any]:
    """Returns the size and time of each of the recording's source files."""
    stats = (file.stat() if file.is_file() else None for file in recording.files)
    return [stat and [stat.st_size, stat.st_mtime_ns] for stat in stats]
