"""What a rollout actor does."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from rlsys.config import Config
from rlsys.config.world import Layout
from rlsys.model_files import locate_model
from rlsys.policies.interleaved import image_rule
from rlsys.policies.loading import load_policy, load_tokenizer
from rlsys.policies.weights import Bucket, load_buckets
from rlsys.rollout.candidates import Proposer
from rlsys.rollout.frames import FrameWriter
from rlsys.rollout.interleaved import InterleavedWriter
from rlsys.rollout.packed_linear import pack_linears
from rlsys.rollout.sampling import Sampler
from rlsys.rollout.search import BeamSearch
from rlsys.rollout.text import TextWriter
from rlsys.trajectory import Group, Request, Scene
from rlsys.vision.image_codec import BitCodec
from rlsys.vision.video_codec import Codec


class RolloutWorker:
    def __init__(self, config: Config, *, pixels: bool = True) -> None:
        """Without `pixels`, a world model's groups hold codes alone, and no codec is loaded."""
        self._config = config
        self.policy = load_policy(config).requires_grad_(False)
        self.version = 0
        pack_linears(self.policy)
        folder, budget = locate_model(config.model.path), config.model.micro_batch_tokens
        self.writer: FrameWriter | TextWriter | InterleavedWriter
        if config.is_world:
            self._layout = Layout.of(config.world)
            self.writer = FrameWriter(self.policy, self._layout.recent, budget)
            if pixels:
                self._codec, self.writer = Codec(config.world, folder), replace(self.writer, render=self._render)
            return
        self.writer = text = TextWriter(self.policy, load_tokenizer(config), config.rollout, budget)
        if config.model.kind == "interleaved":
            rule = image_rule(config.interleaved, text.tokenizer)
            self.writer = InterleavedWriter(text, rule, BitCodec(config.interleaved, folder))

    def load(self, version: int, buckets: Iterable[Bucket]) -> None:
        """No cache of trained weights outlives a call of `generate`, so nothing of the old ones remains."""
        load_buckets(self.policy, buckets)
        pack_linears(self.policy)
        self.version = version

    @torch.inference_mode()
    def generate(self, requests: Sequence[Request], *, evaluation: bool = False) -> list[Group]:
        settings = self._config.eval if evaluation else self._config.rollout
        if isinstance(self.writer, InterleavedWriter):
            name, proposals = "sample", self.writer.write(requests, settings.group_size, settings.temperature)
        else:
            (head,) = self.policy.heads(settings.temperature or 1.0).values()
            name, proposer = self._proposer([r.seed for r in requests], self.writer.limit(requests), evaluation)
            proposals = self.writer.write(requests, proposer, partial(self.policy.token_logits, head))
        return [
            Group(
                request.prompt_id,
                self.version,
                name,
                made.trajectories,
                made.diagnostics,
                name != "sample",
                made.pixels,
            )
            for request, made in zip(requests, proposals, strict=True)
        ]

    def _proposer(self, seeds: list[int], limit: int, evaluation: bool) -> tuple[str, Proposer]:
        config, rollout, prompts = self._config, self._config.rollout, len(seeds)
        width = config.sequences(evaluation=evaluation)
        if evaluation and config.eval_beams > 1:
            return "beam", BeamSearch(prompts, 1, width, commit=True)
        if evaluation or rollout.proposer == "sample":
            return "sample", Sampler(seeds, width, limit, rollout, greedy=evaluation and not config.eval.temperature)
        if rollout.proposer == "beam":
            return "beam", BeamSearch(prompts, 1, width, returned=rollout.group_size)
        return "grouped_beam", BeamSearch(prompts, rollout.group_size, rollout.beams, penalty=rollout.diversity_penalty)

    def _render(self, scene: Scene, codes: np.ndarray) -> np.ndarray:
        return self._codec.decode(scene.context - self._layout.frame_codes, scene.anchor, codes)
