"""Tables of rows to checked, tokenised prompts."""

import hashlib
import json
from collections.abc import Iterable, Sequence
from dataclasses import replace
from datetime import datetime
from itertools import islice
from pathlib import Path
from typing import Any

from rlsys.config import Config
from rlsys.config.interleaved import INTERLEAVED
from rlsys.data.columns import Columns, recognise
from rlsys.data.dataset import Dataset
from rlsys.data.order import PromptOrder
from rlsys.data.rows import Overlong, RowReader
from rlsys.data.tables.sources import open_table
from rlsys.errors import blaming
from rlsys.images import pictures_of
from rlsys.policies.interleaved import image_rule
from rlsys.policies.loading import load_tokenizer
from rlsys.policies.tokenizer import Tokenizer
from rlsys.tools import Toolbox
from rlsys.trajectory import Prompt
from rlsys.vision.image_codec import BitCodec

# A larger set of training rows is tokenised as it is drawn.
MOST_HELD = 10_000
_SAMPLE, _SEARCHED = 100, 1000


class Prompts(Sequence[Prompt]):
    """Those of `data.train` or `data.eval`. Each has every column, with None where its row has none."""

    def __init__(self, which: str, reader: RowReader) -> None:
        self._which, self._reader = which, reader
        self.roles: dict[str, dict[str, None]] = {}  # by role, the columns that serve as it, in their order
        with blaming(f"data.{self._which}"):
            self._table = open_table(reader.config.data, which)
            self._whole = which == "eval" or len(self._table) <= MOST_HELD
            first = range(len(self._table) if self._whole else MOST_HELD)
            self._blank = dict.fromkeys(name for at in first for name in self._columns(at).for_rewards)
            tried = first if self._whole else first[:_SAMPLE]
            self.sample = [prompt for at in tried if (prompt := self._make(at))]
            if not self.sample:
                raise ValueError(f"all of its first {len(tried):,} rows are too long, and were dropped")
        self.checked = list(self.sample)  # and, of a large set, the rows that `check` has seen

    def __len__(self) -> int:
        return len(self.sample if self._whole else self._table)

    def __getitem__(self, index: Any) -> Any:
        if self._whole:
            return self.sample[index]
        with blaming(f"data.{self._which}"):
            for at in range(start := range(len(self))[index], start + _SEARCHED):
                if prompt := self._make(at % len(self)):
                    return prompt
            raise ValueError(f"the {_SEARCHED:,} rows from row {start + 1:,} on are all too long")

    def check(self, rows: Iterable[int]) -> str:
        """Has these `rows` show their faults now. Returns what a user should know, if anything."""
        if self._whole:
            overlong = len(self._table) - len(self.sample)
            return f"{overlong:,} overlong rows are dropped" if overlong else ""
        rows = sorted(set(rows))
        with blaming(f"data.{self._which}"):
            drawn = [prompt for at in rows if (prompt := self._make(at))]
        self.checked += drawn
        overlong = len(rows) - len(drawn)
        dropped = f"; {overlong:,} are overlong, and give way to the next row" if overlong else ""
        return f"the first {len(rows):,} rows that this run draws were checked{dropped}"

    def fingerprint(self) -> str:
        """The same for the same rows, however their file was saved. A large set is known by its size and samples."""
        if self._whole:
            return prompts_fingerprint(self.sample)
        with blaming(f"data.{self._which}"):
            return _digest([len(self), *(self._table[at].values for at in range(0, len(self), len(self) // _SAMPLE))])

    def image_keys(self, column: str) -> list[list[int]]:
        rows = (self._table[at] for at in range(len(self._table) if self._whole else _SAMPLE))
        return [[picture.key for picture in pictures_of(row.values.get(column), row.folder)] for row in rows]

    def _columns(self, at: int) -> Columns:
        """Also notes which columns serve as what."""
        columns = recognise(self._table[at], self._reader.config)
        for role, name in columns.roles.items():
            self.roles.setdefault(role, {})[name] = None
        return columns

    def _make(self, at: int) -> Prompt | None:
        """None for a row that is dropped."""
        row, data = self._table[at], self._reader.config.data
        columns = recognise(row, self._reader.config)
        values = columns.values
        try:
            prompt = _prompt(self._reader, values, _id(values, at + 1), row.folder, held_out=self._which == "eval")
        except Overlong as error:
            if data.overlong == "refuse":
                raise ValueError(f"{row.where}: {error}; data.overlong=drop leaves such rows out") from None
            return None
        except ValueError as error:
            raise ValueError(f"{row.where}: {error}") from None
        return replace(prompt, columns=self._blank | columns.for_rewards, where=row.where)


def load_texts(config: Config, folder: Path, now: datetime) -> Dataset:
    tokenizer, drawing, fingerprints = load_tokenizer(config, now), None, {}
    if config.model.kind == "interleaved":
        codec = BitCodec(config.interleaved, folder)
        shape = dict(zip(("steps", "bits"), codec.shape, strict=True))
        config = replace(config, interleaved=INTERLEAVED.complete(config.interleaved, folder, shape))
        drawing = image_rule(config.interleaved, tokenizer), codec
        fingerprints[codec.KEY] = codec.fingerprint(codec.trial)
    toolbox = Toolbox(config, tokenizer) if config.env.tools else None
    reader = RowReader(config, tokenizer, drawing, toolbox.schemas if toolbox else ())
    train, held_out = Prompts("train", reader), Prompts("eval", reader) if config.data.eval else None
    notes = {
        "columns": "; ".join(f"{role}: {' or '.join(names)}" for role, names in train.roles.items()),
        "tool calls": toolbox.description if toolbox else "",
        "data.train": train.check(islice(PromptOrder.of(config, len(train)).of_run(config), MOST_HELD)),
        "data.eval": held_out.check(()) if held_out else "",
    }
    evaluated = held_out.sample if held_out else []
    fingerprints |= {"data.train": train.fingerprint(), "data.eval": prompts_fingerprint(evaluated)}
    if drawing and config.algorithm.supervised:
        fingerprints["completion_images"] = _digest(train.image_keys("completion_images"))
    fingerprints["the tokenised data"] = tokens_fingerprint(train.sample + evaluated, tokenizer)
    notes = {key: note for key, note in notes.items() if note}
    return Dataset(config, train, train.checked, evaluated, fingerprints, notes=notes)


def prompts_fingerprint(prompts: Sequence[Prompt]) -> str:
    def plain(prompt: Prompt) -> dict[str, Any]:
        return {name: value for name, value in prompt.columns.items() if name == name.lower() and " " not in name}

    return _digest([_digest([prompt.id, prompt.content, plain(prompt)]) for prompt in prompts])


def tokens_fingerprint(prompts: Sequence[Prompt], tokenizer: Tokenizer) -> str:
    """Changes with the tokenizer, the chat template, the end tokens and the prompts' images."""
    digest = hashlib.sha256(json.dumps(tokenizer.end_ids).encode())
    for prompt in prompts:
        digest.update(prompt.tokens.astype("<i8").tobytes())
    return digest.hexdigest()


def _prompt(reader: RowReader, row: dict[str, Any], name: str | int, folder: Path, *, held_out: bool) -> Prompt:
    config, content = reader.config, reader.content(row)
    tokens = reader.tokens(row, pictures := reader.pictures(row, folder))
    # A held-out row needs no completion; those that have one give `eval/loss`.
    given = config.algorithm.supervised and (not held_out or row.get("completion") is not None)
    if held_out or not given:
        most = config.rollout.max_new_tokens
        forced = most // reader.drawing[0].steps if reader.drawing else 0
        reader.check_room(
            tokens, "rollout.max_new_tokens" + " with the end tokens of images" * bool(forced), most + forced
        )
    target = reader.target(row, tokens, pictures, folder) if given else None
    return Prompt(name, tokens, content, {}, target=target, pictures=pictures, marked=reader.marked(row, pictures))


def _id(row: dict[str, Any], number: int) -> str | int:
    given = row.get("id")
    if isinstance(given, float) and given.is_integer():  # tables write 14 as 14.0
        return int(given)
    if given is not None and type(given) not in (str, int):
        raise ValueError(f"the id must be a string or a whole number, not {given!r}")
    return number if given is None else given


def _digest(value: Any) -> str:
    def plain(item: Any) -> str:
        return hashlib.sha256(item).hexdigest() if isinstance(item, bytes) else str(item)

    return hashlib.sha256(json.dumps(value, sort_keys=True, default=plain).encode()).hexdigest()
