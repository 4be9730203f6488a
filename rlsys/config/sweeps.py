"""`--sweep KEY=A,B`: a config for each combination of some settings' values."""

import hashlib
import json
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path

from rlsys.config.options import value_at
from rlsys.config.schema import Config
from rlsys.config.secrets import public_config, texts_to_hide
from rlsys.errors import InputError

MOST_RUNS = 64
# Characters in a folder's name.
_LONGEST_KEY = 80
_LONGEST_VALUE = 24


@dataclass(frozen=True)
class Sweep:
    """Runs that each have a folder of their own within `folder`."""

    folder: Path
    configs: list[Config]


def load_sweep(load: Callable[[Sequence[str]], Config], axes: Sequence[str]) -> Sweep:
    """Returns the runs of a sweep over `axes`, each as `KEY=A,B`. `load` gives the job's config with more overrides.

    The first key changes fastest, so that with the seeds last, every setting has run once before any runs twice.
    """
    values = _values_by_key(axes)
    if (count := math.prod(map(len, values.values()))) > MOST_RUNS:
        raise InputError(f"--sweep: that is {count:,} runs, and a sweep may have {MOST_RUNS}")
    configs = []
    for reversed_choice in product(*reversed(values.values())):
        choice = dict(zip(values, reversed(reversed_choice), strict=True))
        config = load([f"{key}={value}" for key, value in choice.items()])
        hidden = texts_to_hide(config)
        if secret := [key for key, value in choice.items() if any(text in value for text in hidden)]:
            raise InputError(f"--sweep: a value of {secret[0]} is a secret, and would be part of a folder's name")
        name = _folder_name(choice, config)
        folder = Path(config.run.dir)
        run = replace(config.run, dir=str(folder / name), name=f"{config.run.shown_name}/{name}")
        if run.mirror:
            run.mirror = f"{run.mirror.rstrip('/')}/{name}"
        configs.append(replace(config, run=run))
    if len({Path(config.run.dir).parent for config in configs}) > 1:
        raise InputError("run.dir: is the folder of the whole sweep, so it cannot depend on a swept key")
    if len({config.run.dir.lower() for config in configs}) < len(configs):
        raise InputError("--sweep: a value is given twice")
    return Sweep(folder, configs)


def is_run_of_a_sweep(run_dir: Path) -> bool:
    """Returns whether a run's folder is named as `load_sweep` names them."""
    return "=" in run_dir.name


def _folder_name(choice: dict[str, str], config: Config) -> str:
    """Returns a name that depends neither on the order of the keys nor on how a number was spelled."""
    settings = public_config(config)
    parts = []
    for key in sorted(choice, key=lambda key: (key == "run.seed", key)):
        value = value_at(settings, key)
        text = json.dumps(value) if isinstance(value, int | float) else choice[key]
        parts.append(f"{_short(key, _LONGEST_KEY)}={_short(text, _LONGEST_VALUE)}")
    return ",".join(parts)


def _values_by_key(axes: Sequence[str]) -> dict[str, list[str]]:
    values: dict[str, list[str]] = {}
    for axis in axes:
        key, equals, text = axis.partition("=")
        if not equals or not re.fullmatch(r"[\w.\[\]-]+", key):
            raise InputError("--sweep: write a key and its values, as in --sweep algorithm.name=grpo,rec")
        if key in values or key in ("run.dir", "run.name"):
            raise InputError(
                f"--sweep: {key} " + ("is swept twice" if key in values else "is set for each run by rlsys")
            )
        values[key] = _split(text)
        if "" in values[key]:
            raise InputError(f"--sweep: a value of {key} is empty")
    return values


def _split(text: str) -> list[str]:
    """Returns the parts between those commas that lie outside brackets and quotes."""
    parts = [""]
    depth = 0
    for piece in re.findall(r""""[^"]*"|'[^']*'|.""", text, re.DOTALL):
        depth += (piece in ("[", "{")) - (piece in ("]", "}"))
        if piece == "," and not depth:
            parts.append("")
        else:
            parts[-1] += piece
    return [part.strip() for part in parts]


def _short(text: str, most: int) -> str:
    """Returns a text as part of a folder's name. One that must be changed for that gets a digest, to stay distinct."""
    if len(text) <= most and re.fullmatch(r"[\w.+-]+", text, re.ASCII):
        return text
    readable = re.sub(r"[^\w.+-]+", "-", text.rstrip("/").rpartition("/")[2], flags=re.ASCII)[:most].strip("-")
    return f"{readable}-{hashlib.sha256(text.encode(errors='surrogateescape')).hexdigest()[:6]}"
