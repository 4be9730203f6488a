"""Files of rows to checked, tokenised prompts."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from typing import Any

from rlsys.config import Config
from rlsys.config.interleaved import INTERLEAVED
from rlsys.data import jsonl, parquet
from rlsys.data.dataset import Dataset
from rlsys.data.rows import RowReader
from rlsys.errors import InputError
from rlsys.images import pictures_of
from rlsys.policies.interleaved import image_rule
from rlsys.policies.loading import load_tokenizer
from rlsys.policies.tokenizer import Tokenizer
from rlsys.trajectory import Prompt
from rlsys.vision.image_codec import BitCodec


def load_texts(config: Config, folder: Path, now: datetime) -> Dataset:
    tokenizer, drawing, fingerprints = load_tokenizer(config, now), None, {}
    if config.model.kind == "interleaved":
        codec = BitCodec(config.interleaved, folder)
        shape = dict(zip(("steps", "bits"), codec.shape, strict=True))
        config = replace(config, interleaved=INTERLEAVED.complete(config.interleaved, folder, shape))
        drawing = image_rule(config.interleaved, tokenizer), codec
        fingerprints[codec.KEY] = codec.fingerprint(codec.trial)
    train, held_out = (load_prompts(split, RowReader(config, tokenizer, drawing)) for split in ("train", "eval"))
    fingerprints |= {"data.train": prompts_fingerprint(train), "data.eval": prompts_fingerprint(held_out)}
    if drawing and config.algorithm.supervised:
        files = (pictures_of(p.columns.get("completion_images"), Path(config.data.train).parent) for p in train)
        fingerprints["completion_images"] = _digest([[picture.key for picture in own] for own in files])
    fingerprints["the tokenised data"] = tokens_fingerprint(train + held_out, tokenizer)
    return Dataset(config, train, held_out, fingerprints)


def read_rows(path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    return (parquet if path.suffix.lower() == ".parquet" else jsonl).read_rows(path)


def load_prompts(split: str, reader: RowReader) -> list[Prompt]:
    """The prompts of `data.train` or `data.eval`. Every prompt has every column, with None where its row has none."""
    if (given := getattr(reader.config.data, split)) is None:
        return []
    path = Path(given)
    try:
        rows = list(read_rows(path))
    except ValueError as error:
        raise InputError(f"data.{split}: {error}") from None
    if not rows:
        raise InputError(f"data.{split}: {path} has no rows")
    blank = dict.fromkeys(column for _, row in rows for column in row if column != "prompt")
    prompts = []
    for number, (where, row) in enumerate(rows, 1):
        try:
            prompt = _prompt(reader, row, _id(row, number), path.parent, held_out=split == "eval")
        except ValueError as error:
            raise InputError(f"data.{split}: {where}: {error}") from None
        prompts.append(replace(prompt, columns={column: row.get(column) for column in blank}))
    return prompts


def prompts_fingerprint(prompts: Sequence[Prompt]) -> str:
    """The same for the same rows, however their file was saved."""
    return _digest([_digest([prompt.id, prompt.content, prompt.columns]) for prompt in prompts])


def tokens_fingerprint(prompts: Sequence[Prompt], tokenizer: Tokenizer) -> str:
    """Changes with the tokenizer, the chat template, the end tokens and the prompts' images."""
    digest = hashlib.sha256(json.dumps(tokenizer.end_ids).encode())
    for prompt in prompts:
        digest.update(prompt.tokens.astype("<i8").tobytes())
    return digest.hexdigest()


def _prompt(reader: RowReader, row: dict[str, Any], name: str | int, folder: Path, *, held_out: bool) -> Prompt:
    config, content = reader.config, reader.content(row)
    tokens = reader.tokens(content, pictures := reader.pictures(row, folder))
    # A held-out row needs no completion; those that have one give `eval/loss`.
    given = config.algorithm.supervised and (not held_out or row.get("completion") is not None)
    if held_out or not given:
        most = config.rollout.max_new_tokens
        forced = most // reader.drawing[0].steps if reader.drawing else 0
        reader.check_room(
            tokens, "rollout.max_new_tokens" + " with the end tokens of images" * bool(forced), most + forced
        )
    target = reader.target(row, tokens, pictures, folder) if given else None
    return Prompt(name, tokens, content, {}, target=target, pictures=pictures, marked=reader.marked(content, pictures))


def _id(row: dict[str, Any], number: int) -> str | int:
    given = row.get("id")
    if given is not None and type(given) not in (str, int):
        raise ValueError(f"the id must be a string or a whole number, not {given!r}")
    return number if given is None else given


def _digest(value: Any) -> str:
    def plain(item: Any) -> str:
        return hashlib.sha256(item).hexdigest() if isinstance(item, bytes) else str(item)

    return hashlib.sha256(json.dumps(value, sort_keys=True, default=plain).encode()).hexdigest()
