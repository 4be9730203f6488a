"""Measures of predicted frames. Each takes [frames, height, width, 3] in [0, 1], and gives a number for each frame."""

from functools import cache

import numpy as np

from rlsys.utils.imports import import_extra

VISIBLE_CHANGE = 0.02  # of a pixel, from one frame to the next
_PIXELS = (1, 2, 3)


def mae(predicted: np.ndarray, real: np.ndarray) -> np.ndarray:
    """Returns each frame's mean absolute error."""
    return np.abs(predicted - real).mean(_PIXELS, np.float64)


def mse(predicted: np.ndarray, real: np.ndarray) -> np.ndarray:
    """Returns each frame's mean squared error."""
    return np.square(predicted - real).mean(_PIXELS, np.float64)


def psnr(predicted: np.ndarray, real: np.ndarray) -> np.ndarray:
    """Returns each frame's peak signal-to-noise ratio in decibels, which is 120 for equal frames."""
    return -10 * np.log10(mse(predicted, real).clip(1e-12))


def ssim(predicted: np.ndarray, real: np.ndarray) -> np.ndarray:
    """Returns each frame's SSIM, with the usual Gaussian window of 11 pixels or the largest that fits the frame."""
    window = min(11, (min(real.shape[1:3]) - 1) // 2 * 2 + 1)
    down, across = (_gaussian_rows(size, window) for size in real.shape[1:3])

    def blurred(planes: np.ndarray) -> np.ndarray:
        return down @ planes @ across.T

    x, y = (np.moveaxis(frames, -1, 1).astype(np.float64, order="C") for frames in (predicted, real))
    mean_x = blurred(x)
    mean_y = blurred(y)
    squared_means = mean_x**2 + mean_y**2
    variances = blurred(x**2 + y**2) - squared_means
    covariance = blurred(x * y) - mean_x * mean_y
    luminance = (2 * mean_x * mean_y + 0.01**2) / (squared_means + 0.01**2)
    return (luminance * (2 * covariance + 0.03**2) / (variances + 0.03**2)).mean(_PIXELS)


@cache
def _gaussian_rows(size: int, window: int) -> np.ndarray:
    """Returns SSIM's filter as a matrix, with a row for each place where the window fits.

    On small frames, a product with it is several times as fast as scikit-image's filters.
    """
    weights = import_extra("scipy.ndimage", "world").gaussian_filter1d(np.eye(size), 1.5, axis=0, truncate=3.5)
    return weights[window // 2 : size - window // 2]


def relative_mse(predicted: np.ndarray, real: np.ndarray, background: np.ndarray) -> np.ndarray:
    """Returns each frame's squared error, divided by the summed squared distances of both from the background.

    Erasing an object and drawing it in the wrong place both cost 1, where plain MSE would favour erasing it.
    """
    return mse(predicted, real) / (mse(predicted, background) + mse(real, background) + 1e-8)


def object_iou(predicted: np.ndarray, real: np.ndarray, background: np.ndarray, threshold: float) -> np.ndarray:
    """Returns each frame's intersection over union of predicted and real objects, or 1 if neither has any.

    A pixel belongs to an object if it differs from the background by more than `threshold` in some colour.
    """
    by_colour = (np.abs(frames - background) > threshold for frames in (predicted, real))
    predicted_mask, real_mask = (mask[..., 0] | mask[..., 1] | mask[..., 2] for mask in by_colour)
    union = (predicted_mask | real_mask).sum((1, 2))
    return np.where(union, (predicted_mask & real_mask).sum((1, 2)) / union.clip(1), 1.0)


def largest_change(frames: np.ndarray) -> np.ndarray:
    """Returns, for each frame but the first, by how much any of its pixels differs from the frame before."""
    return np.abs(np.diff(frames, axis=0)).max(_PIXELS)


def moving_region(real: np.ndarray, before: np.ndarray) -> np.ndarray:
    """Returns a mask [frames, height, width] of where the real frames change most, grown by 5 pixels.

    `before` is the frame that precedes the first. In a still frame the mask covers everything.
    """
    change = np.abs(np.diff(real, axis=0, prepend=before[None])).mean(-1)
    moving = change > np.quantile(change, 0.9, axis=(1, 2), keepdims=True).clip(VISIBLE_CHANGE)
    region = import_extra("scipy.ndimage", "world").maximum_filter(moving, (1, 11, 11))
    return region | (region.mean((1, 2), keepdims=True) < 0.01)


def change_error(predicted: np.ndarray, real: np.ndarray) -> np.ndarray:
    """Returns the MAE of the differences between frames, given that both videos start from the same real frame."""
    return np.abs(np.diff(predicted - real, axis=0, prepend=0)).mean(_PIXELS, np.float64)
