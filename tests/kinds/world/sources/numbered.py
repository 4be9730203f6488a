"""Frames that show their own number, and actions that hold it, so that a test sees any shift between them."""

import numpy as np

BITS = 10
LENGTHS = (7, 12, 5, 9)  # of the episodes in each stored data set
TASKS = ("pick up the café cup", "open the drawer")


def number(episode, step, camera=0):
    return 500 * camera + 100 * episode + step


def frame(value, width=80, height=48):
    """Bars for the bits of `value` in the upper two thirds, above a red and a blue half."""
    bits = (value >> (np.arange(width) * BITS // width)) & 1
    image = np.broadcast_to(255 * bits[None, :, None], (height, width, 3)).astype(np.uint8)
    image[2 * height // 3 :] = np.where(np.arange(width)[:, None] < width // 2, (255, 0, 0), (0, 0, 255))
    return image


def shown(images):
    """The number in each of `images`. It fails for one that is flipped, turned or has its colours swapped."""
    height, width = images.shape[1:3]
    assert (images[:, -2, width // 4].argmax(-1) == 0).all() and (images[:, -2, -width // 4].argmax(-1) == 2).all()
    centres = ((np.arange(BITS) + 0.5) * width / BITS).astype(int)
    return ((images[:, height // 3, centres].mean(-1) > 127) @ (1 << np.arange(BITS))).tolist()
