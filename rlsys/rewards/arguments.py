"""What a reward function is offered: for each name, a list with an item for each trajectory of a group."""

import copy
from collections.abc import Callable
from typing import Any

import numpy as np

from rlsys.episodes import read_clip
from rlsys.trajectory import TEXT, VISUAL, Group, Prompt

_ALWAYS = ("prompts", "completions", "completion_ids")
_BY_KIND = {"world": ("frames", "real_frames", "seen_frames", "background"), "interleaved": ("drawn_images",)}


def offered_names(kind: str, prompt: Prompt) -> list[str]:
    return [*_ALWAYS, *_BY_KIND.get(kind, ()), *prompt.columns]


def offer(prompt: Prompt, group: Group, background: np.ndarray | None) -> dict[str, list[Any]]:
    """Nothing that a function does to these reaches another: they are copies, or cannot be written."""
    chat, trajectories = not isinstance(prompt.content, str), group.trajectories

    def each(value: Any, duplicate: Callable[[Any], Any] = copy.deepcopy) -> list[Any]:
        return [duplicate(value) for _ in trajectories]

    offered = {name: each(value) for name, value in {"prompts": prompt.content, **prompt.columns}.items()}
    offered["completions"] = [[{"role": "assistant", "content": t.text}] if chat else t.text for t in trajectories]
    offered["completion_ids"] = [trajectory.ids(VISUAL if prompt.clip else TEXT) for trajectory in trajectories]
    if group.pixels is not None:
        offered["frames" if prompt.clip else "drawn_images"] = [_read_only(own) for own in group.pixels]
    if prompt.clip:
        real = read_clip(prompt.clip)
        shared = {"seen_frames": real[:2], "real_frames": real[2:], "background": background}
        offered |= {name: each(value, _read_only) for name, value in shared.items()}
    return offered


def _read_only(array: np.ndarray) -> np.ndarray:
    return np.broadcast_to(array, array.shape)
