"""The arguments of `rlsys world import`, `record`, `codec`, `model` and `convert`."""

import argparse
import json
import re
from pathlib import Path
from typing import Any

from rlsys.kinds.commands import CODEC_OPTIONS, COUNT, Command, Option, number

_LARGEST_SIDE = 2048


def _json_object(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except ValueError:
        value = None
    if not isinstance(value, dict):
        raise argparse.ArgumentTypeError("must be a JSON object, as in '{\"g\": 1.62}'")
    return value


def levels(text: str) -> list[int]:
    """Parses a list such as `8,5,5`."""
    return [int(level) for level in text.split(",")]


def _frame_size(text: str) -> tuple[int, int]:
    sides = re.fullmatch(r"([1-9]\d*)(?:x([1-9]\d*))?", text.strip().lower())
    if not sides or max(map(int, sides.groups("0"))) > _LARGEST_SIDE:
        raise argparse.ArgumentTypeError(f"must be a side, as 64, or WIDTHxHEIGHT, as 320x256, up to {_LARGEST_SIDE}")
    return int(sides[1]), int(sides[2] or sides[1])


def _names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",")]


_CROP = Option(number(float, 0.01, 1), 1.0, "the central share of the picture that is kept")

COMMANDS = {
    "import": Command(
        "rlsys.kinds.world.importing.command:import_episodes",
        "make episodes of a LeRobot or RLDS data set, or of a folder of videos or NPZ files",
        arguments={"source": Path},
        options={
            "camera": Option(str, None, "the field with the frames, where there are several"),
            "actions": Option(_names, None, "the fields or columns that are joined into an action, as A,B; or none"),
            "size": Option(_frame_size, "64", "a frame's side, or WIDTHxHEIGHT"),
            "crop": _CROP,
            "every": Option(COUNT, 1, "keep one frame in this many, and join the actions between them"),
            "fps": Option(number(float, 0.001, 1000), None, "for videos without actions: take frames at this rate"),
            "held-out": Option(number(float, 0, 0.9), 0.1, "the share of the episodes, unless the source has splits"),
            "piece": Option(number(int, 3), 200, "an episode of twice this many frames is cut into files of this many"),
        },
    ),
    "record": Command(
        "rlsys.kinds.world.recording:record",
        "record a Gymnasium environment's episodes",
        arguments={"environment": str},
        options={
            "episodes": Option(COUNT, 500, "to train on"),
            "held-out": Option(number(int, 0), 50, "further episodes, to evaluate on"),
            "frames": Option(number(int, 3), 12, "in each episode; one that ends sooner is left out"),
            "size": Option(COUNT, 64, "a frame's width and height"),
            "crop": _CROP,
            "repeat": Option(COUNT, 1, "steps of the environment for each frame, under one action"),
            "env-args": Option(_json_object, "{}", "a JSON object for gymnasium.make"),
        },
    ),
    "codec": Command(
        "rlsys.kinds.world.preparation:codec",
        "train the built-in FSQ codec on episodes",
        arguments={"episodes": Path},
        options={
            "levels": Option(levels, "8,5,5", "of each latent; their product is the number of classes"),
            **CODEC_OPTIONS,
        },
    ),
    "model": Command(
        "rlsys.kinds.world.preparation:model",
        "write a Llama with random weights that fits a codec",
        arguments={"codec": Path},
        options={
            "layers": Option(COUNT, 4, "of the Llama"),
            "width": Option(COUNT, 128, "of its hidden states"),
            "heads": Option(COUNT, 4, "of its attention"),
            "action-bins": Option(number(int, 2), 256, "for each action value"),
        },
    ),
    "convert": Command(
        "rlsys.kinds.world.conversion:convert",
        "write a model folder from RLVR-World's multi-step model and its compressive tokenizer",
        arguments={"model": Path, "tokenizer": Path},
        options={"action-ranges": Option(Path, None, "its frac_action_ranges.pth, or a JSON list of [low, high]")},
        is_seeded=False,
    ),
}
