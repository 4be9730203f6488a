"""Recording episodes from a Gymnasium environment, under random actions."""

import hashlib
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from rlsys.errors import InputError
from rlsys.kinds.world.episodes import HELD_OUT, TRAIN, Episode, episode_bytes, fit_frame, write_manifest
from rlsys.reporting.terminal import Terminal
from rlsys.utils.files import new_folder
from rlsys.utils.imports import import_extra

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
) -> None:
    """Writes `episodes` to train on and `held_out` more, all whole and all different.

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
    cases: dict[str, dict[str, Any]] = {}  # by sha256
    seeds = np.random.default_rng(seed)
    left_out = 0
    in_a_row = 0
    with env, new_folder(destination) as folder:
        while len(cases) < episodes + held_out:
            try:
                played = _play(env, int(seeds.integers(2**31)), frames, repeat)
            except Exception as error:
                raise InputError(
                    f"the environment {environment} failed with {type(error).__name__}: {error}"
                ) from error
            content = None if played is None else _episode_file(*played, size, crop)
            if not content or (digest := hashlib.sha256(content).hexdigest()) in cases:
                left_out += 1
                in_a_row += 1
                if in_a_row == _MOST_FAILURES:
                    raise InputError(
                        f"{in_a_row} episodes of {environment} in a row ended before {frames} frames, or were like an "
                        "earlier one; change --frames, --repeat or --episodes"
                    )
                continue
            in_a_row = 0
            name = f"{seed}-{len(cases):06}"  # recordings with other seeds hold other episodes
            (folder / f"{name}.npz").write_bytes(content)
            case = {"id": name, "episode_id": name, "split": TRAIN if len(cases) < episodes else HELD_OUT}
            cases[digest] = case | {"file": f"{name}.npz", "sha256": digest, "frames": frames}
        write_manifest(folder, environment, list(cases.values()))
    others = f"; {left_out} more ended too early or were repeats" if left_out else ""
    Terminal().say(f"{episodes} + {held_out} episodes are in {destination}{others}")


def _episode_file(pictures: list[np.ndarray], actions: list[np.ndarray], size: int, crop: float) -> bytes:
    """Returns the content of an episode's NPZ file."""
    images = np.stack([fit_frame(Image.fromarray(picture), (size, size), crop) for picture in pictures])
    return episode_bytes(Episode(images, np.stack(actions), ""))


def _play(env: Any, seed: int, frames: int, repeat: int) -> tuple[list[np.ndarray], list[np.ndarray]] | None:
    """Returns the pictures and random actions of one episode, or None if it ends before it has `frames` frames."""
    spaces = import_extra("gymnasium.spaces", "world")
    env.reset(seed=seed)
    env.action_space.seed(seed + 1)  # or the first action would follow from the first state
    plain = isinstance(env.action_space, spaces.Discrete | spaces.MultiDiscrete)  # flattening would make them one-hot
    pictures = []
    actions = []
    for frame in range(frames):
        pictures.append(np.array(env.render()))
        action = env.action_space.sample()
        actions.append(np.ravel(action if plain else spaces.flatten(env.action_space, action)).astype(np.float32))
        for _ in range(repeat if frame < frames - 1 else 0):
            if any(env.step(action)[2:4]):  # terminated or truncated
                return None
    return pictures, actions
