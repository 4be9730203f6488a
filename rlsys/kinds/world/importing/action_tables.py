"""The tables that hold the actions of videos, with a row for each frame. A fault is a ValueError that says where."""

import csv
import json
import re
from array import array
from collections.abc import Sequence
from itertools import islice, pairwise
from pathlib import Path
from typing import Any

import numpy as np

from rlsys.data.column_names import plain_name
from rlsys.data.tables.sources import read_file
from rlsys.data.tables.table import Row, Shard, Table
from rlsys.kinds.world.importing.source import INSTRUCTION_NAMES, Choices, choose_actions
from rlsys.utils.files import read_lines

SUFFIXES = (".csv", ".tsv", ".jsonl", ".parquet")
_VIDEO_NAMES = ("video", "file", "file_name", "filename", "clip", "path", "video_path", "episode", "episode_id")
# Both match plain names, which are in lower case with underscores for spaces.
_FRAME_NAME = re.compile(r"(frame|step)_?(#|no\.?|nr\.?|num|number|idx|index|id)?")
_RISING_NAME = re.compile(
    r"(t|time|timestamp|seconds)(_?[(\[].*|_[mnu]?s(ec)?)?|date(time)?|index|__index_level_0__|unnamed:.*"
)
_BOOKKEEPING_NAME = re.compile(f"{_RISING_NAME.pattern}|reward|done|terminated|truncated")
_CLOCK = re.compile(r"(\d{4}-\d\d-\d\d[T ])?\d\d:\d\d(:\d\d)?([.,]\d+)?Z?")  # which sorts as text
_TITLE_LINES = 20
_BLANKS = ' \t\r\n,;|"'
_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?|true|false|nan", re.IGNORECASE)
_THOUSANDS_OR_DECIMALS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")


class ActionTable:
    """One file of rows. It is that of one video, or has a column that names the video of each row."""

    def __init__(self, file: Path) -> None:
        self.file = file
        is_delimited = file.suffix.lower() in (".csv", ".tsv")
        self.rows = Table([read_file(file, _header_names(file) if is_delimited else ())], lambda cells: cells)
        if not self.rows:
            raise ValueError(f"{file} has no rows")
        self._names = list(self.rows[0].values)
        self._video_column = self._column(_VIDEO_NAMES)
        numbering = filter(_FRAME_NAME.fullmatch, self._names)
        self._frame_column = min(numbering, default=None)  # a frame's number comes before a step's
        self._instruction_column = self._column(INSTRUCTION_NAMES)
        self._has_decimal_commas: bool | None = None
        is_placed_by_order = is_delimited and not self._frame_column and not self._video_column
        self._empty_line = _first_empty_line(file, self.rows.shards[0]) if is_placed_by_order else None

    @property
    def numbers_its_rows(self) -> bool:
        return self._frame_column is not None

    def action_columns(self, choices: Choices) -> list[str]:
        """Returns the columns asked for, else those that start with `action`, else all that have no other use."""
        if choices.actions is not None:
            return choose_actions(self._names, choices)
        others = [name for name in self._names if name not in (*_VIDEO_NAMES, *INSTRUCTION_NAMES)]
        others = [name for name in others if not _FRAME_NAME.fullmatch(name) and not _BOOKKEEPING_NAME.fullmatch(name)]
        return [name for name in others if name.startswith("action")] or others

    def rows_by_video(self) -> dict[str, Sequence[int]]:
        """Returns the indices of the rows for each video, by its name as the table gives it."""
        if self._video_column is None:
            raise ValueError(f"{self.file} has no column that names each row's video; call it video")
        indices: dict[str, array[int]] = {}
        for index, row in enumerate(self.rows):
            name = row.values.get(self._video_column)
            if name is None:
                raise ValueError(f"{row.where}: its {self._video_column} is empty")
            indices.setdefault(str(name).strip(), array("q")).append(index)
        return dict(indices)

    def read(self, indices: Sequence[int], columns: Sequence[str]) -> tuple[np.ndarray | None, str, str]:
        """Returns one video's actions [rows, values] in the order of its frames, and its instruction.

        The third result is the `doubt` of `Steps`.
        """
        rows: list[Row] = [self.rows[index] for index in indices]
        texts = (row.values.get(self._instruction_column or "") for row in rows)
        instruction = next((str(text).strip() for text in texts if text), "")
        if not columns:
            return None, instruction, ""
        doubt = f"line {self._empty_line} of {self.file} is empty" if self._empty_line else ""
        if frame_column := self._frame_column:
            numbered = sorted(((self._numbers(row, frame_column)[0], row) for row in rows), key=lambda pair: pair[0])
            first_frame = int(numbered[0][0] == 1)
            doubt = "the actions are numbered from 1" if first_frame else ""
            for expected, (frame, row) in enumerate(numbered, first_frame):
                if frame != expected:
                    raise ValueError(f"{row.where}: its {frame_column} is {frame:g}, where {expected} is due")
            rows = [row for _, row in numbered]
        else:
            self._require_order(rows, [name for name in self._names if name not in columns])
        actions = [[value for column in columns for value in self._numbers(row, column)] for row in rows]
        if len(actions[-1]) != len(actions[0]) and np.isnan(actions[-1]).all():
            actions[-1] = [np.nan] * len(actions[0])  # an empty cell in the place of a list
        for row, action in zip(rows, actions, strict=True):
            if len(action) != len(actions[0]):
                raise ValueError(f"{row.where}: its action has {len(action)} values, and the first {len(actions[0])}")
        return np.array(actions), instruction, doubt

    def _require_order(self, rows: Sequence[Row], columns: Sequence[str]) -> None:
        """Raises ValueError if a time or an index among the `columns` falls, as when rows were sorted by another."""
        for column in filter(_RISING_NAME.fullmatch, columns):
            texts = [str(row.values.get(column)).strip() for row in rows]
            values: Sequence[Any] = texts
            if all(_NUMBER.fullmatch(text) and text[-1].isdigit() for text in texts):
                values = [float(text.replace(",", ".")) for text in texts]
            elif not all(map(_CLOCK.fullmatch, texts)):
                continue
            for row, (before, value) in zip(rows[1:], pairwise(values), strict=True):
                if value < before:
                    raise ValueError(
                        f"{row.where}: its {column} is below that of the row before; put the rows in the order of the "
                        "frames, or number them in a column frame"
                    )

    def _column(self, names: Sequence[str]) -> str | None:
        return next((name for name in names if name in self._names), None)

    def _numbers(self, row: Row, column: str) -> list[float]:
        """Returns the numbers in a cell, which holds one or a list. An empty cell is NaN."""
        if column not in row.values:
            raise ValueError(f"{row.where}: there is no column {column}")
        cell: Any = row.values[column]
        try:
            if isinstance(cell, str):
                cell = self._parsed(cell.strip())
            return np.array(np.nan if cell is None else cell, np.float64).ravel().tolist() or [np.nan]
        except (ValueError, TypeError) as error:
            no_number = "which is no number; mend the cell, or if this column is no action, name those in --actions"
            cause = error if isinstance(error, _Ambiguous) else no_number
            raise ValueError(f"{row.where}: its {column} is {row.values[column]!r:.80}, {cause}") from None

    def _parsed(self, text: str) -> Any:
        if text.startswith("["):
            return json.loads(text) if "," in text else text.strip("[]").split()  # NumPy prints no commas
        if _THOUSANDS_OR_DECIMALS.fullmatch(text) and not self._uses_decimal_commas():
            raise _Ambiguous("whose comma may mark thousands or decimals; write it without one")
        return {"": None, "true": 1, "false": 0}.get(text.lower(), text.replace(",", ".").replace("\u2212", "-"))

    def _uses_decimal_commas(self) -> bool:
        """Whether some number of the table has a comma that cannot mark thousands."""
        if self._has_decimal_commas is None:
            cells = (cell.strip() for row in self.rows for cell in row.values.values() if isinstance(cell, str))
            self._has_decimal_commas = any(
                "," in cell and _NUMBER.fullmatch(cell) and not _THOUSANDS_OR_DECIMALS.fullmatch(cell) for cell in cells
            )
        return self._has_decimal_commas


class _Ambiguous(ValueError):
    """A cell can be read as two different numbers."""


def _first_empty_line(file: Path, shard: Shard) -> int | None:
    """Returns the number of the first empty line among a table's rows, unless one stands above every row."""
    empty = {number for number, line in enumerate(read_lines(file), 1) if not line.strip(_BLANKS)}
    above_rows = [shard.line(index) - 1 for index in range(shard.size) if shard.line(index) - 1 in empty]
    return above_rows[0] if 0 < len(above_rows) < shard.size else None


def _header_names(file: Path) -> list[str]:
    """Returns the plain names in the header of a CSV or TSV file: the line of names above the first with a number."""
    lines = [line[:100_000] for line in islice(read_lines(file), _TITLE_LINES + 1) if line.strip(_BLANKS)]
    headers = []
    for delimiter in ",;\t|":
        rows = [next(csv.reader([line], delimiter=delimiter, skipinitialspace=True)) for line in lines]
        for above, row in pairwise(rows):
            if any(map(_is_numeric, row)) and not any(map(_is_numeric, above)):
                headers.append([plain_name(cell) for cell in above if cell.strip()])
                break
        # A table of instructions alone has no number.
        headers += [names for row in rows if {*(names := list(map(plain_name, row)))} & {*_VIDEO_NAMES}][:1]
    if not headers:
        raise ValueError(f"{file} has no header above its numbers; give each column a name, such as action_0")
    return max(headers, key=len)


def _is_numeric(cell: str) -> bool:
    return bool(_NUMBER.fullmatch(cell.strip())) or bool(re.match(r"\s*\[\s*[-+.\d]", cell))
