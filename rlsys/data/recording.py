"""Recording episodes from a Gymnasium environment, under random actions."""

import hashlib
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from rlsys.episodes import MANIFEST, SCHEMA_VERSION, TRAIN
from rlsys.errors import InputError
from rlsys.extras import import_extra
from rlsys.files import new_folder, write_json

_MOST_FAILURES = 200


def record(
    environment: str,
    destination: Path,
    *,
    episodes: int,
    held_out: int,
    frames: int,
    size: int,
    crop: float,
    repeat: int,
    seed: int,
    env_args: Mapping[str, Any],
) -> int:
    """Writes `episodes` to train on and `held_out` more. Returns how many others ended too early to be kept.

    Each action is drawn without a look at the state, and held for `repeat` steps. A frame is the central `crop` of the
    picture's width and height, scaled to `size` x `size`.
    """
    os.environ.setdefault("SDL_VIDEODRIVER", "dummy")  # no window is opened, and a server has no display
    gymnasium = import_extra("gymnasium", "world")
    try:
        env = gymnasium.make(environment, **{**env_args, "render_mode": "rgb_array"})
    except (gymnasium.error.Error, ImportError, TypeError, ValueError) as error:
        raise InputError(f"cannot make the environment {environment}: {error}") from None
    if "rgb_array" not in env.metadata.get("render_modes", ()):
        raise InputError(f"the environment {environment} does not render to rgb_array")
    cases: list[dict[str, Any]] = []
    seeds, short, in_a_row = np.random.default_rng(seed), 0, 0
    with env, new_folder(destination) as folder:
        while len(cases) < episodes + held_out:
            played = _play(env, int(seeds.integers(2**31)), frames, repeat)
            short, in_a_row = (short + 1, in_a_row + 1) if played is None else (short, 0)
            if in_a_row == _MOST_FAILURES:
                raise InputError(
                    f"{in_a_row} episodes of {environment} in a row ended before {frames} frames; "
                    "ask for fewer frames, or repeat each action less"
                )
            if played is None:
                continue
            name = f"{seed}-{len(cases):06}"  # recordings with other seeds hold other episodes
            file = folder / f"{name}.npz"
            images = np.stack([_shrink(picture, size, crop) for picture in played[0]])
            np.savez_compressed(file, images=images, actions=np.stack(played[1]), instruction="")
            case = {"id": name, "episode_id": name, "split": TRAIN if len(cases) < episodes else "eval"}
            digest = hashlib.sha256(file.read_bytes()).hexdigest()
            cases.append(case | {"file": file.name, "sha256": digest, "frames": frames})
        write_json(folder / MANIFEST, {"schema_version": SCHEMA_VERSION, "dataset": environment, "cases": cases})
    return short


def _play(env: Any, seed: int, frames: int, repeat: int) -> tuple[list[np.ndarray], list[np.ndarray]] | None:
    spaces = import_extra("gymnasium.spaces", "world")
    env.reset(seed=seed)
    env.action_space.seed(seed + 1)  # or the first action would follow from the first state
    plain = isinstance(env.action_space, spaces.Discrete | spaces.MultiDiscrete)  # flattening would make them one-hot
    pictures, actions = [], []
    for frame in range(frames):
        pictures.append(np.array(env.render()))
        action = env.action_space.sample()
        actions.append(np.ravel(action if plain else spaces.flatten(env.action_space, action)).astype(np.float32))
        for _ in range(repeat if frame < frames - 1 else 0):
            if any(env.step(action)[2:4]):
                return None
    return pictures, actions


def _shrink(picture: np.ndarray, size: int, crop: float) -> np.ndarray:
    height, width = picture.shape[:2]
    left, top = width * (1 - crop) / 2, height * (1 - crop) / 2
    box = (left, top, width - left, height - top)
    return np.asarray(Image.fromarray(picture).convert("RGB").resize((size, size), Image.Resampling.BOX, box))
