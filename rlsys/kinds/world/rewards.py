"""A world model's built-in rewards and held-out measures. Each is a mean over frames; `neg_` is minus an error."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from rlsys.config.schema import Config
from rlsys.kinds.pixels import metrics
from rlsys.rewards.arguments import read_only
from rlsys.trajectory import VISUAL, Group, Pixels, Share
from rlsys.utils.imports import import_extra

Videos = Sequence[np.ndarray]  # each [frames, height, width, 3] in [0, 1]

_ROUNDING = 0.5 / 255  # frames that differ by less are equal


def video_arguments(real: np.ndarray, group: Group, background: np.ndarray) -> dict[str, list[Any]]:
    """Returns what a reward may ask for of a group of videos. `real` has the two seen frames, and those to predict."""
    arguments: dict[str, list[Any]] = {"completion_ids": [video.ids(VISUAL) for video in group.trajectories]}
    if group.pixels is not None:
        arguments["frames"] = list(map(read_only, group.pixels))
    shared = {"seen_frames": real[:2], "real_frames": real[2:], "background": background}
    return arguments | {name: [read_only(value) for _ in group.trajectories] for name, value in shared.items()}


def neg_mae(frames: Videos, real_frames: Videos) -> list[float]:
    """Returns minus each video's mean absolute error."""
    return _negated(metrics.mae, frames, real_frames)


def neg_mse(frames: Videos, real_frames: Videos) -> list[float]:
    """Returns minus each video's mean squared error."""
    return _negated(metrics.mse, frames, real_frames)


def neg_relative_mse(frames: Videos, real_frames: Videos, background: Videos) -> list[float]:
    """Returns minus each video's squared error relative to the background; see `metrics.relative_mse`."""
    return _negated(metrics.relative_mse, frames, real_frames, background)


def neg_lpips(vgg: str, frames: Videos, real_frames: Videos) -> list[float]:
    """Returns minus each video's LPIPS distance from the real one. `vgg` is bound to `world.vgg` beforehand."""
    return (-lpips(vgg)(frames, real_frames[0]).mean(1)).tolist()


def mean_ssim(frames: Videos, real_frames: Videos) -> list[float]:
    """Returns each video's structural similarity to the real one."""
    return [float(metrics.ssim(video, real).mean()) for video, real in zip(frames, real_frames, strict=True)]


def neg_motion_error(
    frames: Videos, real_frames: Videos, seen_frames: Videos, region_weight: float = 0.5, change_weight: float = 0.25
) -> list[float]:
    """Returns minus the weighted sum of three MAEs: overall, where the real video moves, and of frame differences."""
    # From the real video alone, so that a prediction cannot shrink it.
    region = metrics.moving_region(real_frames[0], seen_frames[0][-1])

    def error(predicted: np.ndarray, real: np.ndarray) -> np.ndarray:
        region_error = (np.abs(predicted - real).mean(-1) * region).sum((1, 2)) / region.sum((1, 2))
        return (
            metrics.mae(predicted, real)
            + region_weight * region_error
            + change_weight * metrics.change_error(predicted, real)
        )

    return _negated(error, frames, real_frames)


def lpips(vgg: str) -> Callable[[Videos, np.ndarray], np.ndarray]:
    """Returns the function from videos and the real video to their LPIPS distances, [videos, frames]."""
    from rlsys.kinds.world.lpips import load_lpips  # the other rewards do without torch

    return load_lpips(vgg)


def _negated(measure: Callable[..., np.ndarray], *arguments: Videos) -> list[float]:
    return [-float(measure(*of_video).mean()) for of_video in zip(*arguments, strict=True)]


BUILT_IN: dict[str, Callable[..., Any]] = {
    function.__name__: function
    for function in (neg_mae, neg_mse, neg_relative_mse, neg_lpips, mean_ssim, neg_motion_error)
}


def check_measures(config: Config) -> None:
    """Raises InputError for a library or weights that an evaluation would miss."""
    import_extra("scipy.ndimage", "world")
    if config.eval.lpips:
        lpips(config.world.vgg)


def measure(config: Config, videos: Pixels, real: np.ndarray, background: np.ndarray) -> dict[str, float]:
    """Returns each measure, averaged over frames and videos. `NAME@H` is its mean over the first H frames."""
    overlap = partial(metrics.object_iou, background=background, threshold=config.eval.object_threshold)
    measures: dict[str, Callable[[np.ndarray, np.ndarray], np.ndarray]] = {
        "object_iou": overlap,
        "psnr": metrics.psnr,
        "ssim": metrics.ssim,
        "mae": metrics.mae,
        "mse": metrics.mse,
    }
    by_frame = {name: np.mean([function(video, real) for video in videos], 0) for name, function in measures.items()}
    if config.eval.lpips:
        by_frame["lpips"] = lpips(config.world.vgg)(videos, real).mean(0)
    ends = {"": len(real)} | {f"@{horizon}": horizon for horizon in sorted(config.eval.horizons)}
    return {
        name + label: float(values[:end].mean()) for label, end in ends.items() for name, values in by_frame.items()
    }


def repeated_frames(group: Group, real: np.ndarray, anchor_codes: np.ndarray) -> Share:
    """Returns the share of a group's frames that equal the one before, among those at which the real video moves.

    `real` has the anchor, and then the frames to predict.
    """
    assert group.pixels is not None
    moves = metrics.largest_change(real) > metrics.VISIBLE_CHANGE
    count = 0
    for video, trajectory in zip(group.pixels, group.trajectories, strict=True):
        repeats = metrics.largest_change(np.concatenate([real[:1], video])) < _ROUNDING
        # The anchor's own codes do not decode to its real pixels.
        repeats[0] |= trajectory.ids(VISUAL)[: len(anchor_codes)] == anchor_codes.tolist()
        count += int((repeats & moves).sum())
    return Share(count, int(moves.sum()) * len(group.trajectories))
