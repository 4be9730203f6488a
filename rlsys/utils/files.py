"""Reading users' text files, and writing so that a kill at any moment leaves the old state or the new."""

import hashlib
import io
import json
import os
import shutil
import uuid
import zlib
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rlsys.errors import InputError

PARTIAL = ".partial-"

Digests = dict[str, dict[str, int]]  # the `digest` of each file, by its name


def read_lines(path: Path) -> Iterator[str]:
    """Yields the lines of a UTF-8, UTF-16 or UTF-32 file, each with the line end that it has there.

    Raises ValueError with the cause.
    """
    number = 0
    try:
        with path.open("rb") as file:
            lines = io.TextIOWrapper(file, json.detect_encoding(file.peek(4)), newline="")
            for number, line in enumerate(lines, 1):
                if "\0" in line:
                    raise ValueError(f"{path}, line {number}: NUL bytes are not text; save the file as UTF-8")
                yield line
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        # The file is decoded in blocks, so the fault may lie some lines ahead.
        number += error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(f"{path}, line {number}: not valid Unicode text; save the file as UTF-8") from error


def read_text(path: Path) -> str:
    """Returns the text of a UTF-8, UTF-16 or UTF-32 file. Raises ValueError with the cause."""
    return "".join(read_lines(path))


def write_text(path: Path, text: str) -> None:
    """Writes a UTF-8 file, as `write_bytes` does."""
    write_bytes(path, text.encode())


def write_bytes(path: Path, content: bytes) -> None:
    """Writes a file atomically, and flushes it to disk."""
    partial = partial_name(path)
    partial.write_bytes(content)
    sync(partial)
    partial.replace(path)
    sync(path.parent)


def write_json(path: Path, value: Any) -> None:
    """Writes a value as indented JSON, atomically."""
    write_text(path, json.dumps(value, indent=2) + "\n")


def partial_name(path: Path) -> Path:
    """Returns a temporary name beside `path`. It is unique, as a killed run's worker may still use an old one."""
    return path.with_name(f"{PARTIAL}{path.name}-{uuid.uuid4().hex[:8]}")


@contextmanager
def staged_folder(path: Path) -> Iterator[Path]:
    """Yields a folder to fill, and removes what is left of it afterwards. `place_folder` makes it `path`."""
    # An existing `path` may link to another disk, so staging is done inside it. "files" only goes into the name.
    staged = partial_name(path / "files" if path.is_dir() else path)
    staged.mkdir(parents=True)
    try:
        yield staged
    finally:
        shutil.rmtree(staged, ignore_errors=True)


def place_folder(staged: Path, path: Path, last: str = "") -> None:
    """Flushes a staged folder to disk, and renames it to `path`.

    If `path` exists, the files move into it one by one instead. Each atomically replaces any file of the same name, and
    other files stay. The file named `last` moves last, so it can mark the folder as complete.
    """
    files = sorted((file for file in staged.rglob("*") if file.is_file()), key=lambda file: file.name == last)
    for file in files:
        if file.stat().st_nlink == 1:  # a link shares its mode with a file elsewhere
            follow_umask(file)
    for entry in [*staged.rglob("*"), staged]:
        sync(entry)
    if not path.exists():
        staged.rename(path)
        sync(path.parent)
        return
    for file in files:
        target = path / file.relative_to(staged)
        target.parent.mkdir(parents=True, exist_ok=True)
        file.replace(target)
        sync(target.parent)


@contextmanager
def atomic_folder(path: Path) -> Iterator[Path]:
    """Yields a folder to fill, and then calls `place_folder`. The whole is atomic only if `path` does not exist."""
    with staged_folder(path) as staged:
        yield staged
        place_folder(staged, path)


def follow_umask(file: Path) -> None:
    """Gives a file the mode that new files get in its folder. safetensors writes for the owner alone."""
    probe = partial_name(file)
    probe.touch()
    mode = probe.stat().st_mode
    probe.unlink()
    if file.stat().st_mode != mode:
        file.chmod(mode)


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """Works as `atomic_folder`, for a path that a user named. Raises InputError if the path exists."""
    if path.exists():
        raise InputError(f"{path} exists; name a new folder")
    with atomic_folder(path) as folder:
        yield folder


def link_or_copy(source: Path, destination: Path) -> None:
    """Makes `destination` a file with the content of `source`, which must never be changed in place."""
    try:
        destination.hardlink_to(source)
    except OSError:  # another disk, another owner, or a file system without links
        shutil.copyfile(source, destination)


def remove_folder(path: Path) -> None:
    """Removes a folder. It is renamed first, so that half a folder is never taken for a whole one."""
    shutil.rmtree(path.rename(partial_name(path)))


def remove_partials(folder: Path) -> None:
    """Removes the temporary files and folders that interrupted writes left in `folder`."""
    for path in folder.glob(f"{PARTIAL}*"):
        if path.is_dir():
            # A worker of a killed run may still add files. What stays goes at the next start.
            shutil.rmtree(path, ignore_errors=True)
        else:
            path.unlink()


def digest(file: Path) -> dict[str, int]:
    """Returns a file's size and CRC-32."""
    checksum = 0
    with file.open("rb") as stream:
        while block := stream.read(1 << 22):
            checksum = zlib.crc32(block, checksum)
        return {"bytes": stream.tell(), "crc32": checksum}


def files_fingerprint(files: Sequence[Path]) -> str:
    """Returns one hash of the files' contents, which are read in parallel. Their order counts, and not their names."""
    with ThreadPoolExecutor(8) as threads:
        return hashlib.sha256(json.dumps(list(threads.map(digest, files))).encode()).hexdigest()


def sync(path: Path) -> None:
    """Flushes a file, or a folder's list of entries, to disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def cache_home() -> Path:
    """Returns the folder in which rlsys keeps what it could make again."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "rlsys"
