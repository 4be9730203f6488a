"""What a rollout actor does."""

import asyncio
from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import cast

from rlsys.config.schema import Config
from rlsys.model.offload import Offloaded
from rlsys.model.weights import Delivered
from rlsys.rollout.agents.session import EpisodeId
from rlsys.rollout.engines.engine import GpuShare, start_engine
from rlsys.rollout.proposers.params import SamplingParams, Turn
from rlsys.runs.journal.group_file import GroupFile
from rlsys.trajectory import Group, Pixels, Request
from rlsys.utils.waiting import cancel, together

_REMEMBERED_UNITS = 1024
_LULL_SECONDS = 0.01
_MOST_LULLS = 20


class RolloutWorker:
    """Generates groups with one engine. Without `pixels`, it loads no codec, and a world model's groups hold codes."""

    def __init__(self, config: Config, gpu: GpuShare | None = None, *, pixels: bool = True) -> None:
        self._config = config
        # Before the engine, since vLLM takes the memory that it finds free.
        self._decode_pixels = config.kind.pixel_decoder() if pixels else None
        self.engine, self.description = start_engine(config, gpu or GpuShare())
        # By work unit, the turns of each episode whose cache is kept.
        self._turns = defaultdict[str, dict[EpisodeId, set[asyncio.Future[Group]]]](dict)
        self._ended_units = deque[str](maxlen=_REMEMBERED_UNITS)
        self._open_turns = 0
        self._gathering: asyncio.Future[None] | None = None

    def load(self, version: int, buckets: Iterable[Delivered], *, is_base: bool = False) -> None:
        """Does as `Engine.load`. The steps that follow are marked with the `version`."""
        self.engine.load(version, buckets, is_base=is_base)

    async def serve(self, requests: Sequence[Request], params: SamplingParams) -> list[Group]:
        """Returns for each request the group in its journal, or else a new one. Other calls may run beside it."""
        return await together(*(self._group(request, params) for request in requests))

    def generate(self, requests: Sequence[Request], *, evaluation: bool = False) -> list[Group]:
        """Does as `serve` in training or in an evaluation, for a caller that has no event loop."""
        return asyncio.run(self.serve(requests, SamplingParams.of(self._config, evaluation=evaluation)))

    async def turn(self, request: Request, params: SamplingParams, turn: Turn) -> Group:
        """Does as `TurnEngine.turn`."""
        episode = cast(EpisodeId, turn.episode)
        if episode[0] in self._ended_units:
            raise asyncio.CancelledError  # nobody waits for it, and the next weights may be loading
        task = asyncio.ensure_future(self._turn(request, params, turn))
        running = self._turns[episode[0]].setdefault(episode, set())
        running.add(task)
        try:
            return await task
        finally:
            running.remove(task)

    def forget(self, episode: EpisodeId) -> None:
        """Frees the cache of an episode that has ended."""
        self.engine.forget(episode)

    async def end_unit(self, unit: str) -> None:
        """Drops the turns and the cache that a work unit has left, as when its agents hung up or their worker died."""
        self._ended_units.append(unit)
        episodes = self._turns.pop(unit, {})
        await cancel(*(task for running in episodes.values() for task in running))
        for episode in episodes:
            self.forget(episode)

    def decode(self, request: Request, group: Group) -> Pixels | None:
        """Returns the pixels of a group for `request`, or None if it has none."""
        return self._decode_pixels(request, group) if self._decode_pixels else group.pixels

    def sleep(self) -> None:
        """Frees its GPU memory for colocated roles, until `wake`."""
        self.engine.sleep()
        self._offloaded = Offloaded(self._decode_pixels)

    def wake(self) -> None:
        """Moves the engine and the codec back to the GPU."""
        self.engine.wake()
        self._offloaded.reload()

    async def _turn(self, request: Request, params: SamplingParams, turn: Turn) -> Group:
        if not self._open_turns and (self._gathering is None or self._gathering.done()):
            self._gathering = asyncio.ensure_future(self._gather_turns())
        self._open_turns += 1
        try:
            if self._gathering and not self._gathering.done():
                await asyncio.shield(self._gathering)
            return await self._sample(request, params, turn)
        finally:
            self._open_turns -= 1

    async def _gather_turns(self) -> None:
        """Keeps an idle engine waiting while turns are arriving. Each would otherwise be prefilled in a pass alone."""
        for _ in range(_MOST_LULLS):
            arrived = self._open_turns
            await asyncio.sleep(_LULL_SECONDS)
            if self._open_turns == arrived:
                return

    async def _group(self, request: Request, params: SamplingParams) -> Group:
        file = GroupFile[Group](request.journal_file)
        group = file.earlier.get(0)
        if group is None:
            group = await self._sample(request, params)
            await file.add(0, group)
        return file.stamped(replace(group, pixels=self.decode(request, group)))

    async def _sample(self, request: Request, params: SamplingParams, turn: Turn | None = None) -> Group:
        return replace(await self.engine.generate(request, params, turn), exact_logprobs=self.engine.exact_logprobs)
