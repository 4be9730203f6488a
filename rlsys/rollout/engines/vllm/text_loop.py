"""What the vLLM engine asks of a kind of policy, and the answer for text."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import numpy as np

from rlsys.config.schema import Config
from rlsys.rollout.completions import Completions
from rlsys.rollout.diagnostics import diagnose
from rlsys.trajectory import Group, Request, Trajectory
from rlsys.utils.waiting import together


@dataclass
class Sampled:
    """One sample from vLLM."""

    prompt: list[int] = field(default_factory=list)  # as vLLM has laid it out
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    versions: list[int] = field(default_factory=list)  # of the weights that drew each token
    prefilled: int = 0  # the inputs that vLLM did not find in its cache


# Takes one of vLLM's prompts, and more arguments of its `SamplingParams`, among them `seed` and `max_tokens`.
Sample = Callable[[dict[str, Any], dict[str, Any]], Awaitable[Sampled]]


class VllmLoop(Protocol):
    """How one kind of policy turns requests into vLLM's prompts, and vLLM's outputs into groups."""

    classes: int | None  # it chooses among this many of the first tokens; None for all

    def engine_arguments(self) -> dict[str, Any]:
        """Returns the arguments of `vllm.LLM` that it needs."""

    async def generate(self, sample: Sample, request: Request, streams: Sequence[np.random.Generator]) -> Group:
        """Returns a group with a trajectory for each of the random `streams`."""


class VllmTextLoop:
    """The `VllmLoop` of a policy that writes text."""

    classes: int | None = None

    def __init__(self, config: Config) -> None:
        self._config = config
        self._tokenizer = config.kind.load_tokenizer()
        self._completions = Completions(self._tokenizer, config.rollout)

    def engine_arguments(self) -> dict[str, Any]:
        config = self._config
        new_tokens = config.env.max_tokens if config.env.is_on else config.rollout.max_new_tokens
        longest = config.data.max_prompt_tokens + new_tokens
        return {"max_model_len": min(longest, self._tokenizer.context_length or longest)}

    async def generate(self, sample: Sample, request: Request, streams: Sequence[np.random.Generator]) -> Group:
        prompt = self._prompt(request)
        answers = await together(*(sample(prompt, self._options(request, stream)) for stream in streams))
        trajectories = tuple(self._trajectory(request, answer) for answer in answers)
        prefilled = sum(answer.prefilled for answer in answers)
        return Group(trajectories, diagnose(trajectories, None, frames=False), prefilled=prefilled)

    def _prompt(self, request: Request) -> dict[str, Any]:
        return {"prompt_token_ids": request.tokens.tolist()}

    def _options(self, request: Request, stream: np.random.Generator) -> dict[str, Any]:
        rollout = self._completions.within(request).config
        return {
            "seed": next_seed(stream),
            "max_tokens": rollout.max_new_tokens,
            "min_tokens": rollout.min_new_tokens,
            "stop": rollout.stop,
            "stop_token_ids": list(self._tokenizer.end_ids),
            "detokenize": bool(rollout.stop),
            "skip_special_tokens": False,
            "spaces_between_special_tokens": False,
            "logit_bias": dict.fromkeys(self._tokenizer.banned_ids, -np.inf) or None,
        }

    def _trajectory(self, request: Request, answer: Sampled) -> Trajectory:
        completions = self._completions.within(request)
        end = completions.end(answer.tokens, 0 if completions.config.stop else len(answer.tokens) - 1)
        steps = np.array(answer.tokens[:end], np.int32), np.array(answer.logprobs[:end], np.float32)
        trajectory = completions.trajectory(request.tokens, request.pictures, *steps, ended=bool(end))
        return replace(trajectory, versions=answer.versions[:end])


def next_seed(stream: np.random.Generator) -> int:
    """Returns a seed for vLLM from a row's random stream."""
    return int(stream.integers(1 << 62))
