"""Parsing JSON as users' data needs it, whether it is a whole row or one cell."""

import json
from typing import Any


class Typed(float):
    """A number such as 1.50, which reads as it was typed."""

    text: str

    def __repr__(self) -> str:
        return self.text


def parse_json(text: str) -> Any:
    """Numbers keep their spelling. Raises JSONDecodeError, or ValueError for JSON that is valid but of no use."""
    value = _DECODER.decode(text)
    if "\\u" in text:
        try:
            json.dumps(value, ensure_ascii=False).encode()
        except UnicodeEncodeError:
            raise ValueError("holds half of a surrogate pair, which is not text") from None
    return value


def _number(text: str) -> float:
    if repr(number := float(text)) == text:
        return number
    typed = Typed(text)
    typed.text = text
    return typed


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result = dict(pairs)
    if len(result) < len(pairs):
        keys = [key for key, _ in pairs]
        raise ValueError(f"the key {next(key for key in keys if keys.count(key) > 1)!r} stands twice")
    return result


_DECODER = json.JSONDecoder(object_pairs_hook=_without_repeats, parse_float=_number)
