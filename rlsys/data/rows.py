"""From one row of data to a prompt. Every fault is a ValueError with its cause."""

import json
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from rlsys.config import Config
from rlsys.images import TAG, open_picture, pictures_of
from rlsys.policies.processor import Processor
from rlsys.policies.tokenizer import Tokenizer
from rlsys.policies.transcript import ImageRule, Transcript
from rlsys.trajectory import TEXT, Messages, Picture, Segment
from rlsys.vision.image_codec import BitCodec

# The arguments that rewards get from us.
_RESERVED = ("prompts", "completions", "completion_ids", "drawn_images")
_RESERVED_BY_ENV = ("turns", "environment_rewards")
_MOST_CHARACTERS = 256  # in a token


class Overlong(ValueError):
    pass


@dataclass(frozen=True)
class RowReader:
    config: Config
    tokenizer: Tokenizer
    drawing: tuple[ImageRule, BitCodec] | None = None  # of an interleaved policy
    template_args: dict[str, Any] = field(default_factory=dict)

    def content(self, row: dict[str, Any]) -> str | Messages:
        reserved = _RESERVED + _RESERVED_BY_ENV * self.config.env.is_on
        if clash := [column for column in reserved if column in row]:
            raise ValueError(f"rewards get their own {clash[0]!r} argument, so rename that column")
        content = row["prompt"]
        if not isinstance(content, str | list):
            raise ValueError(f"the prompt must be text or a list of messages, not {_shown(content)}")
        if not content:
            raise ValueError("the prompt is empty")
        for number, message in enumerate(content if isinstance(content, list) else [], 1):
            self._check_message(number, message)
        return content

    def pictures(self, row: dict[str, Any], folder: Path) -> tuple[Picture, ...]:
        """Those that the model is shown: inside the messages, or else in the column `images` or `image`."""
        if not isinstance(self.tokenizer, Processor):
            if (row.get("images") or row.get("image")) and TAG in str(row["prompt"]):
                raise ValueError(
                    f"the prompt has an {TAG} for an image, which a {self.config.model.kind} model cannot see"
                )
            return ()
        contents = [message.get("content") for message in row["prompt"]] if isinstance(row["prompt"], list) else []
        parts = [part for own in contents if isinstance(own, list) for part in own if part["type"] == "image"]
        inside = [part.get("image") or part.get("path") or part.get("url") for part in parts]
        given = {name: pictures_of(row.get(name), folder) for name in ("images", "image")}
        found = {name: own for name, own in (given | {"prompt": pictures_of(inside, folder)}).items() if own}
        if len(found) > 1:
            raise ValueError(f"it has images in {' and in '.join(map(repr, found))}; put them in one")
        return tuple(next(iter(found.values()), ()))

    def tokens(self, content: str | Messages, pictures: tuple[Picture, ...]) -> np.ndarray:
        data = self.config.data
        if not pictures and (size := len(str(content))) > _MOST_CHARACTERS * data.max_prompt_tokens + 10_000:
            raise Overlong(f"the prompt has {size:,} characters, far over data.max_prompt_tokens")
        if isinstance(self.tokenizer, Processor):
            tokens = self.tokenizer.encode_with(content, pictures, self.template_args)
        else:
            tokens = np.array(self.tokenizer.encode(content, self.template_args), np.int32)
        if not len(tokens):
            raise ValueError("the prompt has no tokens")
        if len(tokens) > data.max_prompt_tokens:
            shown = f" ({(tokens < 0).sum()} for images, which model.image_processor can shrink)" if pictures else ""
            raise Overlong(
                f"the prompt has {len(tokens)} tokens{shown}, over data.max_prompt_tokens ({data.max_prompt_tokens})"
            )
        if self.drawing and self.drawing[0].begin in tokens[:-1]:
            raise ValueError("the begin token of an image may stand only at the end of a prompt")
        self._check_embedded("prompt", tokens)
        return tokens

    def marked(self, content: str | Messages, pictures: tuple[Picture, ...]) -> np.ndarray | None:
        if not (pictures and isinstance(self.tokenizer, Processor)):
            return None
        return self.tokenizer.encode_marked(content, len(pictures), self.template_args)

    def check_room(self, tokens: np.ndarray, what: str, following: int) -> None:
        if (most := self.tokenizer.context_length) is not None and len(tokens) + following > most:
            raise Overlong(
                f"the prompt's {len(tokens)} tokens and {what} ({following}) are over the model's {most} positions"
            )

    def target(self, row: dict[str, Any], tokens: np.ndarray, pictures: tuple[Picture, ...], folder: Path) -> Segment:
        """The prompt and its `completion`, laid out as if the policy had made it."""
        text, content, arguments = _completion(row), row["prompt"], self.template_args
        *pieces, last = text.split(TAG) if self.drawing else [text]
        ids = [self.tokenizer.continuation(content, pieces[0], arguments)] if pieces else []
        ids += [self.tokenizer.continuation(TAG, piece, arguments) for piece in pieces[1:]]
        ending = self.tokenizer.continuation(TAG if pieces else content, last, arguments)
        ids.append(self.tokenizer.closed(content, ending, arguments))
        self._check_embedded("completion", np.concatenate(ids))
        if self.drawing:
            segment = self._with_images(tokens, ids, pictures_of(row.get("completion_images"), folder))
        else:
            chosen = np.array(ids[0], np.int32)
            segment = Segment.continuing(tokens, TEXT, chosen, np.zeros(len(chosen), np.float32), pictures=pictures)
        self.check_room(tokens, "its completion", len(segment.tokens) + 1 - len(tokens))
        return segment

    def _with_images(self, prompt: np.ndarray, texts: list[list[int]], pictures: list[Picture]) -> Segment:
        assert self.drawing
        rule, codec = self.drawing
        if len(pictures) != len(texts) - 1:
            raise ValueError(
                f"the completion has {len(texts) - 1} {TAG} tags, and completion_images has {len(pictures)}"
            )
        if prompt[-1] == rule.begin and (texts[0] or not pictures):
            raise ValueError(f"the prompt ends with the begin token, so the completion must start with {TAG}")
        if any(rule.begin in text for text in texts):
            raise ValueError(f"the completion holds the begin token itself; write {TAG} where an image goes")
        transcript = Transcript(prompt, rule)
        for text, picture in zip(texts, [*pictures, None], strict=True):
            for token in text:
                transcript.write(token)
            if picture:
                if transcript.due == TEXT:
                    transcript.write(rule.begin)
                for bits in codec.encode([open_picture(picture)])[0]:
                    transcript.draw(bits)
                transcript.close_image()
        return transcript.segment()

    def _check_embedded(self, what: str, ids: np.ndarray) -> None:
        if ids.max() >= self.tokenizer.classes:
            raise ValueError(f"the {what} has token {ids.max()}, but the model embeds only {self.tokenizer.classes}")

    def _check_message(self, number: int, message: Any) -> None:
        if not isinstance(message, dict) or not isinstance(message.get("role"), str):
            raise ValueError(f"message {number} must be an object with a role and a content")
        # A chat template would write a misspelt role into the prompt, or drop the message.
        if not re.fullmatch("[a-z_]+", message["role"]):
            raise ValueError(f"the role of message {number} is {message['role']!r}; write it as in 'user' or 'system'")
        content, sees = message.get("content"), isinstance(self.tokenizer, Processor)
        if sees and isinstance(content, list):
            if wrong := [part for part in content if not _is_part(part)]:
                raise ValueError(f"a part of message {number} is neither a text nor an image: {_shown(wrong[0])}")
        elif not isinstance(content, str) and not message.get("tool_calls"):
            parts = ", as model.kind is not vision_language" if isinstance(content, list) else ""
            raise ValueError(f"the content of message {number} must be text{parts}")


def _is_part(part: Any) -> bool:
    kind = part.get("type") if isinstance(part, dict) else None
    return kind == "image" or (kind == "text" and isinstance(part.get("text"), str))


def _completion(row: dict[str, Any]) -> str:
    completion = row.get("completion")
    if isinstance(completion, list) and len(completion) == 1 and isinstance(completion[0], dict):
        completion = completion[0].get("content") if completion[0].get("role") == "assistant" else completion
    if isinstance(completion, list) and all(_is_part(part) and part["type"] == "text" for part in completion):
        completion = "".join(part["text"] for part in completion)
    if not isinstance(completion, str):
        found = f"not {_shown(completion)}" if "completion" in row else "and this row has none"
        raise ValueError(f"supervised training needs a 'completion', as text or one assistant message, {found}")
    return completion


def _shown(value: Any) -> str:
    return json.dumps(value, default=repr)[:80]
