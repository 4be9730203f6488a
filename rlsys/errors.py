"""The errors that users see without a traceback."""


class InputError(ValueError):
    """Bad config or data. The message names the key, or the file and row. Exit status 2."""


class RunError(RuntimeError):
    """A run that started well and cannot go on. Exit status 1."""


def printable(text: str) -> str:
    """Control characters, such as those of terminal escapes, written out."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
