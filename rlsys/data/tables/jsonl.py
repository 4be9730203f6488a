"""JSON Lines, and JSON lists. Each row is parsed by itself, so that Arrow infers no type and changes no value."""

import json
import re
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow
import pyarrow.compute

from rlsys.data.tables import table
from rlsys.data.tables.table import Shard
from rlsys.files import read_utf8

_SPACE = re.compile(r"\s*")


class Typed(float):
    """A number such as 1.50, which reads as it was typed."""

    text: str

    def __repr__(self) -> str:
        return self.text


def read(path: Path) -> Shard:
    raw = read_utf8(path)
    if raw[:1000].lstrip().startswith(b"["):
        items = _items(path, raw.decode())
        chunks = iter(lambda: list(islice(items, 10_000)), [])
        rows = pyarrow.chunked_array((pyarrow.array(own, pyarrow.large_string()) for own in chunks), "large_string")
        return Shard(str(path), path.parent, len(rows), lambda index: _parse(rows[index].as_py()), files=[path])
    starts = np.fromiter(chain([0], (match.end() for match in re.finditer(b"\n", raw)), [len(raw)]), np.int64)
    lines = pyarrow.LargeStringArray.from_buffers(len(starts) - 1, pyarrow.py_buffer(starts), pyarrow.py_buffer(raw))
    kept = np.flatnonzero(pyarrow.compute.match_substring_regex(lines, r"[^\s\p{Z}]").to_numpy(zero_copy_only=False))
    return Shard(
        *(str(path), path.parent, len(kept)),
        read=lambda index: _parse(lines[kept[index]].as_py().rstrip()),
        line=lambda index: int(kept[index]) + 1,
        files=[path],
    )


def _items(path: Path, text: str) -> Iterator[str]:
    def skip(at: int) -> int:
        return _SPACE.match(text, at).end()  # type: ignore[union-attr]

    decoder, at, row = json.JSONDecoder(), skip(text.index("[") + 1), 1
    try:
        while text[at : at + 1] != "]":
            end = decoder.raw_decode(text, at)[1]
            yield text[at:end]
            if text[(at := skip(end)) : at + 1] not in (",", "]"):
                raise json.JSONDecodeError("Expecting ',' or ']'", text, at)
            at, row = skip(at + 1) if text[at] == "," else at, row + 1
        if skip(at + 1) < len(text):
            raise json.JSONDecodeError("More follows the list", text, skip(at + 1))
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path}, row {row}: not valid JSON ({error})") from None


def _parse(text: str) -> dict[str, Any]:
    if len(text) > table.MOST_ROW_BYTES:
        raise table.too_large(len(text))
    try:
        # Files that were joined end to end may each bring a byte-order mark.
        row = json.loads(text.lstrip("\ufeff"), object_pairs_hook=_without_repeats, parse_float=_number)
        if "\\u" in text:
            json.dumps(row, ensure_ascii=False).encode()
    except json.JSONDecodeError as error:
        raise ValueError(
            f"not valid JSON ({error.msg}, column {error.colno}); write one whole object a line, or one list of objects"
        ) from None
    except UnicodeEncodeError:
        raise ValueError("holds half of a surrogate pair, which is not text") from None
    except RecursionError:
        raise ValueError(f"it is nested over the limit of {table.MOST_DEPTH} levels") from None
    if not isinstance(row, dict):
        raise ValueError(f"must be one JSON object, not a {type(row).__name__}")
    return row


def _number(text: str) -> float:
    if repr(number := float(text)) == text:
        return number
    typed = Typed(text)
    typed.text = text
    return typed


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result = dict(pairs)
    if len(result) < len(pairs):
        keys = [key for key, _ in pairs]
        raise ValueError(f"the key {next(key for key in keys if keys.count(key) > 1)!r} stands twice")
    return result
