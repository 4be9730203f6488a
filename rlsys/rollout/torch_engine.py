"""The engine that runs the policy itself, for every kind and proposer."""

from collections.abc import Iterable, Sequence
from functools import partial

import torch

from rlsys.config import Config
from rlsys.config.world import Layout
from rlsys.model_files import locate_model
from rlsys.policies.interleaved import image_rule
from rlsys.policies.loading import load_policy, load_tokenizer
from rlsys.policies.weights import Bucket, load_buckets
from rlsys.rollout.candidates import Proposer
from rlsys.rollout.completions import Completions
from rlsys.rollout.diagnostics import Proposal
from rlsys.rollout.frames import FrameWriter
from rlsys.rollout.interleaved import InterleavedWriter
from rlsys.rollout.packed_linear import pack_linears
from rlsys.rollout.sampling import Sampler
from rlsys.rollout.search import BeamSearch
from rlsys.rollout.text import TextWriter
from rlsys.trajectory import Request
from rlsys.vision.image_codec import BitCodec


class TorchEngine:
    def __init__(self, config: Config) -> None:
        self._config = config
        self.policy = load_policy(config).requires_grad_(False)
        pack_linears(self.policy)
        self.writer = self._writer()

    def load(self, buckets: Iterable[Bucket]) -> None:
        """No cache of trained weights outlives a call of `propose`, so nothing of the old ones remains."""
        load_buckets(self.policy.trained_parameters(), buckets)
        pack_linears(self.policy)

    @torch.inference_mode()
    def propose(self, requests: Sequence[Request], *, evaluation: bool, alone: bool = False) -> list[Proposal]:
        settings = self._config.eval if evaluation else self._config.rollout
        if isinstance(self.writer, InterleavedWriter):
            return self.writer.write(requests, settings.group_size, settings.temperature)
        (head,) = self.policy.heads(settings.temperature or 1.0).values()
        seeds = [request.seed for request in requests]
        proposer = self._proposer(seeds, self.writer.limit(requests), evaluation, alone)
        return self.writer.write(requests, proposer, partial(self.policy.token_logits, head))

    def rest(self) -> None:
        self.policy.rest()

    def wake(self) -> None:
        self.policy.wake()

    def _writer(self) -> FrameWriter | TextWriter | InterleavedWriter:
        config, budget = self._config, self._config.model.micro_batch_tokens
        if config.is_world:
            return FrameWriter(self.policy, Layout.of(config.world).recent, budget)
        completions = Completions(load_tokenizer(config), config.rollout)
        if config.model.kind != "interleaved":
            return TextWriter(self.policy, completions, budget)
        codec = BitCodec(config.interleaved, locate_model(config.model.path))
        rule = image_rule(config.interleaved, completions.tokenizer)
        return InterleavedWriter(self.policy, completions, budget, rule, codec)

    def _proposer(self, seeds: list[int], limit: int, evaluation: bool, alone: bool) -> Proposer:
        config, rollout, prompts = self._config, self._config.rollout, len(seeds)
        name, width = config.proposer(evaluation=evaluation), config.sequences(evaluation=evaluation)
        if name == "sample":
            return Sampler(
                seeds, 1 if alone else width, limit, rollout, greedy=evaluation and not config.eval.temperature
            )
        if evaluation:
            return BeamSearch(prompts, 1, width, commit=True)
        if name == "beam":
            return BeamSearch(prompts, 1, width, returned=rollout.group_size)
        return BeamSearch(prompts, rollout.group_size, rollout.beams, penalty=rollout.diversity_penalty)
