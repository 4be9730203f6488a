"""The codec of a world model, with checks of what it returns."""

from pathlib import Path
from typing import Any, ClassVar, Protocol

import numpy as np
import torch
from torch import Tensor

from rlsys.errors import InputError
from rlsys.kinds.pixels.codec import CheckedCodec, describe_value
from rlsys.kinds.world.compressive import CompressiveCodec
from rlsys.kinds.world.config import WorldConfig
from rlsys.kinds.world.fsq import FSQCodec
from rlsys.utils.tensors import canonical, to_array, to_tensor

_PIXELS_AT_ONCE = 1 << 19  # but always a whole video


class VideoCodec(Protocol):
    """A codec between videos and codes, as the function in `world.codec` returns it.

    Videos are float32 [batch, frames, 3, height, width] in [0, 1]. Codes count from 0, the context's too.
    """

    def tokenize(self, video: Tensor, /) -> tuple[Tensor, Tensor]:
        """Returns the codes of frame 0, [batch, 1, context codes], and of the others, [batch, frames - 1, codes]."""

    def detokenize(self, context: Tensor, frames: Tensor, /) -> Tensor:
        """Returns the video for the two results of `tokenize`, frame 0 included."""


class Codec(CheckedCodec):
    """The job's `VideoCodec`, with NumPy arrays in and out. `vocabulary` is known only for a built-in codec."""

    KEY = "world.codec"
    BUILT_IN: ClassVar[tuple[type[FSQCodec | CompressiveCodec], ...]] = (FSQCodec, CompressiveCodec)
    NEEDS = ("tokenize", "detokenize")

    def __init__(self, world: WorldConfig, model: Path) -> None:
        super().__init__(world, model)
        self.vocabulary = vocabulary_of(self._inner) if isinstance(self._inner, FSQCodec | CompressiveCodec) else {}

    @torch.inference_mode()
    def encode(self, videos: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        """Returns codes [videos, context codes] and [videos, frames - 1, codes].

        Each of `videos` is uint8 [frames, height, width, 3].
        """
        contexts = []
        frames = []
        batch_size = max(1, 3 * _PIXELS_AT_ONCE // videos[0].size)
        for start in range(0, len(videos), batch_size):
            video = to_tensor(np.stack(videos[start : start + batch_size])).to(self._device).movedim(-1, 2) / 255
            codes = self._call("tokenize", self._inner.tokenize, video.contiguous())
            shapes = [(len(video), 1), (len(video), video.shape[1] - 1)]
            parts = codes if isinstance(codes, tuple | list) else [codes]
            if [part.shape[:-1] if _is_codes(part) else None for part in parts] != shapes:
                raise InputError(
                    f"{self.KEY}: for a video {list(video.shape)}, tokenize must return whole numbers "
                    f"[{len(video)}, 1, n] and [{len(video)}, {shapes[1][1]}, m], "
                    f"not {', '.join(map(describe_value, parts))}"
                )
            contexts.append(to_array(codes[0][:, 0]).astype(np.int32))
            frames.append(to_array(codes[1]).astype(np.int32))
        return np.concatenate(contexts), np.concatenate(frames)

    @torch.inference_mode()
    def decode(self, context: np.ndarray, anchor: np.ndarray, codes: np.ndarray) -> np.ndarray:
        """Returns the frames after the anchor, [videos, frames, height, width, 3] in [0, 1].

        `codes` are [videos, frames, codes], and all videos share the codes of the `context` and of the `anchor`.
        """
        distinct, inverse = np.unique(codes, axis=0, return_inverse=True)
        context_codes, anchor_codes, later_codes = (
            torch.tensor(canonical(part), device=self._device).long() for part in (context, anchor, distinct)
        )
        frames = torch.cat([anchor_codes.expand(len(later_codes), 1, -1), later_codes], 1)
        video = self._call("detokenize", self._inner.detokenize, context_codes.repeat(len(frames), 1, 1), frames)
        shape = (len(frames), frames.shape[1] + 1, 3)
        return self._pixels("detokenize, which gives frame 0 too,", video, shape)[:, 2:].numpy()[inverse]


def vocabulary_of(codec: FSQCodec | CompressiveCodec) -> dict[str, Any]:
    """Returns the keys of `world` that follow from a built-in codec."""
    return {"frame_codes": codec.frame_codes, "context_codes": codec.context_codes}


def _is_codes(part: Any) -> bool:
    return isinstance(part, Tensor) and not part.is_floating_point() and part.numel() > 0
