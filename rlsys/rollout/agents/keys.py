"""The API keys of episodes. They have one shape, by which they are kept out of every log."""

import secrets

from rlsys.utils.redaction import hide_matches

_PREFIX = "sk-rlsys-"


def new_key() -> str:
    """Returns a key that nobody can guess."""
    return _PREFIX + secrets.token_hex(16)


def hide_keys() -> None:
    """Has this process redact all keys, and any start of one, for the rest of its life."""
    hide_matches(f"{_PREFIX}[0-9a-f]+")
