"""Episodes to clips of codes, through a cache."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from rlsys.errors import InputError
from rlsys.kinds.world.codec import Codec
from rlsys.kinds.world.config import WorldConfig
from rlsys.kinds.world.episodes import Case, Episode, read_episode, verified_bytes
from rlsys.utils.files import cache_home, follow_umask, partial_name
from rlsys.utils.formats import CACHE_FORMAT
from rlsys.utils.tensors import canonical

_SHARD = 64  # episodes in a cached file, so that an interrupted encoding keeps most of its work


@dataclass(frozen=True)
class EncodedClip:
    """The codes and actions of the clip that begins at the frame `start` of an episode."""

    case: Case
    start: int
    instruction: str
    context: np.ndarray  # [context codes], from 0
    anchor: np.ndarray  # [codes a frame]
    actions: np.ndarray  # floats [horizon + 1, values]; the first row is unused, and may be NaN
    future: np.ndarray | None  # [horizon, codes a frame]


@dataclass(frozen=True)
class EncodedEpisode:
    """An episode's actions, and its clips as codes."""

    actions: np.ndarray  # of the whole episode, as in `Episode`
    clips: list[EncodedClip]


@dataclass(frozen=True)
class Cut:
    """How clips are taken from episodes."""

    horizon: int
    stride: int | None
    future: bool  # whether the frames to predict are encoded too

    def starts(self, case: Case) -> range:
        """Returns the first frame of each clip of `case`. There is none if the episode is too short."""
        return range(0, case.frames - self.horizon - 1, self.stride or case.frames)


class Encoder:
    """Encodes episodes with a codec, and caches the codes on disk.

    It raises ValueError, with the file's name, for an episode that is unlike its manifest entry or unlike `first`.
    """

    def __init__(self, world: WorldConfig, codec: Codec, first: Case) -> None:
        self._codec = codec
        self._first = first
        episode = read_episode(first.file, first.sha256)
        self._shapes = _shapes(episode)
        self._folder = Path(world.cache or cache_home()) / "episodes"
        # A trial, because a user's codec can change without its weights.
        context, frames = codec.encode([episode.images[[0, -1]]])
        size = codec.decode(context[0], frames[0, 0], frames).shape[2:]
        if size != self._shapes[0]:
            raise InputError(
                f"world.codec: decodes frames of {list(size)}, but the episodes have {list(self._shapes[0])}"
            )
        trial = [context.tolist(), frames.tolist()]
        self.fingerprint = codec.fingerprint(trial)
        self._cache_key = [CACHE_FORMAT, self.fingerprint, trial]

    def encode(self, cases: Sequence[Case], cut: Cut) -> list[EncodedEpisode]:
        """Returns the cases' episodes, cut into clips of codes. Each must be long enough for one clip."""
        shards = (cases[start : start + _SHARD] for start in range(0, len(cases), _SHARD))
        return [episode for shard in shards for episode in self._shard(shard, cut)]

    def _shard(self, cases: Sequence[Case], cut: Cut) -> list[EncodedEpisode]:
        """Returns these episodes from their file in the cache, which is written first if it is missing."""
        key = json.dumps([self._cache_key, self._shapes, vars(cut), [(case.sha256, case.frames) for case in cases]])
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
        actions_by_case = np.split(arrays["actions"], np.cumsum([case.frames for case in cases])[:-1])
        futures = arrays.get("future", [None] * len(arrays["context"]))
        codes = zip(arrays["context"], arrays["anchor"], futures, strict=True)
        episodes = []
        for case, instruction, actions in zip(cases, instructions, actions_by_case, strict=True):
            clips = []
            for start in cut.starts(case):
                context, anchor, future = next(codes)
                clip_actions = actions[start : start + cut.horizon + 1]
                clips.append(EncodedClip(case, start, instruction, context, anchor, clip_actions, future))
            episodes.append(EncodedEpisode(actions, clips))
        return episodes

    def _encode(self, cases: Sequence[Case], cut: Cut) -> tuple[dict[str, np.ndarray], list[str]]:
        """Returns a shard's arrays and instructions. Codes have a row for each clip, and actions for each frame."""
        parts = []
        instructions = []
        for case in cases:
            episode = self.episode(case)
            _check_used_actions(case, episode.actions, cut)
            videos = [episode.images[start : start + cut.horizon + 2] for start in cut.starts(case)]
            # The seen frames go alone, so that no codec can let the future into them.
            context, anchor = self._codec.encode([video[:2] for video in videos])
            future = {"future": self._codec.encode(videos)[1][:, 1:]} if cut.future else {}
            parts.append({"context": context, "anchor": anchor[:, 0], "actions": episode.actions} | future)
            instructions.append(episode.instruction)
        return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}, instructions

    def episode(self, case: Case) -> Episode:
        """Returns the episode of `case`, after checking its length and shapes."""
        episode = read_episode(case.file, case.sha256)
        if len(episode.images) != case.frames:
            raise ValueError(f"{case.file} has {len(episode.images)} frames, and the manifest says {case.frames}")
        for name, shape, usual in zip(("frames", "actions"), _shapes(episode), self._shapes, strict=True):
            if shape != usual:
                raise ValueError(f"{case.file} has {name} of {list(shape)}, and {self._first.file} of {list(usual)}")
        return episode

    def _write(self, file: Path, arrays: dict[str, np.ndarray], instructions: list[str]) -> None:
        partial_file = partial_name(file)
        try:
            file.parent.mkdir(parents=True, exist_ok=True)
            save_file(
                {name: canonical(array) for name, array in arrays.items()},
                partial_file,
                {"instructions": json.dumps(instructions)},
            )
            follow_umask(partial_file)
            partial_file.replace(file)
        except (OSError, SafetensorError) as error:
            raise InputError(f"world.cache: cannot write to {file.parent}: {error}") from None


def _check_used_actions(case: Case, actions: np.ndarray, cut: Cut) -> None:
    """Refuses NaN and infinity in the rows that lead to a predicted frame. Other rows may hold anything."""
    used = np.array(cut.starts(case))[:, None] + np.arange(1, cut.horizon + 1)
    bad_rows = used[~np.isfinite(actions[used]).all(-1)]
    if bad_rows.size:
        row = bad_rows.min()
        raise ValueError(f"{case.file}: row {row} of actions, counted from 0, is not finite: {actions[row].tolist()}")


def _shapes(episode: Episode) -> list[tuple[int, ...]]:
    return [episode.images.shape[1:], episode.actions.shape[1:]]
