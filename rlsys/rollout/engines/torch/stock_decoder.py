"""The decoder for models that cannot share prefixes, such as those with ALiBi or state-space layers. They need it."""

import inspect
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlsys.errors import InputError
from rlsys.model.policy import Policy
from rlsys.rollout.engines.torch.decoder import Arrival
from rlsys.trajectory import Instruction


class StockDecoder:
    """A `Decoder` on the model's own cache, with one for each request so that nothing is padded.

    It keeps nothing between turns or frames, and so has no budget.
    """

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        accepted = inspect.signature(policy.model.base_model.forward).parameters
        names = [name for name in ("cache", "past_key_values", "cache_params") if name in accepted]
        if not names:
            raise InputError(f"model.path: {type(policy.model).__name__} has no cache that rlsys knows how to use")
        self._cache_name = names[0]
        self._requests: list[_CachedRows] = []

    @property
    def hidden(self) -> Tensor:
        return torch.cat([request.hidden for request in self._requests])

    def cost(self, prefix: int, added: int, width: int) -> float:
        return 0.0

    def join(self, arrivals: Sequence[Arrival]) -> list[int]:
        for arrival in arrivals:
            self._requests.append(request := _CachedRows(arrival.instruction))
            self._run(request, np.stack(arrival.sequences))
        return [sum(map(len, arrival.sequences)) for arrival in arrivals]

    def select(self, parents: np.ndarray) -> None:
        staying = []
        start = 0
        for request in self._requests:
            count = len(request.hidden)
            rows = parents[(parents >= start) & (parents < start + count)] - start
            start += count
            if len(rows):
                staying.append(request)
            if len(rows) and not np.array_equal(rows, np.arange(count)):
                request.cache.reorder_cache(self._policy.tensor(rows))
                request.hidden = request.hidden[self._policy.tensor(rows)]
        self._requests = staying

    def advance(self, tokens: np.ndarray) -> None:
        ends = np.cumsum([len(request.hidden) for request in self._requests])
        for request, of_request in zip(self._requests, np.split(tokens, ends[:-1]), strict=True):
            self._run(request, of_request[:, None])

    def keep(self, row: int, key: Hashable) -> None:
        pass

    def forget(self, key: Hashable) -> None:
        pass

    def clear(self) -> None:
        self._requests = []

    def _run(self, request: "_CachedRows", tokens: np.ndarray) -> None:
        inputs = {"input_ids": self._policy.tensor(tokens).long(), self._cache_name: request.cache}
        output = self._policy.backbone(np.full(tokens.size, request.instruction), use_cache=True, **inputs)
        request.cache = output[self._cache_name]
        request.hidden = output.last_hidden_state[:, -1]


class _CachedRows:
    """The rows of one request."""

    hidden: Tensor  # [rows, width]

    def __init__(self, instruction: Instruction | None) -> None:
        self.instruction = instruction
        self.cache: Any = None
