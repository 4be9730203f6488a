"""Tables of rows to checked, tokenised prompts."""

import math
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from rlsys.data.columns import Columns, recognise
from rlsys.data.digests import digest, prompts_fingerprint, task_digest, tokens_fingerprint
from rlsys.data.rows import Overlong, RowReader
from rlsys.data.tables.sources import image_names, open_table, prompt_names
from rlsys.data.tables.table import Row
from rlsys.errors import blaming
from rlsys.runs.identity import DIGEST_DIGITS
from rlsys.trajectory import Prompt, Segment
from rlsys.utils.files import files_fingerprint
from rlsys.utils.seeding import Stream, stream_seed

# A larger set of training rows is tokenised as it is drawn.
MOST_HELD = 10_000
_SAMPLE_ROWS = 100  # of a large set, tokenised at the start
_MOST_SKIPPED = 1000  # consecutive overlong rows, before a draw gives up


class Prompts(Sequence[Prompt]):
    """The prompts of one source. Each has every column, with None where its row has none."""

    def __init__(self, which: str, reader: RowReader, held_out: Sequence["Prompts"] = ()) -> None:
        """The reader's job has only this source as its `which`, "train" or "eval".

        Rows that equal one of `held_out` are left out, unless that names the very same files.
        """
        self._which = which
        (self.source,) = reader.config.data.sources(which)
        self.key = f"data.{which}" + (f" ({self.source.name})" if self.source.name else "")  # for messages
        self._reader = reader
        self.roles: dict[str, dict[str, None]] = {}  # by role, the columns that serve as it, in their order
        self._empty_columns: dict[str, None] = {}
        with blaming(self.key):
            self._table = open_table(reader.config.data, which, self._seed_of_rows())
            self._in_memory = which == "eval" or len(self._table) <= MOST_HELD
            self._first_prompts: list[Prompt | None] = []  # None for a row that is dropped
            self._first_digests: list[str] = []
            for index, (row, columns) in enumerate(self._scan_columns()):
                prompt = self._to_prompt(index, row, columns)
                self._first_prompts.append(prompt)
                self._first_digests.append(_row_digest(columns, prompt))
            self.fitting = [prompt for prompt in self._first_prompts if prompt]  # held-out ones among them
            others = [prompts for prompts in held_out if prompts._origins() != self._origins()]
            self.is_also_evaluated = len(others) < len(held_out)
            self._held_out = {self._task(prompt) for prompts in others for prompt in prompts.sample}
            self.sample: list[Prompt] = [prompt for prompt in self.fitting if not self._is_held_out(prompt)]
            if not self.fitting:
                raise ValueError(f"all of its first {len(self._first_prompts):,} rows are too long, and were dropped")
            if not self.sample and self._in_memory:
                raise ValueError("all its rows are in data.eval too; to evaluate on them, name the same file for both")
        self.checked = list(self.sample)  # and, of a large set, the rows that `check` has seen

    def __len__(self) -> int:
        return len(self.sample if self._in_memory else self._table)

    def __getitem__(self, index: Any) -> Any:
        if self._in_memory:
            return self.sample[index]
        start = range(len(self))[index]
        tries = min(len(self), _MOST_SKIPPED + len(self._held_out) + 1)
        with blaming(self.key):
            for position in range(start, start + tries):
                prompt = self._read_prompt(position % len(self))
                if prompt and not self._is_held_out(prompt):
                    return prompt
            raise ValueError(f"the {tries:,} rows from row {start + 1:,} on are all too long, or held out")

    def check(self, rows: Iterable[int]) -> str:
        """Tokenises these `rows` now, so that a faulty one raises. Returns a note for the user, which may be empty."""
        if self._in_memory:
            counts = {
                "overlong rows are dropped": len(self._table) - len(self.fitting),
                "rows that are also in data.eval are left out": len(self.fitting) - len(self.sample),
            }
            return "; ".join(f"{count:,} {what}" for what, count in counts.items() if count)
        rows = sorted(set(rows))
        with blaming(self.key):
            fitting = [prompt for prompt in map(self._read_prompt, rows) if prompt]
        drawn = [prompt for prompt in fitting if not self._is_held_out(prompt)]
        self.checked += drawn
        counts = {"overlong": len(rows) - len(fitting), "also in data.eval": len(fitting) - len(drawn)}
        skipped = [f"; {count:,} are {what}, and give way to the next row" for what, count in counts.items() if count]
        return f"the first {len(rows):,} rows that this run draws were checked{''.join(skipped)}"

    def fingerprint(self) -> str:
        """Returns one digest of the rows, or of a large set's size and samples. It is all that release 0.1 stored."""
        if self._in_memory:
            return prompts_fingerprint(self.fitting)
        sampled = range(0, len(self), len(self) // _SAMPLE_ROWS)
        with blaming(self.key):
            return digest([len(self), *(self._table[index].values for index in sampled)])

    def row_digests(self) -> dict[str, Any]:
        """Returns a digest of each row and of the first rows' tokens, which tell an edited set from another set.

        Of a large set it takes MOST_HELD rows from all over it, and a digest of every byte of its files.
        """
        size = len(self._table)
        row_digests = list(self._first_digests)
        with blaming(self.key):
            for index in range(len(self._first_prompts), size, math.ceil(size / MOST_HELD)):
                row_digests.append(_row_digest(recognise(self._table[index], self._reader.config), None))
        end_ids = self._reader.tokenizer.end_ids
        token_digests = [tokens_fingerprint([prompt] if prompt else [], end_ids) for prompt in self._first_prompts]
        files = [shard.files[0] for shard in self._table.shards if shard.files]
        return {
            "size": size,
            "used": len(self),
            "digests": "".join(text[:DIGEST_DIGITS] for text in row_digests),
            "tokens": "".join(text[:DIGEST_DIGITS] for text in token_digests),
            "files": "" if self._in_memory else files_fingerprint(files),
        }

    def first_rows(self) -> Iterator[Row]:
        """Yields the rows that were tokenised at the start: all, or the first of a large set."""
        return (self._table[index] for index in range(len(self._first_prompts)))

    def cut_note(self) -> str:
        """Returns a note for the user if the source's function has more rows than were taken, or an empty text."""
        is_cut = any(shard.is_cut for shard in self._table.shards)
        return f"only the first {len(self._table):,} rows of its function are taken (`rows`)" if is_cut else ""

    def _seed_of_rows(self) -> int:
        place = (self._which == "eval", zlib.crc32(str(self.source.name).encode()))
        return stream_seed(self._reader.config.run.seed, Stream.ROWS, *place) % 2**31

    def _origins(self) -> list[Any]:
        return [shard.files[0].resolve() if shard.files else shard.content for shard in self._table.shards]

    def _task(self, prompt: Prompt) -> str:
        data = self._reader.config.data
        images = set(image_names(data)) - {"completion_images"} if prompt.pictures else ()
        return task_digest(prompt, (*prompt_names(data), *images))

    def _is_held_out(self, prompt: Prompt) -> bool:
        return bool(self._held_out) and self._task(prompt) in self._held_out

    def _scan_columns(self) -> list[tuple[Row, Columns]]:
        """Notes the columns and roles of all rows, or a large set's first MOST_HELD. Returns the rows to tokenise."""
        first_rows = []
        for index in range(len(self._table) if self._in_memory else MOST_HELD):
            row = self._table[index]
            columns = recognise(row, self._reader.config)
            self._empty_columns |= dict.fromkeys(columns.for_rewards)
            for role, name in columns.roles.items():
                self.roles.setdefault(role, {})[name] = None
            if self._in_memory or index < _SAMPLE_ROWS:
                first_rows.append((row, columns))
        return first_rows

    def _read_prompt(self, index: int) -> Prompt | None:
        row = self._table[index]
        return self._to_prompt(index, row, recognise(row, self._reader.config))

    def _to_prompt(self, index: int, row: Row, columns: Columns) -> Prompt | None:
        """Returns the tokenised row, or None if it is overlong and dropped."""
        try:
            prompt_id = _id(columns.values, index + 1)
            prompt = self._reader.prompt(columns.values, prompt_id, row.folder, held_out=self._which == "eval")
        except Overlong as error:
            if self._reader.config.data.overlong == "refuse":
                raise ValueError(f"{row.where}: {error}; data.overlong=drop leaves such rows out") from None
            return None
        except ValueError as error:
            raise ValueError(f"{row.where}: {error}") from None
        return replace(
            prompt,
            columns=self._empty_columns | columns.for_rewards,
            where=row.where,
            source=self.source.name,
            answer_column=self._reader.config.data.answer_column,
        )


def _row_digest(columns: Columns, prompt: Prompt | None) -> str:
    """Returns a digest of a row as the job reads it; with its `prompt`, of its images' contents too."""
    values = {name: value for name, value in columns.values.items() if value is not None}
    images = [picture.key for picture in prompt.pictures] if prompt else []
    drawn = sorted(prompt.target.contents) if prompt and isinstance(prompt.target, Segment) else []
    return digest([values, images, drawn])


def _id(row: dict[str, Any], number: int) -> str | int:
    row_id = row.get("id")
    if isinstance(row_id, float) and row_id.is_integer():  # tables write 14 as 14.0
        return int(row_id)
    if row_id is not None and type(row_id) not in (str, int):
        raise ValueError(f"the id must be a string or a whole number, not {row_id!r}")
    return number if row_id is None else row_id
