"""Sampling text and frames with vLLM."""

import itertools
from collections.abc import Hashable, Iterable
from functools import partial
from typing import Any

import torch
import vllm
from vllm.exceptions import VLLMClientError
from vllm.sampling_params import RequestOutputKind

from rlsys.config.schema import Config
from rlsys.errors import InputError
from rlsys.model.weights import Bucket
from rlsys.rollout.engines.server import Server
from rlsys.rollout.engines.vllm.shard import request_id
from rlsys.rollout.engines.vllm.startup import start
from rlsys.rollout.engines.vllm.weights import Weights
from rlsys.rollout.proposers.params import SamplingParams, Turn, random_streams
from rlsys.trajectory import Group, PromptId, Request


class VllmEngine:
    """The `Engine` that runs vLLM in this process, on `share` of each of its GPUs."""

    exact_logprobs = False  # its kernels are not the learner's, in any precision

    def __init__(self, config: Config, share: float, *, sleeps: bool) -> None:
        self._sleeps = sleeps and torch.cuda.is_available()
        self._loop = config.kind.vllm_loop()
        self.llm = start(config, self._loop.engine_arguments(), share, sleeps=self._sleeps)
        self.llm.collective_rpc("shape_logits", args=(self._loop.classes,))
        self._weights = Weights(self.llm, config)
        self._numbers = itertools.count()
        self._server = Server[str, Any](self._step, lambda name: self.llm.llm_engine.abort_request([name]))

    def load(self, buckets: Iterable[Bucket]) -> None:
        assert self._server.is_idle
        self._weights.load(buckets)

    async def generate(self, request: Request, params: SamplingParams, turn: Turn | None = None) -> Group:
        assert params.search is None
        streams = random_streams(request.seed, params.width, turn)
        return await self._loop.generate(partial(self._sample, request.prompt_id, params), request, streams)

    def forget(self, episode: Hashable) -> None:
        """Does nothing: vLLM's prefix cache holds every finished turn, and evicts the least recently used."""

    def sleep(self) -> None:
        if self._sleeps:
            self.llm.sleep(level=1)  # level 2 would drop frozen weights, which no update brings back

    def wake(self) -> None:
        if self._sleeps:
            self.llm.wake_up()

    async def _sample(
        self, prompt_id: PromptId, params: SamplingParams, prompt: dict[str, Any], options: dict[str, Any]
    ) -> Any:
        shaping: dict[str, Any] = {"temperature": 0.0}
        if params.temperature:
            shaping = {"temperature": 1.0, "top_p": params.top_p, "top_k": params.top_k or 0}  # the shards divide
        settings = vllm.SamplingParams(
            ignore_eos=True,
            logprobs=0,
            flat_logprobs=True,
            output_kind=RequestOutputKind.FINAL_ONLY,
            **shaping,
            **options,
        )
        name = request_id(next(self._numbers), params.temperature or 1.0)
        try:
            (rendered,) = self.llm.renderer.render_cmpl([prompt])
            self.llm.llm_engine.add_request(name, rendered, settings, lora_request=self._weights.adapter)
        except (ValueError, VLLMClientError) as error:
            raise InputError(f"rollout.vllm: vLLM refuses prompt {prompt_id!r}: {error}") from error
        return await self._server.result(name)

    def _step(self) -> dict[str, Any]:
        return {answer.request_id: answer for answer in self.llm.llm_engine.step() if answer.finished}
