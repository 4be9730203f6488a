"""Real and predicted frames, side by side."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from rlsys.episodes import read_clip
from rlsys.files import atomic_folder
from rlsys.outcomes import ScoredGroup

_SMALLEST = 192  # a frame's height on the screen
_CAPTION, _GAP = 16, 4
_MILLISECONDS = 300


def write_gifs(folder: Path, groups: Sequence[ScoredGroup]) -> bool:
    """One for each group that has its video, named by its place among the held-out. Returns whether there were any."""
    if not any(group.video is not None for group in groups):
        return False
    with atomic_folder(folder) as partial:
        for place, group in enumerate(groups, 1):
            if group.video is not None and group.prompt.clip:
                real = read_clip(group.prompt.clip)
                pairs = zip(real, [*real[:2], *group.video], strict=True)
                first, *rest = (_picture(*pair, frame) for frame, pair in enumerate(pairs))
                first.save(
                    partial / f"{place:03}.gif", save_all=True, append_images=rest, duration=_MILLISECONDS, loop=0
                )
    return True


def _picture(real: np.ndarray, predicted: np.ndarray, frame: int) -> Image.Image:
    scale = max(1, _SMALLEST // len(real))
    height, width = scale * real.shape[0], scale * real.shape[1]
    picture = Image.new("RGB", (2 * width + _GAP, _CAPTION + height))
    captions = ("real", "seen" if frame < 2 else f"predicted, {frame - 1} ahead")
    for left, pixels, caption in zip((0, width + _GAP), (real, predicted), captions, strict=True):
        panel = Image.fromarray((pixels * 255).round().astype(np.uint8))
        picture.paste(panel.resize((width, height), Image.Resampling.NEAREST), (left, _CAPTION))
        ImageDraw.Draw(picture).text((left + 2, 2), caption)
    return picture
