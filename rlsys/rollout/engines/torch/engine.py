"""The engine that runs the policy itself, for every kind and proposer."""

from collections.abc import Hashable, Iterable

import torch

from rlsys.config.schema import Config
from rlsys.errors import InputError
from rlsys.model.compiled_layers import compile_layers
from rlsys.model.loading import load_policy
from rlsys.model.offload import Offloaded
from rlsys.model.packed_linears import pack_linears
from rlsys.model.policy import Policy
from rlsys.model.weights import Delivered, load_buckets
from rlsys.rollout.engines.server import Server
from rlsys.rollout.engines.torch.cached_decoder import CachedDecoder
from rlsys.rollout.engines.torch.decoder import Decoder
from rlsys.rollout.engines.torch.generation import Generation
from rlsys.rollout.engines.torch.stock_decoder import StockDecoder
from rlsys.rollout.engines.torch.token_loop import TokenLoop
from rlsys.rollout.proposers.params import SamplingParams, Turn
from rlsys.trajectory import Group, Request
from rlsys.utils.memory import total_memory

# What `rollout.cache_gb: auto` takes: of main memory, and of what the weights leave of a worker's part of its GPU.
_AUTO_CACHE_SHARE = {"cpu": 0.25, "cuda": 0.5}


class TorchEngine:
    """The `Engine` that generates with the same torch code as the learner, on `gpu_share` of a GPU if it has one."""

    def __init__(self, config: Config, gpu_share: float = 1.0) -> None:
        self._cache_gb = config.rollout.cache_gb
        self.policy = policy = load_policy(config).requires_grad_(False)
        self.exact_logprobs = policy.model.dtype == torch.float32
        self._prepare_weights()
        with torch.inference_mode():
            compile_layers(policy)
        self.format = config.kind.trajectory_format()
        self.cache_bytes = _auto_cache_bytes(policy, gpu_share) if self._cache_gb == "auto" else self._cache_gb * 1e9
        self.decoder: Decoder
        if policy.shares_prefixes:
            self.decoder = CachedDecoder(policy, config.model.micro_batch_tokens, self.cache_bytes)
        elif self._cache_gb == "auto":
            self.decoder = StockDecoder(policy)
        else:
            raise InputError(
                f"rollout.cache_gb: does not bound a model that runs separate sequences ({policy.separate_because}); "
                "lower rollout.max_sequences in its place"
            )
        self.loop = TokenLoop(policy, self.decoder, config.rollout.max_sequences)
        self._server = Server[Generation, Group](self.loop.step, self.loop.abort)

    def load(self, version: int, buckets: Iterable[Delivered], *, is_base: bool = False) -> None:
        self.loop.restart(version)
        load_buckets(self.policy.trained_parameters(), buckets)
        self._prepare_weights()

    async def generate(self, request: Request, params: SamplingParams, turn: Turn | None = None) -> Group:
        """Does as `Engine.generate`. Raises InputError for a request that might not fit `rollout.cache_gb` alone."""
        generation = Generation(request, params, turn, self.format)
        prefix = generation.first_length
        added = generation.most_added
        cost = self.decoder.cost(prefix, added, params.width)
        if cost > 1 and self._cache_gb != "auto":
            raise InputError(
                f"rollout.cache_gb: {self._cache_gb:g} GB is too little for prompt {request.prompt_id!r}, whose "
                f"{prefix:,} tokens and {params.width} x {added:,} new ones may need {cost * self._cache_gb:.3g} GB. "
                "Raise it, or set it to auto"
            )
        self.loop.waiting.append(generation)
        return await self._server.result(generation)

    def forget(self, episode: Hashable) -> None:
        self.decoder.forget(episode)

    def sleep(self) -> None:
        self.decoder.clear()
        self._offloaded = Offloaded((self.policy, self.format))

    def wake(self) -> None:
        self._offloaded.reload()

    def _prepare_weights(self) -> None:
        pack_linears(self.policy, compiles=self.policy.compiles)
        if self.policy.adapters:
            self.policy.adapters.fold_experts()


def _auto_cache_bytes(policy: Policy, gpu_share: float) -> float:
    """Returns the default budget. It follows from the hardware and not from what is free, so that runs repeat."""
    if policy.device.type == "cpu":
        return _AUTO_CACHE_SHARE["cpu"] * total_memory()
    memory = gpu_share * torch.cuda.get_device_properties(policy.device).total_memory
    weights = sum(parameter.nbytes for parameter in policy.parameters())
    return _AUTO_CACHE_SHARE["cuda"] * max(memory - weights, memory / 10)
