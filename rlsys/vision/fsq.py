"""The built-in video codec: finite scalar quantisation (arXiv 2309.15505) of each frame on its own."""

import math
from collections.abc import Sequence
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from rlsys.errors import InputError
from rlsys.files import write_json
from rlsys.formats import CODEC_FORMAT, read_versioned
from rlsys.vision.autoencoder import decoder, encoder

FILES = _SETTINGS, _WEIGHTS = "codec.json", "codec.safetensors"


class FSQCodec(nn.Module):
    """One code for each `patch` x `patch` square. Its digits are the latents, each rounded to one of its levels."""

    levels: Tensor
    places: Tensor

    def __init__(self, height: int, width: int, patch: int, levels: Sequence[int], channels: int) -> None:
        super().__init__()
        if patch < 2 or patch & (patch - 1) or height % patch or width % patch:
            raise ValueError(f"the patch must be a power of two that divides {height} and {width}, not {patch}")
        if not levels or min(levels) < 2:
            raise ValueError(f"every latent needs 2 levels or more, not {list(levels)}")
        self.settings = {"height": height, "width": width, "patch": patch, "levels": list(levels), "channels": channels}
        self.classes, self._grid = math.prod(levels), (height // patch, width // patch)
        self.encoder, self.decoder = encoder(patch, channels, len(levels)), decoder(patch, channels, len(levels))
        self.register_buffer("levels", torch.tensor(levels)[:, None, None], persistent=False)
        self.register_buffer("places", torch.tensor([1, *levels[:-1]]).cumprod(0)[:, None, None], persistent=False)

    @classmethod
    def load(cls, folder: Path, key: str) -> "FSQCodec":
        """`key` is the setting that names the folder, for messages."""
        stored = read_versioned(folder / _SETTINGS, CODEC_FORMAT, key)
        try:
            codec = cls(**stored["fsq"])
            codec.load_state_dict(load_file(folder / _WEIGHTS))
        except (KeyError, TypeError, ValueError, RuntimeError, OSError, SafetensorError) as error:
            raise InputError(f"{key}: the codec in {folder} is damaged: {' '.join(str(error).split())[:200]}") from None
        return codec.eval()

    def save(self, folder: Path) -> None:
        write_json(folder / _SETTINGS, {"format_version": CODEC_FORMAT, "fsq": self.settings})
        save_file(self.state_dict(), folder / _WEIGHTS)

    def forward(self, images: Tensor) -> Tensor:
        """The reconstruction of [images, 3, height, width]. The gradient passes straight through the rounding."""
        digits = self._digits(images)
        return self._images(digits + (digits.round() - digits).detach())

    def tokenize(self, video: Tensor) -> tuple[Tensor, Tensor]:
        digits = self._digits(video.flatten(0, 1)).round().long()
        codes = (digits * self.places).sum(1).flatten(1).unflatten(0, video.shape[:2])
        return codes[:, :1], codes[:, 1:]

    def detokenize(self, context: Tensor, frames: Tensor) -> Tensor:
        codes = torch.cat([context, frames], 1)
        digits = codes.reshape(-1, 1, *self._grid) // self.places % self.levels
        return self._images(digits.float()).unflatten(0, codes.shape[:2])

    def _digits(self, images: Tensor) -> Tensor:
        if images.shape[-2:] != (size := (self.settings["height"], self.settings["width"])):
            raise ValueError(f"it was trained on frames of {size}, and these are {tuple(images.shape[-2:])}")
        return (self.encoder(2 * images - 1).tanh() + 1) / 2 * (self.levels - 1)

    def _images(self, digits: Tensor) -> Tensor:
        return (self.decoder(2 * digits / (self.levels - 1) - 1) + 1) / 2
