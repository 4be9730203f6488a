"""What a rollout actor does."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from rlsys.config import Config
from rlsys.config.world import Layout
from rlsys.model_files import locate_model
from rlsys.policies.loading import load_policy
from rlsys.policies.tokenizer import Tokenizer
from rlsys.policies.weights import Bucket, load_buckets
from rlsys.rollout.candidates import Proposer
from rlsys.rollout.frames import FrameWriter
from rlsys.rollout.packed_linear import pack_linears
from rlsys.rollout.sampling import Sampler
from rlsys.rollout.search import BeamSearch
from rlsys.rollout.text import TextWriter
from rlsys.trajectory import Group, Request, Scene
from rlsys.vision.codec import Codec


class RolloutWorker:
    def __init__(self, config: Config, *, pixels: bool = True) -> None:
        """Without `pixels`, a world model's groups hold codes alone, and no codec is loaded."""
        self._config = config
        self.policy = load_policy(config).requires_grad_(False)
        self.version = 0
        pack_linears(self.policy)
        folder, budget = locate_model(config.model.path), config.model.micro_batch_tokens
        self.writer: FrameWriter | TextWriter
        if config.is_world:
            self._layout = Layout.of(config.world)
            self.writer = FrameWriter(self.policy, self._layout.recent, budget)
            if pixels:
                self._codec, self.writer = Codec(config.world, folder), replace(self.writer, render=self._render)
        else:
            self.writer = TextWriter(self.policy, Tokenizer(folder), config.rollout, budget)

    def load(self, version: int, buckets: Iterable[Bucket]) -> None:
        """No cache outlives a call of `generate`, so nothing of the old weights remains."""
        load_buckets(self.policy, buckets)
        pack_linears(self.policy)
        self.version = version

    @torch.inference_mode()
    def generate(self, requests: Sequence[Request], *, evaluation: bool = False) -> list[Group]:
        settings = self._config.eval if evaluation else self._config.rollout
        (head,) = self.policy.heads(settings.temperature or 1.0).values()
        projection = self.policy.model.get_output_embeddings()

        def logits(hidden: Tensor) -> Tensor:
            # Through the module, whose weights may be packed.
            return head.finish(projection(hidden)[:, : len(head.weight)])[:, 0]

        name, proposer = self._proposer(requests, evaluation)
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
            for request, made in zip(requests, self.writer.write(requests, proposer, logits), strict=True)
        ]

    def _proposer(self, requests: Sequence[Request], evaluation: bool) -> tuple[str, Proposer]:
        config, rollout, prompts = self._config, self._config.rollout, len(requests)
        width = config.sequences(evaluation=evaluation)
        if evaluation and config.eval_beams > 1:
            return "beam", BeamSearch(prompts, 1, width, commit=True)
        if evaluation or rollout.proposer == "sample":
            seeds, greedy = [request.seed for request in requests], evaluation and not config.eval.temperature
            return "sample", Sampler(seeds, width, self.writer.limit(requests), rollout, greedy=greedy)
        if rollout.proposer == "beam":
            return "beam", BeamSearch(prompts, 1, width, returned=rollout.group_size)
        return "grouped_beam", BeamSearch(prompts, rollout.group_size, rollout.beams, penalty=rollout.diversity_penalty)

    def _render(self, scene: Scene, codes: np.ndarray) -> np.ndarray:
        return self._codec.decode(scene.context - self._layout.frame_codes, scene.anchor, codes)
