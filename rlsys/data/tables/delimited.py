"""CSV and TSV. Python's reader parses them, since Arrow's lets an open quote swallow the rows after it."""

import ast
import csv
import io
import json
import re
from array import array
from collections.abc import Collection, Iterator
from itertools import islice, product
from pathlib import Path
from typing import Any

import pyarrow

from rlsys.column_names import plain_name, plain_names
from rlsys.data.tables import table
from rlsys.data.tables.table import Shard
from rlsys.files import read_text

_TITLE_LINES = 20
_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|content)["']\s*:""")
_OBJECTS = ("reward_model", "extra_info")


def read(path: Path, prompt_names: Collection[str]) -> Shard:
    """The header is the first line that has one of `prompt_names`. Cells are text, and an empty one is None."""
    stream, lines = io.StringIO(read_text(path)), array("q")
    above, delimiter, header, spaced = _find_header(path, stream, prompt_names)
    named = {at: name for at, name in enumerate(header) if name.strip()}
    csv.field_size_limit(max(csv.field_size_limit(), table.MOST_ROW_BYTES))

    def rows() -> Iterator[list[str]]:
        reader, line = csv.reader(stream, delimiter=delimiter, strict=True, skipinitialspace=spaced), above + 1
        try:
            for cells in reader:
                if "".join(cells).strip() and cells != header:  # files that were joined repeat it
                    if len(cells) != len(named) or len(header) != len(named):
                        _check_width(cells, named, delimiter)
                    lines.append(line)
                    yield cells
                line = above + reader.line_num + 1
        except (csv.Error, ValueError) as error:
            cause = f"{error}; is a quote left open?" if isinstance(error, csv.Error) else error
            raise ValueError(f"{path}, row {len(lines) + 1} (line {line}): {cause}") from None

    found, schema = rows(), pyarrow.schema({name: pyarrow.large_string() for name in named.values()})
    chunks = iter(lambda: list(islice(found, 10_000)), [])
    batches = [pyarrow.record_batch([[row[at] for row in chunk] for at in named], schema) for chunk in chunks]
    whole = pyarrow.Table.from_batches(batches, schema)

    def row(index: int) -> dict[str, Any]:
        cells = whole.slice(index, 1).to_pylist()[0]
        return {name: _value(plain_name(name), cell, prompt_names) for name, cell in cells.items()}

    return Shard(str(path), path.parent, len(whole), row, lines.__getitem__, [path])


def _find_header(path: Path, stream: io.StringIO, prompt_names: Collection[str]) -> tuple[int, str, list[str], bool]:
    """Its line, delimiter and names, and whether a space follows each delimiter."""
    delimiters = "\t,;|" if path.suffix.lower() == ".tsv" else ",;\t|"
    lines = list(islice(stream, _TITLE_LINES + 1))
    for (number, line), delimiter in product(enumerate(lines[:_TITLE_LINES], 1), delimiters):
        rows = [next(csv.reader([own[:100_000]], delimiter=delimiter, skipinitialspace=True), []) for own in lines]
        header, above, below = rows[number - 1], rows[: number - 1], [row for row in rows[number:] if any(row)][:1]
        if not (found := [name for name in map(plain_name, header) if name in prompt_names]):
            continue
        if any(len(row) == len(header) > 1 and all(map(str.isidentifier, row)) for row in above):
            break  # that is the header, and this a row
        if any(row != header and found[0] in map(plain_name, row) for row in below):
            raise ValueError(f"{path}: line {number} or the next may be the header; remove the title")
        try:
            plain_names([name for name in header if name.strip()])
        except ValueError as error:
            raise ValueError(f"{path}, line {number}: {error}") from None
        stream.seek(sum(map(len, lines[:number])))
        return number, delimiter, header, 0 < line.count(f"{delimiter} ") == line.count(delimiter)
    raise ValueError(
        f"{path} has no header with the column {' or '.join(map(repr, prompt_names))}; it starts with "
        f"{''.join(lines).strip().partition(chr(10))[0]!r:.200}. Name the column in data.prompt_column"
    )


def _check_width(cells: list[str], named: dict[int, str], delimiter: str) -> None:
    """A column without a name is pandas' index where it is the first, and must otherwise be empty."""
    if len(cells) <= max(named) or any(cell.strip() for at, cell in enumerate(cells) if at and at not in named):
        raise ValueError(
            f"it has {len(cells)} cells, and the header names {len(named)}; a cell with {delimiter!r} needs quotes"
        )


def _value(name: str, cell: str, prompt_names: Collection[str]) -> Any:
    """Messages, and verl's objects, are written as JSON, or by pandas as Python."""
    if not ((name in prompt_names and _MESSAGES.match(cell)) or (name in _OBJECTS and cell.startswith("{"))):
        return cell or None
    for parse in (json.loads, ast.literal_eval):
        try:
            return parse(cell.strip())
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
    raise ValueError(f"its {name} starts like JSON, but is not valid JSON; write it with json.dumps")
