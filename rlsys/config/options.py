"""How a config field states its doc line and its valid values, and how those are enforced."""

import keyword
import math
import operator
import re
from collections.abc import Iterator, Sequence
from dataclasses import Field, field, fields, is_dataclass
from typing import Any, Literal

from rlsys.errors import InputError

REQUIRED = "???"  # as OmegaConf marks a missing value

Amount = int | float | Literal["auto"]

_BOUNDS = {"at_least": operator.ge, "above": operator.gt, "at_most": operator.le, "below": operator.lt}


def option(default: Any, doc: str, *, may_change: bool = False, **bounds: float) -> Any:
    """Returns a dataclass field with a doc line and bounds, such as `at_least=0`.

    A callable default is a factory. `may_change` says that a run can resume with another value.
    """
    assert bounds.keys() <= _BOUNDS.keys()
    metadata = {"doc": doc, "bounds": bounds, "may_change": may_change}
    if callable(default):
        return field(default_factory=default, metadata=metadata)
    return field(default=default, metadata=metadata)


def key_of(field_name: str) -> str:
    """Returns a field's key. They differ only where the key is one of Python's keywords: `from` is `from_`."""
    stem = field_name.removesuffix("_")
    return stem if keyword.iskeyword(stem) else field_name


def field_name_of(key: str) -> str:
    """Returns the name of the field that holds a section's key."""
    return f"{key}_" if keyword.iskeyword(key) else key


def leaves(section: Any, prefix: str = "") -> Iterator[tuple[str, Field[Any], Any]]:
    """Yields every setting below a section, as (dotted key, field, value)."""
    for spec in fields(section):
        key = prefix + key_of(spec.name)
        value = getattr(section, spec.name)
        if is_dataclass(value):
            yield from leaves(value, f"{key}.")
        elif isinstance(value, list) and (not spec.metadata or any(map(is_dataclass, value))):  # a list of sections
            for index, item in enumerate(value):
                yield from leaves(item, f"{key}[{index}].")
        else:
            yield key, spec, value


def value_at(settings: Any, key: str) -> Any:
    """Returns what a key such as `rewards[0].args` names in plain settings, or None where they lack it."""
    for name in re.findall(r"[^.\[\]]+", key):
        if isinstance(settings, list):
            settings = {str(index): item for index, item in enumerate(settings)}
        settings = settings.get(name) if isinstance(settings, dict) else None
    return settings


def check_bounds(section: Any) -> None:
    """Raises InputError, naming the key, for a number below `section` that is not finite or is out of its bounds."""
    for key, spec, value in leaves(section):
        if not isinstance(value, int | float):
            continue
        if not math.isfinite(value):
            raise InputError(f"{key}: must be a finite number, not {value}")
        for name, bound in spec.metadata["bounds"].items():
            if not _BOUNDS[name](value, bound):
                raise InputError(f"{key}: must be {name.replace('_', ' ')} {bound}, not {value}")


def changed_settings(config: Any, keys: Sequence[str]) -> list[str]:
    """Returns the settings that differ from their defaults, among these dotted `keys` and whole sections."""
    defaults = {key: value for key, _, value in leaves(type(config)())}
    prefixes = tuple(f"{key}." for key in keys)
    return [key for key, _, value in leaves(config) if f"{key}.".startswith(prefixes) and value != defaults.get(key)]


def refuse_changes(config: Any, keys: Sequence[str], why: str) -> None:
    """Raises InputError, saying `why`, for the first of the `changed_settings`."""
    if changed := changed_settings(config, keys):
        raise InputError(f"{changed[0]}: {why}")
