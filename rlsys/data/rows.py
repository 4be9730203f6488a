"""From one row of data to a prompt. Every fault is a ValueError with its cause."""

import json
import re
from collections.abc import Iterable
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np

from rlsys.config.schema import Config
from rlsys.data.tables.table import Row
from rlsys.errors import blaming
from rlsys.model.tokenizer import Tokenizer
from rlsys.rollout.agents.toolbox import Toolbox
from rlsys.rollout.agents.tools import CallReader, require_tools_in_prompt, template_arguments
from rlsys.trajectory import IMAGE_TAG, TEXT, Messages, Picture, Prompt, PromptId, Segment, Steps, message_text

# The arguments that rewards get from us.
_RESERVED = ("prompts", "completions", "completion_ids", "drawn_images")
_RESERVED_BY_ENV = ("turns", "environment_rewards")
_LONGEST_COMPLETION = 1 << 20  # tokens, where the model states no context length


class Overlong(ValueError):
    """A row has too many tokens. `data.overlong` says whether it is refused or dropped."""


class RowReader:
    """Turns rows of text into prompts. The kinds whose rows also hold images extend it."""

    def __init__(self, config: Config, tokenizer: Tokenizer) -> None:
        self.config = config
        self.tokenizer = tokenizer
        with closing(Toolbox(config.env.tools)) as toolbox:
            self._schemas = toolbox.schemas()
        with blaming("env.tools"):
            self.call_syntax = CallReader(tokenizer).require_tools(self._schemas) if config.env.tools else ""

    def prompt(self, row: dict[str, Any], prompt_id: PromptId, folder: Path, *, held_out: bool) -> Prompt:
        """Returns the row as a prompt, without its columns. The paths in it are relative to `folder`."""
        content = self.content(row)
        pictures = self.pictures(row, folder)
        tokens = self.tokens(row, pictures)
        # A held-out row needs no completion; those that have one give `eval/loss`.
        algorithm = self.config.algorithm
        has_target = algorithm.supervised
        if held_out:
            has_target = (algorithm.supervised or algorithm.distills) and row.get("completion") is not None
        if held_out or not has_target:
            self.check_room_to_generate(tokens)
        target = self.target(row, tokens, pictures, folder) if has_target else None
        return Prompt(prompt_id, tokens, content, {}, target=target, pictures=pictures)

    def fingerprints(self, rows: Iterable[Row]) -> dict[str, str]:
        """Returns digests of what else these training rows' prompts depend on, for the run's identity."""
        return {}

    def content(self, row: dict[str, Any]) -> str | Messages:
        """Returns the row's prompt, as text or messages. Raises ValueError if it is malformed or a column clashes."""
        reserved = _RESERVED + _RESERVED_BY_ENV if self.config.env.is_on else _RESERVED
        if clash := [column for column in reserved if column in row]:
            raise ValueError(f"rewards get their own {clash[0]!r} argument, so rename that column")
        content = row["prompt"]
        if not isinstance(content, str | list):
            raise ValueError(f"the prompt must be text or a list of messages, not {_excerpt(content)}")
        if not content:
            raise ValueError("the prompt is empty")
        for number, message in enumerate(content if isinstance(content, list) else [], 1):
            self._check_message(number, message)
        return content

    def pictures(self, row: dict[str, Any], folder: Path) -> tuple[Picture, ...]:
        """Returns the images that the model is shown with this row."""
        if (row.get("images") or row.get("image")) and IMAGE_TAG in str(row["prompt"]):
            raise ValueError(
                f"the prompt has an {IMAGE_TAG} for an image, which a {self.config.model.kind} model cannot see"
            )
        return ()

    def template_args(self, row: dict[str, Any]) -> dict[str, Any]:
        """Returns what this row passes to the chat template, beside `data.chat_template_args`."""
        return {} if isinstance(row["prompt"], str) else template_arguments(row, self._schemas)

    def tokens(self, row: dict[str, Any], pictures: tuple[Picture, ...]) -> np.ndarray:
        """Returns the ids of the row's prompt, which `content` has checked."""
        data = self.config.data
        content = row["prompt"]
        arguments = self.template_args(row)
        text = content if isinstance(content, str) else "".join(map(message_text, content))
        text += json.dumps(arguments, default=str) if arguments else ""
        if self.tokenizer.is_far_over(text, data.max_prompt_tokens):
            raise Overlong(f"the prompt has {len(text):,} characters, far over data.max_prompt_tokens")
        if row.get("tools") is not None and arguments.get("tools") is row["tools"]:
            require_tools_in_prompt(self.tokenizer, content, arguments)
        tokens = self._encode(content, pictures, arguments)
        if not len(tokens):
            raise ValueError("the prompt has no tokens")
        if len(tokens) > data.max_prompt_tokens:
            note = f" ({(tokens < 0).sum()} for images, which model.image_processor can shrink)" if pictures else ""
            raise Overlong(
                f"the prompt has {len(tokens)} tokens{note}, over data.max_prompt_tokens ({data.max_prompt_tokens})"
            )
        self._check_embedded("prompt", tokens)
        return tokens

    def check_room_to_generate(self, tokens: np.ndarray) -> None:
        """Raises Overlong unless the model's context holds the prompt's `tokens` and the longest completion."""
        self._check_room(tokens, "rollout.max_new_tokens", self.config.rollout.max_new_tokens)

    def target(self, row: dict[str, Any], tokens: np.ndarray, pictures: tuple[Picture, ...], folder: Path) -> Segment:
        """Returns the prompt and its `completion` as one segment, as if the policy had sampled it."""
        segment = self._segment(row, tokens, pictures, folder)
        self._check_room(tokens, "its completion", len(segment.tokens) + 1 - len(tokens))
        return segment

    def _encode(self, content: str | Messages, pictures: tuple[Picture, ...], arguments: dict[str, Any]) -> np.ndarray:
        return np.array(self.tokenizer.encode(content, arguments), np.int32)

    def _segment(self, row: dict[str, Any], tokens: np.ndarray, pictures: tuple[Picture, ...], folder: Path) -> Segment:
        """Lays out the assistant's turns, and all between them, as an episode has them. Only those turns are steps."""
        whole = tokens.tolist()
        places: list[int] = []  # in `whole`, of the chosen tokens
        for between, turn in self._turns(row):
            if places:
                whole += self.tokenizer.between_turns(whole[-1], between, self.template_args(row))
            text = self._completion_text(row | {"completion": turn})
            ids = self.tokenizer.closed(
                row["prompt"], self.tokenizer.continuation(row["prompt"], text, self.template_args(row))
            )
            places += range(len(whole), len(whole) + len(ids))
            whole += ids
        laid_out = np.array(whole, tokens.dtype)  # an image's tokens need 64 bits
        chosen = laid_out[places][:, None]
        self._check_embedded("completion", chosen)
        steps = Steps(np.array(places) - 1, chosen, np.zeros(chosen.shape, np.float32))
        return Segment(laid_out[:-1], {TEXT: steps}, None, {picture.key: picture for picture in pictures})

    def _turns(self, row: dict[str, Any]) -> list[tuple[Messages, Any]]:
        """Returns each turn of the row's completion, after the other messages that come before it."""
        completion = row.get("completion")
        if not isinstance(completion, list) or len(completion) < 2 or all(map(_is_part, completion)):
            _completion(row)  # which raises for a row without one
            return [([], completion)]
        if isinstance(row["prompt"], str):
            raise ValueError("a completion of several messages needs a prompt of messages")
        turns: list[tuple[Messages, Any]] = []
        between: Messages = []
        for number, message in enumerate(completion, len(row["prompt"]) + 1):
            if isinstance(message, dict):
                message = message | {"content": _joined(message.get("content"))}
            self._check_message(number, message)
            if isinstance(message["content"], list) or (message["role"] != "assistant" and not turns):
                raise ValueError(
                    f"message {number} must be part of the prompt: it holds an image, or precedes all replies"
                )
            if self.tokenizer.is_far_over(message_text(message), self.tokenizer.context_length or _LONGEST_COMPLETION):
                raise Overlong(
                    f"message {number} has {len(message_text(message)):,} characters, far over the model's positions"
                )
            if message["role"] == "assistant":
                turns.append((between, message))
                between = []
            else:
                between.append(message)
        return turns

    def _check_room(self, tokens: np.ndarray, what: str, following: int) -> None:
        limit = self.tokenizer.context_length
        if limit is not None and len(tokens) + following > limit:
            raise Overlong(
                f"the prompt's {len(tokens)} tokens and {what} ({following}) are over the model's {limit} positions"
            )

    def _completion_text(self, row: dict[str, Any]) -> str:
        """Returns what the model is to write. Text stays as it is, and a message is written as the template does."""
        completion = _completion(row)
        prompt = row["prompt"]
        text = completion if isinstance(completion, str) else message_text(completion)
        limit = self.tokenizer.context_length or _LONGEST_COMPLETION
        if self.tokenizer.is_far_over(text, limit):
            raise Overlong(f"the completion has {len(text):,} characters, far over the model's {limit:,} positions")
        if isinstance(completion, str):
            return completion
        if isinstance(prompt, list) and prompt[-1]["role"] != "assistant":
            return self.tokenizer.chat.completion(completion, self.template_args(row), self.tokenizer.end_tokens)
        if completion.get("tool_calls") or completion.get("reasoning_content"):
            raise ValueError("a completion with tool calls or reasoning needs a prompt of messages, with no prefill")
        return self.tokenizer.chat.assistant_text(completion["content"])

    def _check_embedded(self, what: str, ids: np.ndarray) -> None:
        if ids.max() >= self.tokenizer.classes:
            raise ValueError(f"the {what} has token {ids.max()}, but the model embeds only {self.tokenizer.classes}")

    def _check_message(self, number: int, message: Any) -> None:
        if not isinstance(message, dict) or not isinstance(message.get("role"), str):
            raise ValueError(f"message {number} must be an object with a role and a content")
        # A chat template would write a misspelt role into the prompt, or drop the message.
        if not re.fullmatch("[a-z_]+", message["role"]):
            raise ValueError(f"the role of message {number} is {message['role']!r}; write it as in 'user' or 'system'")
        _check_calls(message, f"message {number}")
        content = message.get("content")
        if self.config.kind.sees_images and isinstance(content, list):
            if wrong := [part for part in content if not _is_part(part)]:
                raise ValueError(f"a part of message {number} is neither a text nor an image: {_excerpt(wrong[0])}")
        elif not isinstance(content, str) and not (content is None and message.get("tool_calls")):
            parts = ", as model.kind is not vision_language" if isinstance(content, list) else ""
            raise ValueError(f"the content of message {number} must be text{parts}")


def _is_part(part: Any) -> bool:
    kind = part.get("type") if isinstance(part, dict) else None
    return kind == "image" or (kind == "text" and isinstance(part.get("text"), str))


def _check_calls(message: dict[str, Any], which: str) -> None:
    calls = message.get("tool_calls") or []
    for call in calls if isinstance(calls, list) else [None]:
        function = call.get("function", call) if isinstance(call, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise ValueError(f"the tool_calls of {which} must be a list of calls, each with a name: {_excerpt(calls)}")


def _completion(row: dict[str, Any]) -> str | dict[str, Any]:
    """Returns the row's completion as text, or as one assistant message whose content is text."""
    cell = row.get("completion")
    message = cell[0] if isinstance(cell, list) and len(cell) == 1 else cell
    if isinstance(message, dict) and message.get("role") == "assistant":
        _check_calls(message, "the completion")
        content = _joined(message.get("content"))
        if isinstance(content, str) or (content is None and message.get("tool_calls")):
            return message | {"content": content or ""}
    elif isinstance(text := _joined(cell), str):
        return text
    problem = f"not {_excerpt(cell)}" if "completion" in row else "and this row has none"
    raise ValueError(
        f"supervised training needs a column 'messages', or a 'completion' as text or assistant's turns, {problem}"
    )


def _joined(content: Any) -> Any:
    """Returns a list of text parts as one text, and anything else as it is."""
    if isinstance(content, list) and all(_is_part(part) and part["type"] == "text" for part in content):
        return "".join(part["text"] for part in content)
    return content


def _excerpt(value: Any) -> str:
    return json.dumps(value, default=repr)[:80]
