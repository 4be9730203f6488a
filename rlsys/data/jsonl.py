"""Reading JSON Lines."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rlsys.files import read_text


def read_rows(path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each row, with words that say where it is. Blank lines are no rows. Raises ValueError with file and row."""
    lines = ((number, line) for number, line in enumerate(read_text(path).split("\n"), 1) if line.strip())
    for row_number, (line_number, line) in enumerate(lines, 1):
        where = f"{path}, row {row_number}" + ("" if row_number == line_number else f" (line {line_number})")
        try:
            # Files that were joined end to end may each bring a byte-order mark.
            row = json.loads(line.lstrip("\ufeff"), object_pairs_hook=_without_repeats)
            json.dumps(row, ensure_ascii=False).encode()
        except json.JSONDecodeError as error:
            raise ValueError(
                f"{where}: not valid JSON ({error.msg}, column {error.colno}); JSONL has one whole object a line"
            ) from None
        except UnicodeEncodeError:
            raise ValueError(f"{where}: holds half of a surrogate pair, which is not text") from None
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{where}: {error}") from None
        if not isinstance(row, dict):
            raise ValueError(f"{where}: must be one JSON object, not a {type(row).__name__}")
        yield where, row


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result = dict(pairs)
    if len(result) < len(pairs):
        keys = [key for key, _ in pairs]
        raise ValueError(f"the key {next(key for key in keys if keys.count(key) > 1)!r} stands twice")
    return result
