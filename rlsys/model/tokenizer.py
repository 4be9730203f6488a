"""Text to tokens and back, in one place, so that every role sees the same ids."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import transformers

from rlsys.errors import InputError
from rlsys.model.chat import encoding, thinking
from rlsys.model.chat.template import Arguments, ChatTemplate
from rlsys.model.model_config import context_length, read_config
from rlsys.trajectory import Messages, Picture

_MAX_TOKEN_CHARACTERS = 256
_PIECE = 1 << 15  # characters of a long text that are tokenised at once, to count its tokens
_TOKENS_ADDED_BY_A_CUT = 16  # at most, where such a piece ends inside a word


class Tokenizer:
    """The tokenizer and chat template in a model's folder. Raises InputError if they cannot be read."""

    def __init__(
        self, folder: Path, now: datetime | None = None, template_args: Arguments | None = None, *, vision: bool = False
    ) -> None:
        """`template_args` go to every use of the chat template. `now` is the time for those that write the date."""
        config = read_config(folder, vision=vision)
        try:
            self._inner = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
            generation = folder / "generation_config.json"
            generation_ends = json.loads(generation.read_bytes()).get("eos_token_id") if generation.is_file() else None
        except Exception as error:
            cause = str(error).partition("\n")[0]
            raise InputError(f"model.path: cannot read the tokenizer in {folder}: {cause}") from error
        # Without its files, transformers makes a tokenizer that knows only the special tokens.
        if len(self._inner) <= len(self._inner.all_special_ids):
            raise InputError(f"model.path: {folder} has no tokenizer files")
        self.chat = ChatTemplate(self._inner, template_args, now, parts=vision)
        self.classes: int = config.vocab_size
        self.context_length = context_length(config)
        ends = (self._inner.eos_token_id, generation_ends, getattr(config, "eos_token_id", None))
        ids = {end for entry in ends for end in (entry if isinstance(entry, list) else [entry])}
        self._declared_ends: list[int] = sorted(end for end in ids if end is not None and end < self.classes)
        self.banned_ids: list[int] = []  # never proposed

    @cached_property
    def end_ids(self) -> list[int]:
        """The tokens that end a completion: those in the model's files, and those with which its template ends one."""
        return sorted({*self._declared_ends, *self._turn_end_ids, *self._ids(self.chat.call_ends())})

    @property
    def end_tokens(self) -> list[str]:
        return self._texts(self.end_ids)

    @property
    def response_template(self) -> Mapping[str, Any] | None:
        """What the tokenizer's own files say of how to parse a reply, if anything."""
        return getattr(self._inner, "response_template", None)

    def check_alike(self, other: Self, longest: int) -> None:
        """Raises ValueError unless the `other` model reads this one's ids alike, in sequences of `longest` tokens."""
        ours, theirs = ({index: token for token, index in each._inner.get_vocab().items()} for each in (self, other))
        for index in sorted(ours | theirs):
            if ours.get(index) != theirs.get(index):
                raise ValueError(f"its token {index} is {theirs.get(index)!r}, and the policy's is {ours.get(index)!r}")
        # Beyond the tokens, either head may be padded.
        if unknown := [index for index in sorted(ours) if other.classes <= index < self.classes]:
            raise ValueError(f"its head has {other.classes:,} classes, and so lacks the token {ours[unknown[0]]!r}")
        longest = min(longest, self.context_length or longest)
        if other.context_length and other.context_length < longest:
            raise ValueError(
                f"it reads {other.context_length:,} tokens, and this job's sequences may have {longest:,}; lower "
                "data.max_prompt_tokens"
            )

    def encode(self, content: str | Messages, template_args: Arguments) -> list[int]:
        """Returns a prompt's ids. Text keeps its control tokens, and messages have none. Raises ValueError."""
        ids = encoding.encode(self._inner, self.prompt_text(content, template_args))
        return self._with_bos(ids) if isinstance(content, str) else ids

    def prompt_text(self, content: str | Messages, template_args: Arguments) -> str:
        """Returns a text prompt as it is, and messages as the chat template renders them. Raises ValueError."""
        return content if isinstance(content, str) else self.chat.prompt(content, template_args)

    def is_far_over(self, text: str, limit: int) -> bool:
        """Returns whether a long text surely has over `limit` tokens. Tokenising it whole takes 100 times its size."""
        if len(text) <= _PIECE:
            return False
        if len(text) > _MAX_TOKEN_CHARACTERS * limit:
            return True
        count = 0
        for start in range(0, len(text), _PIECE):
            count += len(encoding.encode(self._inner, text[start : start + _PIECE])) - _TOKENS_ADDED_BY_A_CUT
            if count > limit:
                return True
        return False

    def continuation(self, prompt: str | Messages, text: str, template_args: Arguments) -> list[int]:
        """Returns the tokens of `text` as it follows the prompt."""
        return encoding.encode_after(self._inner, self.prompt_text(prompt, template_args), text)

    def closed(self, prompt: str | Messages, ids: list[int]) -> list[int]:
        """Returns a completion's tokens with the end token that a policy would choose. Raises ValueError."""
        ends = [self._inner.eos_token_id, *self.end_ids]
        if not isinstance(prompt, str):
            ends = self.chat.closing_ids() + self._turn_end_ids + ends
        ends = [end for end in ends if end in self.end_ids]
        if not ends:
            raise ValueError("the model has no end token to close the completion with")
        return ids if ids and ids[-1] in self.end_ids else [*ids, ends[0]]

    def between_turns(self, last: int, observation: Messages, template_args: Arguments | None) -> list[int]:
        """Returns the tokens from a turn that ended with the token `last` to the next. Raises ValueError.

        Without `template_args` the prompt is plain text, and so is the observation, with its control tokens.
        """
        last_token = self.decode([last], special=True)
        if template_args is None:
            text = "".join(message["content"] for message in observation)
            if last in self.end_ids and (repeated := encoding.any_of(self.end_tokens).match(text)):
                text = text[repeated.end() :]
        else:
            text = self.chat.between_turns(last_token, observation, template_args, self.end_tokens)
        ids = encoding.encode_after(self._inner, last_token, text)
        return [token for token in ids if token < self.classes and token not in self.banned_ids]

    def turn_inputs(
        self, last: int | None, messages: Messages, pictures: Sequence[Picture], template_args: Arguments | None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Returns the ids of `messages` after a turn that ended with the token `last`, or without one as a prompt.

        They come twice: as the model reads them, and with a bare mark for each image, as vLLM does. Raises ValueError.
        """
        if last is None:
            ids = self.encode(messages, template_args or {})
        else:
            ids = self.between_turns(last, messages, template_args)
        if unread := [token for token in ids if token >= self.classes or token in self.banned_ids]:
            raise ValueError(f"the model cannot read the token {self.decode(unread[:1], special=True)!r} as text")
        return np.array(ids, np.int32), np.array(ids, np.int32)

    def open_thinking(self, prompt: np.ndarray) -> str:
        """Returns the tag of a thinking block that the prompt leaves open for the model, or an empty text."""
        marks = np.flatnonzero(np.isin(prompt, self._turn_mark_ids))
        turn = prompt[marks[-1] + 1 :] if len(marks) else prompt[-32:]
        text = self.decode(turn[turn >= 0].tolist(), special=True)
        tag = thinking.open_tag(text)
        # Where no token marks the last turn, a tag further up may be part of the question.
        return tag if len(marks) or text.rstrip().endswith(tag) else ""

    def decode(self, ids: Sequence[int], *, special: bool = False) -> str:
        """Returns the text of `ids`, with special tokens only if `special`."""
        return self._inner.decode(ids, skip_special_tokens=not special, clean_up_tokenization_spaces=False)

    def decode_reply(self, ids: Sequence[int]) -> str:
        """Returns the text with special tokens such as `<answer>`, but without those that say nothing, such as BOS."""
        return self.decode([token for token in ids if token not in self._silent_ids], special=True)

    def without_special_tokens(self, text: str) -> str:
        """Returns `text` with the special tokens removed."""
        return self._special_tokens.sub("", text)

    def token_id(self, token: str) -> int | None:
        """Returns a token's id, or None unless both the tokenizer and the model have it."""
        index = self._inner.get_vocab().get(token)
        return index if index is not None and index < self.classes else None

    def add_special_tokens(self, tokens: list[str]) -> int:
        """Adds `tokens` to the vocabulary, and returns its new size."""
        self._inner.add_tokens(tokens, special_tokens=True)
        return len(self._inner)

    def save(self, folder: Path) -> None:
        """Writes the tokenizer's files to `folder`, for `from_pretrained`."""
        self._inner.save_pretrained(folder)

    def _with_bos(self, ids: list[int]) -> list[int]:
        """Adds a BOS where the tokenizer would, unless the text has its own; never an end token that it adds."""
        bos = [self._inner.bos_token_id]
        return bos + ids if self._adds_bos and ids[:1] != bos else ids

    @cached_property
    def _adds_bos(self) -> bool:
        return self._inner.encode("a")[:1] == [self._inner.bos_token_id] != encoding.encode(self._inner, "a")[:1]

    @cached_property
    def _turn_end_ids(self) -> list[int]:
        return self._ids(self.chat.turn_ends(self._texts(self._declared_ends)))

    @cached_property
    def _turn_mark_ids(self) -> list[int]:
        return self._ids(sorted(self.chat.turn_marks - {self._inner.bos_token}))

    @cached_property
    def _silent_ids(self) -> set[int]:
        return {getattr(self._inner, f"{name}_token_id") for name in ("bos", "eos", "pad", "unk")}

    @cached_property
    def _special_tokens(self) -> Any:
        return encoding.any_of(self.chat.special_tokens)

    def _ids(self, tokens: list[str]) -> list[int]:
        """Returns the ids of `tokens`, without those that the model does not embed."""
        return [token for token in self._inner.convert_tokens_to_ids(tokens) if token < self.classes]

    def _texts(self, ids: list[int]) -> list[str]:
        return [text for token in ids if (text := self.decode([token], special=True))]
