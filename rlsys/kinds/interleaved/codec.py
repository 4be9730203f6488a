"""The codec of an interleaved policy, with checks of what it returns."""

from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from rlsys.errors import InputError
from rlsys.kinds.interleaved.bsq import BSQCodec
from rlsys.kinds.interleaved.config import InterleavedConfig
from rlsys.kinds.pixels.codec import CheckedCodec, describe_value
from rlsys.utils.tensors import canonical, to_array

_IMAGES_AT_ONCE = 16


class ImageCodec(Protocol):
    """A codec between images and steps of bits, as the function in `interleaved.codec` returns it.

    Images are float32 [batch, 3, height, width] in [0, 1], all of one size. Bits are [batch, steps, bits].
    """

    steps: int
    bits: int

    def encode(self, images: Tensor, /) -> Tensor:
        """Returns the bits of `images`, as 0 and 1 or as booleans."""

    def decode(self, bits: Tensor, /) -> Tensor:
        """Returns the images for `bits`, which are 0 and 1 as int64."""


class BitCodec(CheckedCodec):
    """The job's `ImageCodec`, with NumPy arrays in and out. Its `shape` is an image's (steps, bits)."""

    KEY = "interleaved.codec"
    BUILT_IN = (BSQCodec,)
    NEEDS = ("encode", "decode", "steps", "bits")

    def __init__(self, settings: InterleavedConfig, model: Path) -> None:
        super().__init__(settings, model)
        self.shape = (self._inner.steps, self._inner.bits)
        if not all(isinstance(size, int) and size > 0 for size in self.shape):
            raise InputError(f"{self.KEY}: its steps and bits must be whole numbers above 0, not {self.shape}")
        trial_images = self.decode(np.indices((1, *self.shape)).sum(0) % 2)
        self._size = trial_images.shape[1:3]
        self.trial = self.encode([Image.fromarray((trial_images[0] * 255).astype(np.uint8))]).tolist()

    @torch.inference_mode()
    def encode(self, images: Sequence[Image.Image]) -> np.ndarray:
        """Scales each image to the codec's size, and returns the bits as uint8 [images, steps, bits]."""
        scaled = np.stack([np.asarray(image.resize(self._size[::-1], Image.Resampling.BICUBIC)) for image in images])
        pixels = (torch.from_numpy(scaled).to(self._device).movedim(-1, 1) / 255).contiguous()
        bits = self._call("encode", self._inner.encode, pixels)
        shape = (len(images), *self.shape)
        if not isinstance(bits, Tensor) or bits.shape != shape or not ((bits == 0) | (bits == 1)).all():
            raise InputError(
                f"{self.KEY}: encode must return 0 and 1 as {list(shape)}, and gave {describe_value(bits)}"
            )
        return to_array(bits.to(torch.uint8))

    @torch.inference_mode()
    def decode(self, bits: np.ndarray) -> np.ndarray:
        """Returns float32 [images, height, width, 3] in [0, 1] for `bits` [images, steps, bits]."""
        if not len(bits):
            return np.empty((0, *self._size, 3), np.float32)
        parts = torch.tensor(canonical(bits), device=self._device).long().split(_IMAGES_AT_ONCE)
        images = [
            self._pixels("decode", self._call("decode", self._inner.decode, part), (len(part), 3)) for part in parts
        ]
        return torch.cat(images).numpy()
