"""The codec of a world model: the built-in one or a user's, behind checks of what it returns."""

import hashlib
import json
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from rlsys.arrays import local_device
from rlsys.config.world import WorldConfig
from rlsys.errors import InputError
from rlsys.functions import is_function_spec, load_function
from rlsys.vision.fsq import FSQCodec

BUNDLED = "codec"  # the folder, inside a model's, that holds its built-in codec
_KEY = "world.codec"
_PIXELS_AT_ONCE = 1 << 19  # but always a whole video


class VideoCodec(Protocol):
    """Videos are float32 [batch, frames, 3, height, width] in [0, 1]. Codes count from 0, the context's too."""

    def tokenize(self, video: Tensor, /) -> tuple[Tensor, Tensor]:
        """Codes of frame 0, [batch, 1, context codes], and of the others, [batch, frames - 1, codes a frame]."""

    def detokenize(self, context: Tensor, frames: Tensor, /) -> Tensor:
        """The video, frame 0 included."""


def codec_folder(world: WorldConfig, model: Path) -> Path | None:
    """Where the built-in codec is, or None for a user's own."""
    if world.codec is not None:
        return None if is_function_spec(world.codec) else Path(world.codec)
    if not (model / BUNDLED).is_dir():
        raise InputError(f"{_KEY}: is required, because {model} holds no codec")
    return model / BUNDLED


class Codec:
    def __init__(self, world: WorldConfig, model: Path) -> None:
        self._world, self._device = world, local_device()
        self.classes: int | None = None  # of its codes, where it says
        self._inner: Any
        if folder := codec_folder(world, model):
            if world.codec_args:
                raise InputError("world.codec_args: only your own codec takes these")
            self._inner = FSQCodec.load(folder, _KEY)
            self.classes = self._inner.classes
        else:
            self._inner = _call(f"{world.codec}", load_function(f"{world.codec}", _KEY), **world.codec_args)
        if lacking := [name for name in ("tokenize", "detokenize") if not callable(getattr(self._inner, name, None))]:
            raise InputError(f"{_KEY}: {world.codec} returned a {type(self._inner).__name__}, with no {lacking[0]}()")
        if isinstance(self._inner, nn.Module):
            self._inner.to(self._device).eval()

    def fingerprint(self) -> str:
        """Of its weights, or of its arguments where it is no torch module."""
        if not isinstance(self._inner, nn.Module):
            return hashlib.sha256(json.dumps(self._world.codec_args, sort_keys=True).encode()).hexdigest()
        digest = hashlib.sha256(json.dumps(self._inner.settings if self.classes else None).encode())
        for tensor in self._inner.state_dict().values():
            digest.update(tensor.cpu().contiguous().flatten().view(torch.uint8).numpy())
        return digest.hexdigest()

    @torch.inference_mode()
    def encode(self, videos: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        """From uint8 [frames, height, width, 3] each, to [videos, context codes] and [videos, frames - 1, codes]."""
        contexts, frames, size = [], [], max(1, 3 * _PIXELS_AT_ONCE // videos[0].size)
        for start in range(0, len(videos), size):
            video = torch.from_numpy(np.stack(videos[start : start + size])).to(self._device).movedim(-1, 2) / 255
            codes = _call("tokenize", self._inner.tokenize, video.contiguous())
            wanted = [(len(video), 1), (len(video), video.shape[1] - 1)]
            parts = codes if isinstance(codes, tuple | list) else [codes]
            if [part.shape[:-1] if _is_codes(part) else None for part in parts] != wanted:
                raise InputError(
                    f"{_KEY}: for a video {list(video.shape)}, tokenize must return whole numbers [{len(video)}, 1, n] "
                    f"and [{len(video)}, {wanted[1][1]}, m], not {', '.join(map(_described, parts))}"
                )
            contexts.append(codes[0][:, 0].cpu().numpy().astype(np.int32))
            frames.append(codes[1].cpu().numpy().astype(np.int32))
        return np.concatenate(contexts), np.concatenate(frames)

    @torch.inference_mode()
    def decode(self, context: np.ndarray, anchor: np.ndarray, codes: np.ndarray) -> np.ndarray:
        """The frames after the anchor, from [videos, frames, codes] to [videos, frames, height, width, 3] in [0, 1]."""
        distinct, places = np.unique(codes, axis=0, return_inverse=True)
        first, second, later = (torch.tensor(part, device=self._device).long() for part in (context, anchor, distinct))
        frames = torch.cat([second.expand(len(later), 1, -1), later], 1)
        video = _call("detokenize", self._inner.detokenize, first.repeat(len(later), 1, 1), frames)
        wanted = (len(frames), frames.shape[1] + 1, 3)
        if not isinstance(video, Tensor) or video.shape[:-2] != wanted or not video.is_floating_point():
            raise InputError(
                f"{_KEY}: detokenize must return floats [{wanted[0]}, {wanted[1]}, 3, height, width], with frame 0, "
                f"not {_described(video)}"
            )
        if not video.isfinite().all():
            raise InputError(f"{_KEY}: detokenize returned pixels that are not finite")
        return video[:, 2:].float().clamp(0, 1).movedim(2, -1).contiguous().cpu().numpy()[places]


def _call(name: str, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    try:
        return function(*args, **kwargs)
    except Exception as error:
        raise InputError(f"{_KEY}: {name} failed with {type(error).__name__}: {error}") from error


def _is_codes(part: Any) -> bool:
    return isinstance(part, Tensor) and not part.is_floating_point() and part.numel() > 0


def _described(value: Any) -> str:
    return f"{value.dtype} {list(value.shape)}" if isinstance(value, Tensor) else f"a {type(value).__name__}"
