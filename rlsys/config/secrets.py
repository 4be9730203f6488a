"""Keeping the secrets of a config out of all that is saved or printed."""

import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from rlsys.config.options import leaves
from rlsys.config.schema import Config
from rlsys.errors import InputError, RunError
from rlsys.functions import is_url

FORWARDED = "RLSYS_FORWARD_ENV"  # names the variables that the driver hands to its workers

_SHORTEST = 8
_VARIABLE = re.compile(r"(^|_)(API_?KEY|KEY|TOKEN|SECRET|PASSWORD)$", re.IGNORECASE)
# Narrower, since `answer_key` and `bos_token` are no secrets.
_KEY = re.compile(r"api[_-]?key|secret|password|authorization|(^|(access|auth|api|hf|bearer)[_-])token$", re.IGNORECASE)
_IN_URL = re.compile(r"://[^/\s:@]*:([^/\s@]+)@")


def find_secrets(config: Config) -> dict[str, str]:
    """By the environment variable that a saved config reads each from. Only mappings and URLs hold any."""
    held = {name: value for name, value in os.environ.items() if _VARIABLE.search(name) and len(value) >= _SHORTEST}
    found = {}
    for key, spec, given in leaves(config):
        may_hold = isinstance(given, dict) or (spec.name == "fn" and is_url(given or ""))
        for place, name, text in _texts(given, key, "") if may_hold else ():
            variable = "RLSYS_SECRET_" + re.sub(r"\W+", "_", place).upper()
            if (known := os.environ.get(variable)) and known in text:
                found[variable] = known
            elif inside := {own: value for own, value in sorted(held.items()) if value in text}:
                found |= inside
            elif password := _IN_URL.search(text):
                found[variable] = password[1]
            elif _KEY.search(name) and len(text) >= _SHORTEST:
                found[variable] = text
    return found


def without_secrets(value: Any, secrets: Mapping[str, str], mark: Callable[[str], str] = lambda _: "<secret>") -> Any:
    """A text, or all the texts in a plain structure, with `mark` of its variable in place of each secret."""
    if isinstance(value, dict):
        return {key: without_secrets(item, secrets, mark) for key, item in value.items()}
    if isinstance(value, list):
        return [without_secrets(item, secrets, mark) for item in value]
    if not isinstance(value, str) or not secrets:
        return value
    variables = {secret: name for name, secret in secrets.items()}
    pattern = "|".join(map(re.escape, sorted(variables, key=len, reverse=True)))
    return re.sub(pattern, lambda match: mark(variables[match[0]]), value)


@contextmanager
def hiding_secrets(secrets: Mapping[str, str]) -> Iterator[None]:
    """In the messages of errors, which may quote a user's function."""
    try:
        yield
    except Exception as error:
        if (message := without_secrets(str(error), secrets)) != str(error):
            raise (InputError if isinstance(error, InputError) else RunError)(message) from None
        raise


def _texts(value: Any, place: str, name: str) -> Iterator[tuple[str, str, str]]:
    """Each text, with its dotted key and the name of the nearest key."""
    if isinstance(value, str):
        yield place, name, value
    elif isinstance(value, dict):
        for key, item in value.items():
            yield from _texts(item, f"{place}.{key}", str(key))
    elif isinstance(value, list):
        for index, item in enumerate(value):
            yield from _texts(item, f"{place}.{index}", name)
