"""From text to token ids, such that what a message says is never taken for a control token.

`as_text` puts a break inside each control token that a message spells. The break passes through the chat template, and
`encode` tokenises the two sides of it apart, so that they come out as ordinary text.
"""

import re
import uuid
from collections.abc import Iterable
from typing import Any

BREAK = f"x{uuid.uuid4().hex}x"  # letters and digits, which no filter of a template changes


def any_of(tokens: Iterable[str]) -> re.Pattern[str]:
    """Returns a pattern that finds each of `tokens`, the longest first. Without tokens it finds nothing."""
    return re.compile("|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)")


def as_text(value: Any, control_tokens: re.Pattern[str]) -> Any:
    """Returns a text, or a structure of texts, with a break after the first character of each control token."""
    if isinstance(value, dict):
        return {as_text(key, control_tokens): as_text(item, control_tokens) for key, item in value.items()}
    if isinstance(value, list):
        return [as_text(item, control_tokens) for item in value]
    if not isinstance(value, str):
        return value
    pieces = []
    start = 0
    while match := control_tokens.search(value, start):
        pieces.append(value[start : match.start() + 1])
        start = match.start() + 1
    return BREAK.join([*pieces, value[start:]])


def encode(tokenizer: Any, text: str) -> list[int]:
    """Returns the ids of a text that may hold breaks. The tokenizer adds no token of its own."""
    first, *others = text.split(BREAK)
    ids = tokenizer.encode(first, add_special_tokens=False, verbose=False)  # callers check the length
    for piece in others:
        ids += encode_after(tokenizer, "\n", piece)
    return ids


def encode_after(tokenizer: Any, before: str, text: str) -> list[int]:
    """Returns the ids of `text` as it follows `before`. On its own, some tokenizers would put a space before it."""
    for context in (before, "\n"):
        start = encode(tokenizer, context)
        whole = encode(tokenizer, context + text)
        if whole[: len(start)] == start:  # or else a token spans both
            return whole[len(start) :]
    return encode(tokenizer, text)
