"""What the codecs that rlsys trains are made of: a convolutional encoder and decoder."""

import math
from typing import Any

from torch import Tensor, nn

from rlsys.kinds.pixels.stored_codec import StoredCodec

_GROUPS = 4
_WIDEST = 4  # times the first stage's channels


class Autoencoder(StoredCodec):
    """`forward` reconstructs [images, 3, height, width] in [0, 1], through the quantiser that a subclass adds."""

    def __init__(self, height: int, width: int, patch: int, latents: int, channels: int, **quantiser: Any) -> None:
        super().__init__()
        if patch < 2 or patch & (patch - 1) or height % patch or width % patch:
            raise ValueError(f"the patch must be a power of two that divides {height} and {width}, not {patch}")
        self.settings = {"height": height, "width": width, "patch": patch, **quantiser, "channels": channels}
        self.grid = (height // patch, width // patch)
        self.encoder, self.decoder = _encoder(patch, channels, latents), _decoder(patch, channels, latents)

    def summary(self) -> str:
        """Returns a few words for the user on how many codes an image takes."""
        raise NotImplementedError

    def latents(self, images: Tensor) -> Tensor:
        """Returns the latents [images, latents, rows, columns]. Raises ValueError for images of another size."""
        size = (self.settings["height"], self.settings["width"])
        if images.shape[-2:] != size:
            raise ValueError(f"it was trained on frames of {size}, and these are {tuple(images.shape[-2:])}")
        return self.encoder(2 * images - 1)

    def images(self, quantised: Tensor) -> Tensor:
        """Returns the images for quantised latents [images, latents, rows, columns] in [-1, 1]."""
        return (self.decoder(quantised) + 1) / 2


class _Residual(nn.Sequential):
    def __init__(self, channels: int) -> None:
        super().__init__(*_activation(channels), nn.Conv2d(channels, channels, 3, padding=1))

    def forward(self, features: Tensor) -> Tensor:
        return features + super().forward(features)


def _encoder(patch: int, channels: int, latents: int) -> nn.Module:
    """Returns a network from [images, 3, height, width] to [images, latents, height / patch, width / patch]."""
    layers: list[nn.Module] = []
    in_channels = 3
    for width in _widths(patch, channels):
        layers += [nn.Conv2d(in_channels, width, 4, stride=2, padding=1), _Residual(width), *_activation(width)]
        in_channels = width
    # Left free, the latents grow until the quantiser uses only its outermost levels.
    return nn.Sequential(*layers, nn.Conv2d(in_channels, latents, 1, bias=False), nn.BatchNorm2d(latents, affine=False))


def _decoder(patch: int, channels: int, latents: int) -> nn.Module:
    widths = _widths(patch, channels)[::-1]
    layers: list[nn.Module] = [nn.Conv2d(latents, widths[0], 3, padding=1)]
    for width, next_width in zip(widths, [*widths[1:], 3], strict=True):
        layers += [_Residual(width), *_activation(width), nn.ConvTranspose2d(width, next_width, 4, stride=2, padding=1)]
    return nn.Sequential(*layers)


def _widths(patch: int, channels: int) -> list[int]:
    return [channels * min(2**stage, _WIDEST) for stage in range(patch.bit_length() - 1)]


def _activation(channels: int) -> list[nn.Module]:
    return [nn.GroupNorm(math.gcd(_GROUPS, channels), channels), nn.SiLU()]
