"""Text to tokens and back, in one place, so that every role sees the same ids."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

import transformers

from rlsys.errors import InputError
from rlsys.trajectory import Messages


class Tokenizer:
    def __init__(self, folder: Path, now: datetime | None = None) -> None:
        """`now` is the time that chat templates are told; some write the date into every prompt."""
        self._clock = {} if now is None else {"strftime_now": now.strftime}
        try:
            config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
            self._inner = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
            generation = folder / "generation_config.json"
            generation_ends = json.loads(generation.read_bytes()).get("eos_token_id") if generation.is_file() else None
        except Exception as error:
            cause = str(error).partition("\n")[0]
            raise InputError(f"model.path: cannot read the config and tokenizer in {folder}: {cause}") from error
        if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
            raise InputError(f"model.path: {folder} holds a {config.model_type} model, not a causal language model")
        # Without its files, transformers makes a tokenizer that knows only the special tokens.
        if len(self._inner) <= len(self._inner.all_special_ids):
            raise InputError(f"model.path: {folder} has no tokenizer files")
        config = config.get_text_config()
        self.classes: int = config.vocab_size
        self.context_length = _context_length(config)
        ends = (self._inner.eos_token_id, generation_ends, getattr(config, "eos_token_id", None))
        ids = {end for given in ends for end in (given if isinstance(given, list) else [given])}
        self.end_ids: list[int] = sorted(end for end in ids if end is not None and end < self.classes)

    def encode(self, content: str | Messages, template_args: Mapping[str, Any]) -> list[int]:
        """Raises ValueError with the cause."""
        if isinstance(content, str):
            ids, plain = self._inner.encode(content), self._inner.encode(content, add_special_tokens=False)
            # Keep a BOS that the tokenizer adds, unless the text has its own; never an end token that it adds.
            bos = [self._inner.bos_token_id]
            return bos + plain if ids[:1] == bos and plain[:1] != bos else plain
        if not self._inner.chat_template:
            raise ValueError("the prompt is a list of messages, but the model has no chat template")
        prefilled = content[-1]["role"] == "assistant"
        options = {"add_generation_prompt": not prefilled, "continue_final_message": prefilled, **template_args}
        try:
            text = self._inner.apply_chat_template(content, tokenize=False, **self._clock | options)
        except Exception as error:
            raise ValueError(f"the chat template failed with {type(error).__name__}: {error}") from error
        return self._inner.encode(text, add_special_tokens=False)

    def decode(self, ids: Sequence[int], *, special: bool = False) -> str:
        return self._inner.decode(ids, skip_special_tokens=not special, clean_up_tokenization_spaces=False)

    def save(self, folder: Path) -> None:
        self._inner.save_pretrained(folder)


def _context_length(config: Any) -> int | None:
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":
        # Past this length its frequencies switch for a whole pass, so a score would depend on its neighbours.
        return rope.get("original_max_position_embeddings") or config.original_max_position_embeddings
    return getattr(config, "max_position_embeddings", None)
