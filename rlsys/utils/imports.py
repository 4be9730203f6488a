"""Importing libraries: large ones quickly, and those of an extra with a message where they are missing."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType

from rlsys.errors import InputError


@contextmanager
def importing() -> Iterator[None]:
    """Pauses the garbage collector, which would take a fifth of the time of importing torch and transformers."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if not gc.get_freeze_count():
            # Straight to the oldest generation, in place of two passes on the way there.
            gc.freeze()
            gc.unfreeze()
        if was_on:
            gc.enable()


def is_installed(name: str) -> bool:
    """Returns whether a top-level module exists, without importing it. A plain folder of that name does not count."""
    spec = find_spec(name)
    return spec is not None and spec.origin is not None


def import_extra(module: str, extra: str) -> ModuleType:
    """Returns a module that the optional `extra` installs. Raises InputError if it is not installed."""
    try:
        imported = import_module(module)
    except ModuleNotFoundError as error:
        raise missing_extra(error.name or module, extra) from None
    if getattr(imported, "__file__", None) is None:  # a user's folder, such as datasets/, imports as an empty package
        raise missing_extra(module, extra)
    return imported


def missing_extra(module: str, extra: str) -> InputError:
    """Returns the error that tells a user to install `extra` in order to get `module`."""
    return InputError(f"{module} is not installed; run: pip install 'rlsys[{extra}]'")
