"""What a rollout actor does."""

from collections.abc import Iterable, Sequence

import torch

from rlsys.config import Config
from rlsys.model_files import locate_model
from rlsys.policies.loading import load_policy
from rlsys.policies.tokenizer import Tokenizer
from rlsys.policies.weights import Bucket, load_buckets
from rlsys.rollout.decoders import make_decoder
from rlsys.rollout.packed_linear import pack_linears
from rlsys.rollout.sampling import Sampler
from rlsys.trajectory import TEXT, Group, Request


class RolloutWorker:
    def __init__(self, config: Config) -> None:
        self._config = config
        self._tokenizer = Tokenizer(locate_model(config.model.path))
        self.policy = load_policy(config.model).requires_grad_(False)
        self.version = 0
        pack_linears(self.policy)

    def load(self, version: int, buckets: Iterable[Bucket]) -> None:
        """No cache outlives a call of `generate`, so nothing of the old weights remains."""
        load_buckets(self.policy, buckets)
        pack_linears(self.policy)
        self.version = version

    @torch.inference_mode()
    def generate(self, requests: Sequence[Request], *, evaluation: bool = False) -> list[Group]:
        rollout = self._config.rollout
        settings = self._config.eval if evaluation else rollout
        head = self.policy.heads(settings.temperature or 1.0)[TEXT]
        projection = self.policy.model.get_output_embeddings()
        greedy = settings.temperature == 0
        sampler = Sampler(lambda hidden: head.finish(projection(hidden))[:, 0], self._tokenizer, rollout, greedy)
        prompts = [request.tokens for request in requests]
        decoder = make_decoder(self.policy, prompts, settings.group_size, self._config.model.micro_batch_tokens)
        proposed = sampler.propose(decoder, requests, settings.group_size)
        return [
            Group(request.prompt_id, self.version, rollout.proposer, trajectories)
            for request, trajectories in zip(requests, proposed, strict=True)
        ]
