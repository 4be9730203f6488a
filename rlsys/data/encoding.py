"""Episodes to clips of codes, through a cache."""

import hashlib
import json
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from rlsys.config.world import WorldConfig
from rlsys.episodes import Case, Episode, read_episode, verified_bytes
from rlsys.errors import InputError
from rlsys.files import partial_name
from rlsys.formats import CACHE_FORMAT
from rlsys.vision.video_codec import Codec

_SHARD = 64  # episodes in a cached file, so that an interrupted encoding keeps most of its work


@dataclass(frozen=True)
class EncodedClip:
    case: Case
    start: int
    instruction: str
    context: np.ndarray  # [context codes], from 0
    anchor: np.ndarray  # [codes a frame]
    actions: np.ndarray  # float32 [horizon + 1, values]
    future: np.ndarray | None  # [horizon, codes a frame]


@dataclass(frozen=True)
class Cut:
    """How clips are taken from episodes."""

    horizon: int
    stride: int | None
    future: bool  # whether the frames to predict are encoded too

    def starts(self, case: Case) -> range:
        return range(0, case.frames - self.horizon - 1, self.stride or case.frames)


class Encoder:
    """Raises ValueError, with the file, for an episode that is unlike its manifest entry or unlike `first`."""

    def __init__(self, world: WorldConfig, codec: Codec, first: Case) -> None:
        self._codec, self._first, episode = codec, first, read_episode(first.file, first.sha256)
        self._shapes = _shapes(episode)
        home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "rlsys"
        self._folder = Path(world.cache or home) / "episodes"
        # A trial, because a user's codec can change without its weights.
        context, frames = codec.encode([episode.images[[0, -1]]])
        if (size := codec.decode(context[0], frames[0, 0], frames).shape[2:]) != self._shapes[0]:
            raise InputError(
                f"world.codec: decodes frames of {list(size)}, but the episodes have {list(self._shapes[0])}"
            )
        trial = [context.tolist(), frames.tolist()]
        self.fingerprint = codec.fingerprint(trial)
        self._mark = [CACHE_FORMAT, self.fingerprint, trial]

    def clips(self, cases: Sequence[Case], cut: Cut) -> list[EncodedClip]:
        for case in cases:
            if not cut.starts(case):
                raise ValueError(
                    f"the case {case.id!r} has {case.frames} frames, and a horizon of {cut.horizon} needs "
                    f"{cut.horizon + 2}"
                )
        return [clip for at in range(0, len(cases), _SHARD) for clip in self._shard(cases[at : at + _SHARD], cut)]

    def _shard(self, cases: Sequence[Case], cut: Cut) -> list[EncodedClip]:
        key = json.dumps([self._mark, self._shapes, vars(cut), [(case.sha256, case.frames) for case in cases]])
        file = self._folder / f"{hashlib.sha256(key.encode()).hexdigest()}.safetensors"
        if file.exists():
            for case in cases:
                verified_bytes(case.file, case.sha256)
        else:
            self._write(file, *self._encode(cases, cut))
        try:
            with safe_open(file, "numpy") as stored:
                arrays = {name: stored.get_tensor(name) for name in list(stored.keys())}
                instructions = json.loads(stored.metadata()["instructions"])
        except (SafetensorError, OSError) as error:
            raise InputError(f"world.cache: {file} is damaged ({error}); delete it") from None
        places = [(c, start, text) for c, text in zip(cases, instructions, strict=True) for start in cut.starts(c)]
        futures = arrays.get("future", [None] * len(places))
        rows = zip(places, arrays["context"], arrays["anchor"], arrays["actions"], futures, strict=True)
        return [EncodedClip(*place, *parts) for place, *parts in rows]

    def _encode(self, cases: Sequence[Case], cut: Cut) -> tuple[dict[str, np.ndarray], list[str]]:
        parts, instructions = [], []
        for case in cases:
            episode = self.episode(case)
            videos = [episode.images[start : start + cut.horizon + 2] for start in cut.starts(case)]
            # The seen frames go alone, so that no codec can let the future into them.
            context, anchor = self._codec.encode([video[:2] for video in videos])
            actions = np.stack([episode.actions[start : start + cut.horizon + 1] for start in cut.starts(case)])
            future = {"future": self._codec.encode(videos)[1][:, 1:]} if cut.future else {}
            parts.append({"context": context, "anchor": anchor[:, 0], "actions": actions} | future)
            instructions.append(episode.instruction)
        return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}, instructions

    def episode(self, case: Case) -> Episode:
        episode = read_episode(case.file, case.sha256)
        if len(episode.images) != case.frames:
            raise ValueError(f"{case.file} has {len(episode.images)} frames, and the manifest says {case.frames}")
        for name, own, usual in zip(("frames", "actions"), _shapes(episode), self._shapes, strict=True):
            if own != usual:
                raise ValueError(f"{case.file} has {name} of {list(own)}, and {self._first.file} of {list(usual)}")
        return episode

    def _write(self, file: Path, arrays: dict[str, np.ndarray], instructions: list[str]) -> None:
        partial = partial_name(file)
        try:
            file.parent.mkdir(parents=True, exist_ok=True)
            save_file(arrays, partial, {"instructions": json.dumps(instructions)})
            partial.replace(file)
        except (OSError, SafetensorError) as error:
            raise InputError(f"world.cache: cannot write to {file.parent}: {error}") from None


def _shapes(episode: Episode) -> list[tuple[int, ...]]:
    return [episode.images.shape[1:], episode.actions.shape[1:]]
