"""What a rollout actor does."""

import asyncio
from collections.abc import Iterable, Sequence
from dataclasses import replace

from rlsys.config.schema import Config
from rlsys.model.offload import Offloaded
from rlsys.model.weights import Bucket
from rlsys.rollout.agents.dialogues import Dialogues
from rlsys.rollout.engines.engine import GpuShare, start_engine
from rlsys.rollout.proposers.params import SamplingParams
from rlsys.trajectory import Group, Request
from rlsys.utils.waiting import in_thread, together


class RolloutWorker:
    """Generates groups with one engine. Without `pixels`, it loads no codec, and a world model's groups hold codes."""

    def __init__(self, config: Config, gpu: GpuShare | None = None, *, pixels: bool = True) -> None:
        self._config = config
        self.version = 0
        # Before the engine, since vLLM takes the memory that it finds free.
        self._decode_pixels = config.kind.pixel_decoder() if pixels else None
        self.engine, self.description = start_engine(config, gpu or GpuShare())
        # In a thread without an event loop, since a user's module may run one of its own as it is imported.
        self._source = in_thread(lambda: Dialogues(config, self.engine)).result() if config.env.is_on else self.engine

    def load(self, version: int, buckets: Iterable[Bucket]) -> None:
        """Gives the idle engine the weights in `buckets`. The groups that follow are marked with their `version`."""
        self.engine.load(buckets)
        self.version = version

    async def serve(self, requests: Sequence[Request], *, evaluation: bool = False) -> list[Group]:
        """Returns a group for each request, from the weights that were loaded last. Other calls may run beside it."""
        params = SamplingParams.of(self._config, evaluation=evaluation)
        return await together(*(self._group(request, params) for request in requests))

    def generate(self, requests: Sequence[Request], *, evaluation: bool = False) -> list[Group]:
        """Does as `serve`, for a caller that has no event loop."""
        return asyncio.run(self.serve(requests, evaluation=evaluation))

    def sleep(self) -> None:
        """Frees its GPU memory for colocated roles, until `wake`."""
        self.engine.sleep()
        self._offloaded = Offloaded(self._decode_pixels)

    def wake(self) -> None:
        """Moves the engine and the codec back to the GPU."""
        self.engine.wake()
        self._offloaded.reload()

    async def _group(self, request: Request, params: SamplingParams) -> Group:
        group = await self._source.generate(request, params)
        pixels = self._decode_pixels(request, group) if self._decode_pixels else group.pixels
        return replace(group, pixels=pixels, version=self.version, exact_logprobs=self.engine.exact_logprobs)
