"""Sampling videos with vLLM."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from rlsys.kinds.world import memory
from rlsys.kinds.world.config import Layout
from rlsys.kinds.world.rollout import scene_of, video_group
from rlsys.rollout.candidates import Lineage
from rlsys.rollout.engines.vllm.text_loop import Sample, next_seed
from rlsys.trajectory import Group, Request
from rlsys.utils.waiting import together


class VllmFrameLoop:
    """The `VllmLoop` of a world model: a prompt for each frame of each video, which the prefix cache makes cheap."""

    def __init__(self, layout: Layout) -> None:
        self.classes: int | None = layout.frame_codes
        self._recent = layout.recent

    def engine_arguments(self) -> dict[str, Any]:
        return {}

    async def generate(self, sample: Sample, request: Request, streams: Sequence[np.random.Generator]) -> Group:
        scene = scene_of(request)
        codes = np.zeros((len(streams), scene.horizon, len(scene.anchor)), np.int32)
        logprobs = np.zeros(codes.shape, np.float32)
        versions: list[list[int]] = [[] for _ in streams]

        async def predict(member: int) -> int:
            """Fills in one video, and returns how many tokens were prefilled for it."""
            tokens = 0
            for frame in range(scene.horizon):
                (prefix,) = memory.prefixes(scene, codes[None, member, :frame], self._recent)
                options = {"seed": next_seed(streams[member]), "max_tokens": len(scene.anchor), "detokenize": False}
                answer = await sample({"prompt_token_ids": prefix.tolist()}, options)
                codes[member, frame] = answer.tokens
                logprobs[member, frame] = answer.logprobs
                versions[member] += answer.versions
                tokens += answer.prefilled
            return tokens

        counts = await together(*map(predict, range(len(streams))))
        lineage = Lineage(None, np.tile(np.arange(len(streams)), (scene.horizon, 1)))
        group = video_group(scene, codes, logprobs, self._recent, lineage)
        videos = (replace(video, versions=versions[member]) for member, video in enumerate(group.trajectories))
        return replace(group, trajectories=tuple(videos), prefilled=sum(counts))
