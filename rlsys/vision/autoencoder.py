"""The convolutional halves of the built-in codecs, and how a codec is trained."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn

_GROUPS = 4
_WIDEST = 4  # times the first stage's channels


class _Residual(nn.Sequential):
    def __init__(self, channels: int) -> None:
        super().__init__(*_activation(channels), nn.Conv2d(channels, channels, 3, padding=1))

    def forward(self, features: Tensor) -> Tensor:
        return features + super().forward(features)


def encoder(patch: int, channels: int, latents: int) -> nn.Module:
    """[images, 3, height, width] to [images, latents, height / patch, width / patch]."""
    layers: list[nn.Module] = []
    before = 3
    for width in _widths(patch, channels):
        layers += [nn.Conv2d(before, width, 4, stride=2, padding=1), _Residual(width), *_activation(width)]
        before = width
    # Left free, the latents grow until the quantiser uses only its outermost levels.
    return nn.Sequential(*layers, nn.Conv2d(before, latents, 1, bias=False), nn.BatchNorm2d(latents, affine=False))


def decoder(patch: int, channels: int, latents: int) -> nn.Module:
    widths = _widths(patch, channels)[::-1]
    layers: list[nn.Module] = [nn.Conv2d(latents, widths[0], 3, padding=1)]
    for width, after in zip(widths, [*widths[1:], 3], strict=True):
        layers += [_Residual(width), *_activation(width), nn.ConvTranspose2d(width, after, 4, stride=2, padding=1)]
    return nn.Sequential(*layers)


def fit(
    codec: nn.Module, images: np.ndarray, *, steps: int, batch: int, lr: float, report: Callable[[int, float], None]
) -> None:
    """Trains `codec(images)` to give back `images`, uint8 [count, height, width, 3], from torch's random stream."""
    device = next(codec.parameters()).device
    optimizer = torch.optim.AdamW(codec.parameters(), lr, betas=(0.9, 0.99), weight_decay=0, fused=True)
    for step in range(steps):
        optimizer.param_groups[0]["lr"] = lr * min((step + 1) / 50, (1 + math.cos(math.pi * step / steps)) / 2)
        pixels = torch.from_numpy(images[torch.randint(len(images), (batch,)).numpy()]).to(device).movedim(-1, 1) / 255
        loss = nn.functional.mse_loss(codec(pixels), pixels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        report(step + 1, loss.item())
    codec.eval()


def _widths(patch: int, channels: int) -> list[int]:
    return [channels * min(2**stage, _WIDEST) for stage in range(patch.bit_length() - 1)]


def _activation(channels: int) -> list[nn.Module]:
    return [nn.GroupNorm(math.gcd(_GROUPS, channels), channels), nn.SiLU()]
