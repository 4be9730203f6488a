"""Libraries that come with an extra."""

from importlib import import_module
from types import ModuleType

from rlsys.errors import InputError


def import_extra(module: str, extra: str) -> ModuleType:
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise missing_extra(error.name or module, extra) from None


def missing_extra(module: str, extra: str) -> InputError:
    return InputError(f"{module} is not installed; run: pip install 'rlsys[{extra}]'")
