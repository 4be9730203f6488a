"""The versions of what rlsys stores. The manual describes each format."""

import json
from pathlib import Path
from typing import Any

from rlsys.errors import InputError

RUN_FORMAT = 1
CHECKPOINT_FORMAT = 1
WORLD_FORMAT = 1
INTERLEAVED_FORMAT = 1
CODEC_FORMAT = 1
STATUS_FORMAT = 1
IMPORT_FORMAT = 1
JOURNAL_FORMAT = 1
MIRROR_FORMAT = 1
CACHE_FORMAT = 2  # part of each cached file's name, so another format is a miss


class DamagedFile(InputError):
    """A stored file is missing, or is not what was written."""


def read_versioned(file: Path, newest: int, key: str = "run.dir") -> dict[str, Any]:
    """Returns the content of a stored JSON file whose `format_version` is at most `newest`.

    Raises DamagedFile if it is missing or malformed, and InputError for another version. Both name the config `key`.
    """
    try:
        return parse_versioned(file.read_bytes(), file, newest, key)
    except (FileNotFoundError, NotADirectoryError) as error:
        raise _damaged(file, key, error) from None


def parse_versioned(text: bytes, file: Path, newest: int, key: str = "run.dir") -> dict[str, Any]:
    """Works as `read_versioned`, on the `text` of a file that has been read already."""
    try:
        content = json.loads(text)
        version = content["format_version"]
    except (ValueError, KeyError, TypeError) as error:
        raise _damaged(file, key, error) from None
    if version not in range(1, newest + 1):
        raise InputError(f"{key}: {file} has format {version}, and this rlsys reads up to {newest}; upgrade rlsys")
    return content


def _damaged(file: Path, key: str, error: Exception) -> DamagedFile:
    return DamagedFile(f"{key}: {file} is missing or damaged ({type(error).__name__}: {error})")
