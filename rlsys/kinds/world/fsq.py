"""The built-in video codec: finite scalar quantisation (arXiv 2309.15505) of each frame on its own."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from rlsys.kinds.pixels.autoencoder import Autoencoder


class FSQCodec(Autoencoder):
    """One code for each `patch` x `patch` square. Its digits are the latents, each rounded to one of its levels."""

    KIND = "fsq"
    levels: Tensor
    places: Tensor

    def __init__(self, height: int, width: int, patch: int, levels: Sequence[int], channels: int) -> None:
        if not levels or min(levels) < 2:
            raise ValueError(f"every latent needs 2 levels or more, not {list(levels)}")
        super().__init__(height, width, patch, len(levels), channels, levels=list(levels))
        self.frame_codes = self.context_codes = math.prod(levels)
        self.register_buffer("levels", torch.tensor(levels)[:, None, None], persistent=False)
        self.register_buffer("places", torch.tensor([1, *levels[:-1]]).cumprod(0)[:, None, None], persistent=False)

    def summary(self) -> str:
        return f"{math.prod(self.grid)} codes a frame, of {self.frame_codes} classes"

    def forward(self, images: Tensor) -> Tensor:
        """Returns the reconstruction of `images`. The gradient passes straight through the rounding."""
        digits = self._digits(images)
        return self._images(digits + (digits.round() - digits).detach())

    def tokenize(self, video: Tensor) -> tuple[Tensor, Tensor]:
        digits = self._digits(video.flatten(0, 1)).round().long()
        codes = (digits * self.places).sum(1).flatten(1).unflatten(0, video.shape[:2])
        return codes[:, :1], codes[:, 1:]

    def detokenize(self, context: Tensor, frames: Tensor) -> Tensor:
        codes = torch.cat([context, frames], 1)
        distinct, inverse = codes.flatten(0, 1).unique(dim=0, return_inverse=True)  # a group repeats many frames
        digits = distinct.reshape(-1, 1, *self.grid) // self.places % self.levels
        return self._images(digits.float())[inverse].unflatten(0, codes.shape[:2])

    def _digits(self, images: Tensor) -> Tensor:
        return (self.latents(images).tanh() + 1) / 2 * (self.levels - 1)

    def _images(self, digits: Tensor) -> Tensor:
        return self.images(2 * digits / (self.levels - 1) - 1)
