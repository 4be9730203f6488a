"""Rows to checked, tokenised prompts."""

import hashlib
import json
import re
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

import numpy as np

from rlsys.config import Config
from rlsys.config.world import SAVED_FILE
from rlsys.data.dataset import Dataset
from rlsys.data.jsonl import read_rows
from rlsys.errors import InputError
from rlsys.policies.tokenizer import Tokenizer
from rlsys.trajectory import Messages, Prompt

# The arguments that rewards get from us.
_RESERVED = ("prompts", "completions", "completion_ids")


def load_texts(config: Config, folder: Path, now: datetime) -> Dataset:
    if (folder / SAVED_FILE).exists():
        raise InputError(f"model.kind: {config.model.path} is a world model, so set this to world")
    tokenizer = Tokenizer(folder, now)
    splits = {f"data.{split}": load_prompts(split, config, tokenizer) for split in ("train", "eval")}
    train, held_out = splits.values()
    fingerprints = {key: prompts_fingerprint(prompts) for key, prompts in splits.items()}
    fingerprints["the tokenised data"] = tokens_fingerprint(train + held_out, tokenizer)
    return Dataset(config, train, held_out, fingerprints)


def load_prompts(split: str, config: Config, tokenizer: Tokenizer) -> list[Prompt]:
    """The prompts of `data.train` or `data.eval`. Every prompt has every column, with None where its row has none."""
    path = getattr(config.data, split)
    if path is None:
        return []
    try:
        rows = list(read_rows(Path(path)))
    except ValueError as error:
        raise InputError(f"data.{split}: {error}") from None
    if not rows:
        raise InputError(f"data.{split}: {path} has no rows")
    blank = dict.fromkeys(column for _, row in rows for column in row if column != "prompt")
    prompts = []
    for number, (where, row) in enumerate(rows, 1):
        try:
            content = _content(row)
            # A held-out row needs no completion; those that have one give `eval/loss`.
            given = config.algorithm.supervised and (split == "train" or row.get("completion") is not None)
            target = _target(row, content, config, tokenizer) if given else None
            tokens = _tokens(content, target, config, tokenizer, generated=split == "eval" or not given)
            columns = {column: row.get(column) for column in blank}
            prompts.append(Prompt(_id(row, number), tokens, content, columns, target=target))
        except ValueError as error:
            raise InputError(f"data.{split}: {where}: {error}") from None
    return prompts


def prompts_fingerprint(prompts: Sequence[Prompt]) -> str:
    """The same for the same rows, however their file was saved."""
    digest = hashlib.sha256()
    for prompt in prompts:
        digest.update(json.dumps([prompt.id, prompt.content, prompt.columns], sort_keys=True).encode())
    return digest.hexdigest()


def tokens_fingerprint(prompts: Sequence[Prompt], tokenizer: Tokenizer) -> str:
    """Changes with the tokenizer, the chat template and the end tokens."""
    digest = hashlib.sha256(json.dumps(tokenizer.end_ids).encode())
    for prompt in prompts:
        digest.update(prompt.tokens.astype("<i4").tobytes())
    return digest.hexdigest()


def _id(row: dict[str, Any], number: int) -> str | int:
    given = row.get("id")
    if given is not None and type(given) not in (str, int):
        raise ValueError(f"the id must be a string or a whole number, not {given!r}")
    return number if given is None else given


def _content(row: dict[str, Any]) -> str | Messages:
    if clash := [column for column in _RESERVED if column in row]:
        raise ValueError(f"rewards get their own {clash[0]!r} argument, so rename that column")
    if "prompt" not in row:
        raise ValueError(f"no 'prompt' column; it has {', '.join(map(repr, row)) or 'none'}")
    content = row["prompt"]
    if not isinstance(content, str | list):
        raise ValueError(f"the prompt must be text or a list of messages, not {json.dumps(content)[:80]}")
    if not content:
        raise ValueError("the prompt is empty")
    for number, message in enumerate(content if isinstance(content, list) else [], 1):
        if not isinstance(message, dict) or not isinstance(message.get("role"), str):
            raise ValueError(f"message {number} must be an object with a role and a content")
        # A chat template would write a misspelt role into the prompt, or drop the message.
        if not re.fullmatch("[a-z_]+", message["role"]):
            raise ValueError(f"the role of message {number} is {message['role']!r}; write it as in 'user' or 'system'")
        if not isinstance(message.get("content"), str) and not message.get("tool_calls"):
            raise ValueError(f"the content of message {number} must be text")
    return content


def _target(row: dict[str, Any], content: str | Messages, config: Config, tokenizer: Tokenizer) -> np.ndarray:
    completion = row.get("completion")
    if isinstance(completion, list) and len(completion) == 1 and isinstance(completion[0], dict):
        completion = completion[0].get("content") if completion[0].get("role") == "assistant" else completion
    if not isinstance(completion, str):
        found = f"not {json.dumps(completion)[:80]}" if "completion" in row else "and this row has none"
        raise ValueError(f"supervised training needs a 'completion', as text or one assistant message, {found}")
    return np.array(tokenizer.encode_completion(content, completion, config.data.chat_template_args), np.int32)


def _tokens(
    content: str | Messages, target: np.ndarray | None, config: Config, tokenizer: Tokenizer, *, generated: bool
) -> np.ndarray:
    tokens = np.array(tokenizer.encode(content, config.data.chat_template_args), np.int32)
    size = len(tokens)
    if not size:
        raise ValueError("the prompt has no tokens")
    if size > config.data.max_prompt_tokens:
        raise ValueError(f"the prompt has {size} tokens, over data.max_prompt_tokens ({config.data.max_prompt_tokens})")
    following = {"rollout.max_new_tokens": config.rollout.max_new_tokens} if generated else {}
    for name, new in (following | ({} if target is None else {"its completion": len(target)})).items():
        if tokenizer.context_length is not None and size + new > tokenizer.context_length:
            raise ValueError(
                f"the prompt's {size} tokens and {name} ({new}) are over the model's "
                f"{tokenizer.context_length} positions"
            )
    for name, ids in (("prompt", tokens), ("completion", target)):
        if ids is not None and ids.max() >= tokenizer.classes:
            raise ValueError(f"the {name} has token {ids.max()}, but the model embeds only {tokenizer.classes}")
    return tokens
