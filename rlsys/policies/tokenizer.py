"""Text to tokens and back, in one place, so that every role sees the same ids."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

import transformers

from rlsys.errors import InputError
from rlsys.policies.model_config import context_length, read_config
from rlsys.trajectory import Messages

_MARK = "the-reply"


class Tokenizer:
    def __init__(self, folder: Path, now: datetime | None = None, *, vision: bool = False) -> None:
        """`now` is the time that chat templates are told; some write the date into every prompt."""
        self._clock = {} if now is None else {"strftime_now": now.strftime}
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
        self.classes: int = config.vocab_size
        self.context_length = context_length(config)
        ends = (self._inner.eos_token_id, generation_ends, getattr(config, "eos_token_id", None))
        ids = {end for given in ends for end in (given if isinstance(given, list) else [given])}
        self.end_ids: list[int] = sorted(end for end in ids if end is not None and end < self.classes)
        self.banned_ids: list[int] = []  # never proposed

    def encode(self, content: str | Messages, template_args: Mapping[str, Any]) -> list[int]:
        """Raises ValueError with the cause."""
        if isinstance(content, str):
            ids, plain = self._inner.encode(content), self._inner.encode(content, add_special_tokens=False)
            # Keep a BOS that the tokenizer adds, unless the text has its own; never an end token that it adds.
            bos = [self._inner.bos_token_id]
            return bos + plain if ids[:1] == bos and plain[:1] != bos else plain
        return self._inner.encode(self.prompt_text(content, template_args), add_special_tokens=False)

    def prompt_text(self, content: str | Messages, template_args: Mapping[str, Any]) -> str:
        if isinstance(content, str):
            return content
        if not self._inner.chat_template:
            raise ValueError("the prompt is a list of messages, but the model has no chat template")
        prefilled = content[-1]["role"] == "assistant"
        options = {"add_generation_prompt": not prefilled, "continue_final_message": prefilled, **template_args}
        return self._render(content, options)

    def continuation(self, prompt: str | Messages, text: str, template_args: Mapping[str, Any]) -> list[int]:
        """The tokens of `text` as it follows the prompt. On its own, some tokenizers would put a space before it."""
        for before in (self.prompt_text(prompt, template_args), "\n"):
            start, whole = (self._inner.encode(own, add_special_tokens=False) for own in (before, before + text))
            if whole[: len(start)] == start:  # or else a token spans both
                return whole[len(start) :]
        return self._inner.encode(text, add_special_tokens=False)

    def closed(self, prompt: str | Messages, ids: list[int], template_args: Mapping[str, Any]) -> list[int]:
        """A completion's tokens with the end token that a policy would choose. Raises ValueError with the cause."""
        ends = [self._inner.eos_token_id, *self.end_ids]
        if not isinstance(prompt, str):
            # Some chat models end a turn with another token than their tokenizer's own.
            turns = [{"role": "user", "content": "a"}, {"role": "assistant", "content": _MARK}]
            after = self._render(turns, template_args).rpartition(_MARK)[2]
            ends = self._inner.encode(after, add_special_tokens=False) + ends
        if not (ends := [end for end in ends if end in self.end_ids]):
            raise ValueError("the model has no end token to close the completion with")
        return ids if ids and ids[-1] in self.end_ids else [*ids, ends[0]]

    def between_turns(self, last: int, messages: Messages, template_args: Mapping[str, Any] | None) -> list[int]:
        """What leads from a turn that ended with the token `last` to the next. Without `template_args`, plain text."""
        text = "".join(message["content"] for message in messages)
        if template_args is not None:
            turns = [{"role": "user", "content": "a"}, {"role": "assistant", "content": _MARK}]
            options = {"add_generation_prompt": True, **template_args}
            text, bare = (self._render(turns + own, options).partition(_MARK)[2] for own in (messages, []))
            if messages and text == bare:
                raise ValueError(f"the chat template leaves out a message with the role {messages[0].get('role')!r}")
        # After the token itself, as some tokenizers put a space before a text that stands alone.
        ids = [
            token for token in self.continuation(self.decode([last], special=True), text, {}) if token < self.classes
        ]
        closed = last in self.end_ids and bool(ids) and ids[0] in self.end_ids
        return [token for token in ids[closed:] if token not in self.banned_ids]

    def _render(self, messages: Messages, options: Mapping[str, Any]) -> str:
        try:
            return self._inner.apply_chat_template(messages, tokenize=False, **{**self._clock, **options})
        except Exception as error:
            raise ValueError(f"the chat template failed with {type(error).__name__}: {error}") from error

    def decode(self, ids: Sequence[int], *, special: bool = False) -> str:
        return self._inner.decode(ids, skip_special_tokens=not special, clean_up_tokenization_spaces=False)

    def token_id(self, token: str) -> int | None:
        found = self._inner.get_vocab().get(token)
        return found if found is not None and found < self.classes else None

    def add_special_tokens(self, tokens: list[str]) -> int:
        """Returns the size of the vocabulary."""
        self._inner.add_tokens(tokens, special_tokens=True)
        return len(self._inner)

    def save(self, folder: Path) -> None:
        self._inner.save_pretrained(folder)
