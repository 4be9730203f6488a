"""How a kind describes its commands, `rlsys KIND NAME`, each of which writes a new folder."""

import argparse
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Option:
    """A flag: how its text is parsed, its default, and its help."""

    parse: Callable[[str], Any]
    default: Any
    help: str


@dataclass(frozen=True)
class Command:
    """Its function gets each argument and option by name, and also `destination`."""

    function: str  # as `module:name`, so that it is imported only when it runs
    purpose: str
    arguments: Mapping[str, type]  # those before NEW_FOLDER
    options: Mapping[str, Option]
    is_seeded: bool = True  # it has the option `seed` too


def number(convert: type, least: float, most: float = math.inf) -> Callable[[str], Any]:
    """Returns a parser of finite numbers of the type `convert`, from `least` to `most`."""

    def number(text: str) -> Any:  # argparse shows this name in its messages
        value = convert(text)
        if not least <= value <= most or value == math.inf:
            upper_bound = f", and at most {most}" if most < math.inf else ""
            raise argparse.ArgumentTypeError(f"must be at least {least}{upper_bound}")
        return value

    return number


COUNT = number(int, 1)
SEED = Option(number(int, 0), 0, "of all that is random")
CODEC_OPTIONS = {
    "patch": Option(COUNT, 16, "pixels, across, for each step; a power of two"),
    "channels": Option(COUNT, 16, "of the first layer; later ones have up to four times as many"),
    "updates": Option(COUNT, 3000, "of the weights"),
    "batch": Option(number(int, 2), 32, "images in an update"),
    "lr": Option(number(float, 0), 3e-3, "the peak learning rate"),
}
