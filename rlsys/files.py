"""Reading users' text files, and writing so that a kill at any moment leaves the old state or the new."""

import codecs
import json
import os
import shutil
import uuid
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from rlsys.errors import InputError

PARTIAL = ".partial-"

Digests = dict[str, dict[str, int]]  # by file name

# UTF-32 first: its little-endian mark starts with UTF-16's.
_MARKS = {
    "utf-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE),
    "utf-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE),
}


def read_text(path: Path) -> str:
    """The text of a UTF-8 file, or of any Unicode file with a byte-order mark. Raises ValueError with the cause."""
    try:
        raw = path.read_bytes()
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from error
    encoding = next((name for name, marks in _MARKS.items() if raw.startswith(marks)), "utf-8-sig")
    try:
        text = raw.decode(encoding)
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise ValueError(f"{path}, line {line}: not valid Unicode text; save the file as UTF-8") from error
    if "\0" in text:
        raise ValueError(f"{path} holds NUL bytes: it is binary, or UTF-16 without a byte-order mark; save it as UTF-8")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_utf8(path: Path) -> bytes:
    """`read_text` as bytes. A file that needs no change is never held as a string, which is up to 4 times as large."""
    with suppress(OSError, UnicodeDecodeError):
        raw, decoder = path.read_bytes(), codecs.getincrementaldecoder("utf-8")()
        for start in range(0, len(raw), 1 << 20):
            decoder.decode(raw[start : start + (1 << 20)], final=start + (1 << 20) >= len(raw))
        if b"\0" not in raw and b"\r" not in raw and not raw.startswith(codecs.BOM_UTF8):
            return raw
    return read_text(path).encode()  # which has the message for a fault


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
