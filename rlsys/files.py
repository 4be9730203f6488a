"""Reading users' text files, and writing so that a kill at any moment leaves the old state or the new."""

import io
import json
import os
import shutil
import uuid
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rlsys.errors import InputError

PARTIAL = ".partial-"

Digests = dict[str, dict[str, int]]  # by file name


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
    """All of `read_lines`, as one string."""
    return "".join(read_lines(path))


def write_text(path: Path, text: str) -> None:
    partial = partial_name(path)
    partial.write_text(text, encoding="utf-8")
    sync(partial)
    partial.replace(path)
    sync(path.parent)


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2) + "\n")


def partial_name(path: Path) -> Path:
    """Unique, because a worker of a killed run may still be writing to the last one."""
    return path.with_name(f"{PARTIAL}{path.name}-{uuid.uuid4().hex[:8]}")


@contextmanager
def atomic_folder(path: Path) -> Iterator[Path]:
    """Yields a folder to fill, which becomes `path` once it is whole and on disk."""
    partial = partial_name(path)
    partial.mkdir(parents=True)
    try:
        yield partial
        for file in [*partial.rglob("*"), partial]:
            sync(file)
    except BaseException:
        shutil.rmtree(partial, ignore_errors=True)
        raise
    if path.exists():
        remove_folder(path)
    partial.rename(path)
    sync(path.parent)


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """`atomic_folder` for a path that a user named, which must not replace anything."""
    if path.exists():
        raise InputError(f"{path} exists; name a new folder")
    with atomic_folder(path) as folder:
        yield folder


def remove_folder(path: Path) -> None:
    """Renames first, so that half a folder is never taken for a whole one."""
    shutil.rmtree(path.rename(partial_name(path)))


def remove_partials(folder: Path) -> None:
    for path in folder.glob(f"{PARTIAL}*"):
        if path.is_dir():
            # A worker of a killed run may still add files. What stays goes at the next start.
            shutil.rmtree(path, ignore_errors=True)
        else:
            path.unlink()


def digest(file: Path) -> dict[str, int]:
    checksum = 0
    with file.open("rb") as stream:
        while block := stream.read(1 << 22):
            checksum = zlib.crc32(block, checksum)
        return {"bytes": stream.tell(), "crc32": checksum}


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
