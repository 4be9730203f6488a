"""`rlsys world ...`: the commands that prepare a world model's episodes, codec and first weights."""

import argparse
import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any


def add_world_commands(parser: argparse.ArgumentParser) -> None:
    commands = parser.add_subparsers(dest="step", required=True)

    def command(name: str, purpose: str, options: dict[str, tuple[Any, Any, str]], *first: str) -> Any:
        own = commands.add_parser(name, help=purpose, description=purpose)
        for argument in first:
            own.add_argument(argument, metavar=argument.upper(), type=str if argument == "environment" else Path)
        own.add_argument("destination", metavar="NEW_FOLDER", type=Path)
        for flag, (kind, default, doc) in (options | {"seed": (_number(int, 0), 0, "for all that is random")}).items():
            own.add_argument(f"--{flag}", type=kind, default=default, help=f"{doc} (default: %(default)s)")
        return own

    count = _number(int, 1)
    recording = {
        "episodes": (count, 500, "to train on"),
        "held-out": (_number(int, 0), 50, "further episodes, to evaluate on"),
        "frames": (_number(int, 3), 12, "in each episode; one that ends sooner is left out"),
        "size": (count, 64, "a frame's width and height"),
        "crop": (_number(float, 0.01, 1), 1.0, "the central share of the picture that is kept"),
        "repeat": (count, 1, "steps of the environment for each frame, under one action"),
        "env-args": (_json_object, "{}", "a JSON object for gymnasium.make"),
    }
    command("record", "record episodes from a Gymnasium environment, under random actions", recording, "environment")
    codec = {
        "patch": (count, 16, "pixels, across, for each code; a power of two"),
        "levels": (lambda text: [count(level) for level in text.split(",")], "8,5,5", "whose product is the classes"),
        "channels": (count, 16, "of the first layer; later ones have up to four times as many"),
        "steps": (count, 3000, "updates"),
        "batch": (_number(int, 2), 32, "frames in an update"),
        "lr": (_number(float, 0), 3e-3, "the peak learning rate"),
    }
    command("codec", "train the built-in FSQ codec on a manifest's training episodes", codec, "episodes")
    model = {
        "layers": (count, 4, "of the Llama"),
        "width": (count, 128, "of its hidden states"),
        "heads": (count, 4, "of its attention"),
        "action-bins": (_number(int, 2), 256, "for each action value"),
    }
    command("model", "write a Llama with random weights that fits a codec", model, "codec")


def run_world_command(arguments: argparse.Namespace) -> None:
    options = {name: value for name, value in vars(arguments).items() if name not in ("command", "step")}
    if arguments.step == "record":
        from rlsys.data.recording import record

        short = record(**options)
        left_out = f"; {short} more ended too early, and were left out" if short else ""
        print(f"{arguments.episodes} + {arguments.held_out} episodes are in {arguments.destination}{left_out}")
    elif arguments.step == "codec":
        from rlsys.preparation import train_codec

        train_codec(**options)
    else:
        from rlsys.preparation import new_model

        new_model(**options)


def _number(kind: type, least: float, most: float = math.inf) -> Callable[[str], Any]:
    def number(text: str) -> Any:
        if not least <= (value := kind(text)) <= most or value == math.inf:
            raise argparse.ArgumentTypeError(
                f"must be at least {least}" + (f", and at most {most}" * (most < math.inf))
            )
        return value

    return number


def _json_object(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except ValueError:
        value = None
    if not isinstance(value, dict):
        raise argparse.ArgumentTypeError("must be a JSON object, as in '{\"g\": 1.62}'")
    return value
