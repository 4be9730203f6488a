"""Sampling text and frames with vLLM."""

import itertools
from collections.abc import Hashable, Iterable
from functools import partial
from typing import Any

import numpy as np
import torch
import vllm
from vllm.exceptions import VLLMClientError
from vllm.sampling_params import RequestOutputKind

from rlsys.config.schema import Config
from rlsys.errors import InputError
from rlsys.model.hollow import HollowPolicy
from rlsys.model.precision import compute_type
from rlsys.model.weights import Delivered
from rlsys.rollout.engines.server import Server
from rlsys.rollout.engines.vllm.shard import request_id
from rlsys.rollout.engines.vllm.startup import start
from rlsys.rollout.engines.vllm.text_loop import Sampled
from rlsys.rollout.engines.vllm.weights import Weights
from rlsys.rollout.proposers.params import SamplingParams, Turn, random_streams
from rlsys.rollout.proposers.sampling import require_finite
from rlsys.trajectory import Group, PromptId, Request
from rlsys.utils.tensors import to_array


class VllmEngine:
    """The `Engine` that runs vLLM in this process, on `share` of each of its GPUs."""

    exact_logprobs = False  # its kernels are not the learner's, in any precision

    def __init__(self, config: Config, share: float, *, sleeps: bool) -> None:
        self._sleeps = sleeps and torch.cuda.is_available()
        self._loop = config.kind.vllm_loop()
        self.llm = start(config, self._loop.engine_arguments(), share, sleeps=self._sleeps)
        self.llm.collective_rpc("shape_logits", args=(self._loop.classes,))
        self._weights = Weights(self.llm, config)
        if config.lora.start:  # vLLM has loaded the base model
            adapters = HollowPolicy(config, compute_type(config)).policy.trained_parameters()
            self._weights.load([{name: to_array(weight) for name, weight in adapters.items()}], is_base=False)
        self._numbers = itertools.count()
        self._server = Server[str, Any](self._step, self._abort)
        self._version = 0
        # An output for every token takes time, and only a request that new weights may interrupt needs one.
        self._output_kind = RequestOutputKind.CUMULATIVE if config.sync.streaming else RequestOutputKind.FINAL_ONLY
        self._unfinished: dict[str, Any] = {}  # by request, its last output

    def load(self, version: int, buckets: Iterable[Delivered], *, is_base: bool = False) -> None:
        self._server.interrupt(self._unfinished.get)
        self._weights.load(buckets, is_base=is_base)
        self._version = version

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
    ) -> Sampled:
        """Does as `Sample`. After new weights, it goes on in a request whose prompt ends in the tokens so far.

        vLLM could keep the request, but that would stay with its old LoRA adapter.
        """
        sampled = Sampled()
        while True:
            version = self._version
            done = len(sampled.tokens)
            rest = {
                "max_tokens": options["max_tokens"] - done,
                "min_tokens": max(0, options.get("min_tokens", 0) - done),
                "seed": options["seed"] + done,  # the same one would repeat the first tokens' random numbers
            }
            so_far = {"prompt_token_ids": prompt["prompt_token_ids"] + sampled.tokens}
            answer = await self._request(prompt_id, params, prompt | so_far, options | rest)
            if answer is None:
                continue
            _add_output(sampled, answer, version)
            if answer.finished:
                return sampled

    async def _request(
        self, prompt_id: PromptId, params: SamplingParams, prompt: dict[str, Any], options: dict[str, Any]
    ) -> Any:
        """Returns a `RequestOutput`. If new weights interrupt it, that is unfinished, or None before any token."""
        shaping: dict[str, Any] = {"temperature": 0.0}
        if params.temperature:
            shaping = {"temperature": 1.0, "top_p": params.top_p, "top_k": params.top_k or 0}  # the shards divide
        settings = vllm.SamplingParams(
            ignore_eos=True, logprobs=0, flat_logprobs=True, output_kind=self._output_kind, **shaping, **options
        )
        name = request_id(next(self._numbers), params.temperature or 1.0)
        try:
            (rendered,) = self.llm.renderer.render_cmpl([prompt])
            self.llm.llm_engine.add_request(name, rendered, settings, lora_request=self._weights.adapter)
        except (ValueError, VLLMClientError) as error:
            raise InputError(f"rollout.vllm: vLLM refuses prompt {prompt_id!r}: {error}") from error
        return await self._server.result(name)

    def _step(self) -> dict[str, Any]:
        answers = {answer.request_id: answer for answer in self.llm.llm_engine.step()}
        self._unfinished |= answers
        return {name: self._unfinished.pop(name) for name, answer in answers.items() if answer.finished}

    def _abort(self, name: str) -> None:
        self._unfinished.pop(name, None)
        self.llm.llm_engine.abort_request([name])


def _add_output(sampled: Sampled, answer: Any, version: int) -> None:
    """Adds to `sampled` the tokens of a `RequestOutput`, which that `version` of the weights has drawn."""
    (output,) = answer.outputs
    # The chosen token's entry comes first at each position.
    logprobs = np.array(output.logprobs.logprobs, np.float32)[np.array(output.logprobs.start_indices, np.int64)]
    require_finite(logprobs)
    sampled.prompt = sampled.prompt or answer.prompt_token_ids
    sampled.tokens += output.token_ids
    sampled.logprobs += logprobs.tolist()
    sampled.versions += [version] * len(output.token_ids)
    sampled.prefilled += len(answer.prompt_token_ids) - (answer.num_cached_tokens or 0)
