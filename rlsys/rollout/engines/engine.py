"""What an engine is, and which one a worker takes."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import Protocol

from rlsys.config.checks import key_requiring_vllm, why_not_vllm
from rlsys.config.schema import Config
from rlsys.errors import InputError
from rlsys.model.weights import Delivered
from rlsys.rollout.engines.torch.engine import TorchEngine
from rlsys.rollout.proposers.params import SamplingParams, Turn
from rlsys.trajectory import Group, Request
from rlsys.utils.imports import is_installed, missing_extra
from rlsys.utils.tensors import local_device


class Engine(Protocol):
    """Holds a copy of the policy, and serves requests with it. They join and leave between tokens."""

    exact_logprobs: bool  # whether it runs the learner's own code in float32

    def load(self, version: int, buckets: Iterable[Delivered], *, is_base: bool = False) -> None:
        """Takes a version of the weights between two tokens, and forgets all that it computed with the last.

        Running requests keep their steps, and go on. So each step has the log-probability that its version alone gives.
        `is_base` says that the next version may come as changes to this one.
        """

    async def generate(self, request: Request, params: SamplingParams, turn: Turn | None = None) -> Group:
        """Returns a group for the request. Cancelling the call takes the request out, and harms no other.

        groups = await asyncio.gather(*(engine.generate(request, SamplingParams(8)) for request in requests))
        """

    def forget(self, episode: Hashable) -> None:
        """Frees what it has kept for the next `Turn` of an episode that has ended."""

    def sleep(self) -> None:
        """Frees its GPU memory for colocated roles, until `wake`."""

    def wake(self) -> None:
        """Takes its GPU memory back after `sleep`."""


@dataclass(frozen=True)
class GpuShare:
    """The share of each of its GPUs that a worker may use, and whether other roles are colocated on them."""

    share: float = 1.0
    colocated: bool = False


def start_engine(config: Config, gpu: GpuShare) -> tuple[Engine, str]:
    """Starts the engine that the config asks for. Returns it, and its name with the reason for any fallback."""
    if config.rollout.engine == "torch":
        return TorchEngine(config, gpu.share), "torch"
    reason = _objection(config)
    if not reason:
        from rlsys.rollout.engines.vllm.engine import VllmEngine

        return VllmEngine(config, gpu.share, sleeps=gpu.colocated), "vLLM"
    if key := key_requiring_vllm(config):
        raise InputError(f"{key}: {reason}")
    return TorchEngine(config, gpu.share), f"torch ({reason})"


def require_vllm(config: Config) -> None:
    """Raises InputError where the config needs vLLM, and this machine lacks it."""
    key = key_requiring_vllm(config)
    if key and not is_installed("vllm"):
        raise InputError(f"{key}: {missing_extra('vllm', 'vllm')}")


def _objection(config: Config) -> str | None:
    """Returns why this worker cannot use vLLM, or None if it can."""
    if local_device().type != "cuda" and not key_requiring_vllm(config):
        return "there is no GPU"
    if reason := why_not_vllm(config):
        return reason
    if not is_installed("vllm"):
        return str(missing_extra("vllm", "vllm"))
    from rlsys.rollout.engines.vllm.startup import objection

    return objection(config)
