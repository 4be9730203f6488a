"""The errors that users see without a traceback."""

from collections.abc import Iterator
from contextlib import contextmanager


class InputError(ValueError):
    """Bad config or data. The message names the key, or the file and row. Exit status 2."""


class RunError(RuntimeError):
    """A run that started well and cannot go on. Exit status 1."""


@contextmanager
def renaming_key(usual_key: str, key: str) -> Iterator[None]:
    """Makes an InputError from the block name `key`, where code that usually serves `usual_key` has named that."""
    try:
        yield
    except InputError as error:
        if not str(error).startswith(f"{usual_key}: "):
            raise
        raise InputError(key + str(error).removeprefix(usual_key)) from None


class WrongBase(RunError):
    """Changes did not lead to the weights that they should have. The message continues one that names a worker."""


@contextmanager
def blaming(key: str) -> Iterator[None]:
    """Turns a ValueError from the block, such as a file reader's, into an InputError that names the config `key`."""
    try:
        yield
    except InputError:
        raise
    except ValueError as error:
        raise InputError(f"{key}: {error}") from None
