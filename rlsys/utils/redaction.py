"""The one filter that keeps known secrets out of all that this process writes or shows."""

import json
import re
import sys
from collections.abc import Iterable
from typing import Any, TextIO
from urllib.parse import quote, quote_plus, unquote

HIDDEN = "<secret>"


class _Filter:
    secrets: frozenset[str] = frozenset()
    shapes: frozenset[str] = frozenset()  # regular expressions
    pattern: re.Pattern[str] | None = None


def known_secrets() -> frozenset[str]:
    """Returns the texts that `redact` hides now."""
    return _Filter.secrets


def set_secrets(secrets: Iterable[str]) -> None:
    """Makes these the texts that `redact` hides, also as Python, JSON and URLs write them."""
    _Filter.secrets = frozenset(secrets)
    spellings = {spelling for secret in _Filter.secrets for spelling in _spellings(secret)}
    longest_first = sorted(spellings, key=len, reverse=True)
    alternatives = [*_Filter.shapes, *map(re.escape, longest_first)]
    _Filter.pattern = re.compile("|".join(alternatives)) if alternatives else None


def hide_matches(shape: str) -> None:
    """Has `redact` hide whatever matches this regular expression, for the rest of the process's life."""
    _Filter.shapes |= {shape}
    set_secrets(_Filter.secrets)


def redact(value: Any) -> Any:
    """Returns a text, or a plain structure of texts, with HIDDEN in place of each known secret."""
    if _Filter.pattern is None:
        return value
    if isinstance(value, dict):
        return {redact(key): redact(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [redact(item) for item in value]
    return _Filter.pattern.sub(HIDDEN, value) if isinstance(value, str) else value


class RedactedStream:
    """Wraps standard output or error, and hides known secrets in what users' functions print."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        """Writes the text without its secrets, and returns the length of the original."""
        self._stream.write(redact(text))
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def redact_worker_output(secrets: Iterable[str]) -> None:
    """Has a worker's process hide these texts for the rest of its life, also in what it prints."""
    set_secrets(secrets)
    sys.stdout, sys.stderr = RedactedStream(sys.stdout), RedactedStream(sys.stderr)


def _spellings(secret: str) -> set[str]:
    stripped = secret.strip()  # a file from Windows leaves a carriage return on it
    encoded = stripped.encode(errors="surrogateescape")
    spellings = {
        stripped,
        repr(stripped)[1:-1],
        json.dumps(stripped)[1:-1],
        quote(encoded, safe=""),
        quote_plus(encoded),
        unquote(stripped),
    }
    return spellings - {""}
