"""Files to which records are appended. A record is one line: its CRC-32 in hex, a space, and JSON."""

import base64
import json
import os
import zlib
from collections.abc import Iterable, Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any

import numpy as np

from rlsys import trajectory
from rlsys.utils.files import write_bytes
from rlsys.utils.formats import JOURNAL_FORMAT, parse_versioned
from rlsys.utils.redaction import redact

# All that a record may make. The names of these classes and of their fields are part of JOURNAL_FORMAT.
_STORED = (
    "Episode",
    "Failure",
    "Group",
    "Instruction",
    "Move",
    "Picture",
    "Response",
    "Segment",
    "Steps",
    "Trajectory",
)
_CLASSES = {name: getattr(trajectory, name) for name in _STORED}


def append_record(file: Path, value: Any) -> bytes:
    """Appends a value, with secrets hidden, and returns its checksum. It outlives a kill, and after `sync` a crash."""
    line = _line(value)
    file.parent.mkdir(exist_ok=True)
    with file.open("ab") as stream:
        stream.write(line)
    return line.partition(b" ")[0]


def write_records(file: Path, values: Iterable[Any]) -> None:
    """Replaces a file's records, atomically."""
    write_bytes(file, b"".join(map(_line, values)))


def recover_records(file: Path) -> tuple[list[tuple[bytes, Any]], bool]:
    """Returns each record's checksum and value, and whether all were whole. Nobody else may be writing to the file.

    The file is cut off before the first record that is not whole. A missing file has no records.
    """
    if not file.exists():
        return [], True
    records: list[tuple[bytes, Any]] = []
    size = 0
    with file.open("rb") as lines:
        for line in lines:
            checksum, _, text = line.partition(b" ")
            if checksum != _checksum(text):
                os.truncate(file, size)
                return records, False
            records.append((checksum, _decoded(parse_versioned(text, file, JOURNAL_FORMAT)["value"], [])))
            size += len(line)
    return records, True


def _line(value: Any) -> bytes:
    text = json.dumps({"format_version": JOURNAL_FORMAT, "value": _encoded(value, {})}).encode() + b"\n"
    return _checksum(text) + b" " + text


def _checksum(text: bytes) -> bytes:
    return b"%08x" % zlib.crc32(text)


def _encoded(value: Any, arrays: dict[int, int]) -> Any:
    """Returns a value as JSON, in which each object has one key: the type of what it holds.

    `arrays` numbers by their ids those that have been written. A group's trajectories share their images' features.
    """
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, int | float):
        return value
    if isinstance(value, list):
        return [_encoded(item, arrays) for item in value]
    if isinstance(value, tuple):
        return {"tuple": _encoded(list(value), arrays)}
    if isinstance(value, Mapping):
        return {"dict": [_encoded([key, item], arrays) for key, item in value.items()]}
    if isinstance(value, np.ndarray):
        if id(value) in arrays:
            return {"same_array": arrays[id(value)]}
        arrays[id(value)] = len(arrays)
        return {"array": [value.dtype.str, value.shape, base64.b64encode(value.tobytes()).decode()]}
    if isinstance(value, bytes):
        return {"bytes": base64.b64encode(value).decode()}
    if isinstance(value, Path):
        return {"path": str(value)}
    if type(value) in _CLASSES.values():
        return {
            type(value).__name__: {spec.name: _encoded(getattr(value, spec.name), arrays) for spec in fields(value)}
        }
    return redact(str(value))  # besides text, whatever else an environment has put into a message


def _decoded(stored: Any, arrays: list[np.ndarray]) -> Any:
    """Undoes `_encoded`. `arrays` holds those that have been read."""
    if isinstance(stored, list):
        return [_decoded(item, arrays) for item in stored]
    if not isinstance(stored, dict):
        return stored
    ((kind, content),) = stored.items()
    match kind:
        case "tuple":
            return tuple(_decoded(content, arrays))
        case "dict":
            return dict(_decoded(content, arrays))
        case "array":
            dtype, shape, data = content
            arrays.append(np.frombuffer(base64.b64decode(data), dtype).reshape(shape))
            return arrays[-1]
        case "same_array":
            return arrays[content]
        case "bytes":
            return base64.b64decode(content)
        case "path":
            return Path(content)
    return _CLASSES[kind](**{name: _decoded(item, arrays) for name, item in content.items()})
