"""Generating videos, frame by frame, each candidate from its own bounded memory."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from rlsys.kinds.world import memory
from rlsys.kinds.world.codec import Codec
from rlsys.kinds.world.config import Layout
from rlsys.rollout.candidates import Candidate, Lineage
from rlsys.rollout.diagnostics import diagnose
from rlsys.trajectory import VISUAL, Group, Pixels, Request, Scene


class VideoCandidate(Candidate):
    """A video that grows code by code. Each frame is a segment, whose prefix holds the `recent` frames before it."""

    kind = VISUAL

    def __init__(self, scene: Scene, recent: int) -> None:
        self._scene = scene
        self._recent = recent
        self.instruction = scene.instruction
        self.codes: list[int] = []
        self.logprobs: list[float] = []
        super().__init__(self._memory())

    def take(self, choices: Sequence[int], logprobs: Sequence[float]) -> None:
        frame_size = len(self._scene.anchor)
        self.added += choices
        self.codes += choices
        self.logprobs += logprobs
        self.is_done = len(self.codes) == self._scene.horizon * frame_size
        if len(self.added) == frame_size and not self.is_done:
            self.prefix = self._memory()
            self.added = []

    def _memory(self) -> np.ndarray:
        frames = np.array(self.codes, np.int32).reshape(1, -1, len(self._scene.anchor))
        return memory.prefixes(self._scene, frames, self._recent)[0]


@dataclass(frozen=True)
class VideoFormat:
    """The `TrajectoryFormat` of a world model, which keeps the `recent` last predicted frames in memory."""

    recent: int

    def start(self, request: Request) -> VideoCandidate:
        return VideoCandidate(scene_of(request), self.recent)

    def most_added(self, request: Request) -> int:
        return memory.longest_segment(scene_of(request), self.recent) - len(self.start(request).prefix)

    def group(self, request: Request, candidates: Sequence[VideoCandidate], lineage: Lineage) -> Group:
        scene = scene_of(request)
        shape = (len(candidates), scene.horizon, -1)
        codes = np.array([video.codes for video in candidates], np.int32).reshape(shape)
        logprobs = np.array([video.logprobs for video in candidates], np.float32).reshape(shape)
        return video_group(scene, codes, logprobs, self.recent, lineage)


def video_group(
    scene: Scene,
    codes: np.ndarray,  # [videos, frames, codes]
    logprobs: np.ndarray,
    recent: int,
    lineage: Lineage,
) -> Group:
    """Returns the videos that were predicted for one scene as a group, with its diagnostics."""
    trajectories = tuple(memory.videos(scene, codes, logprobs, recent))
    diagnostics = diagnose(trajectories, lineage.search_scores, frames=True) | {
        "retained": [memory.retained(frame + 2, recent) for frame in range(scene.horizon)],
        "prefix_lengths": [len(segment.tokens) + 1 - codes.shape[2] for segment in trajectories[0].segments],
        "parents": lineage.parents.tolist(),
    }
    return Group(trajectories, diagnostics)


def scene_of(request: Request) -> Scene:
    """Returns the scene of a request, which must have one."""
    assert request.scene
    return request.scene


def decode_videos(codec: Codec, layout: Layout, request: Request, group: Group) -> Pixels:
    """Returns the predicted frames of each of the group's trajectories."""
    scene = scene_of(request)
    codes = np.array([video.ids(VISUAL) for video in group.trajectories]).reshape(-1, scene.horizon, len(scene.anchor))
    return list(codec.decode(scene.context - layout.frame_codes, scene.anchor, codes))
