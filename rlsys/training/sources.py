"""Where the loop's batches come from: the interface, and the source for a fixed schedule."""

import asyncio
from typing import Any, Protocol

from rlsys.cluster.remote import for_step
from rlsys.cluster.schedule import Schedule
from rlsys.cluster.weight_sync import Published, WeightSync
from rlsys.cluster.workers import Workers
from rlsys.config.schema import Config
from rlsys.training.collection import Collector
from rlsys.training.failures import Tally, account_for_failures
from rlsys.training.generation import work_units
from rlsys.trajectory import EXAMPLES, Batch
from rlsys.utils.timing import Stopwatch
from rlsys.utils.waiting import cancel, together

DriverState = dict[str, Any]  # the section `driver` of a checkpoint: plain JSON, under a key for each of its owners


class BatchSource(Protocol):
    """Makes the batches of a run. For each step the loop calls `publish`, and then `take`."""

    def restore(self, step: int, state: DriverState) -> None:
        """Goes to the checkpoint of `step`, which holds this `state`, or with an empty one to a run's first step."""

    def state(self) -> DriverState:
        """Returns what a checkpoint must hold, between `publish` and `take`, beside its step."""

    async def publish(self, version: int) -> None:
        """Takes the learners' new `version` of the weights, and lets go of those that it no longer needs."""

    async def take(self, batch: int) -> Batch:
        """Returns the batch with that number, which is the version that will train it."""

    async def evaluated_weights(self, version: int) -> Published | None:
        """Returns the published `version` for an evaluation, or None if the engines take it anyway."""

    async def close(self) -> None:
        """Stops waiting for the work in flight."""


class ScheduledBatches:
    """The `BatchSource` in which the `schedule` names each batch's version, and the data's order its prompts."""

    def __init__(
        self, config: Config, schedule: Schedule, workers: Workers, collector: Collector, weights: WeightSync
    ) -> None:
        self._config = config
        self._schedule = schedule
        self._workers = workers
        self._collector = collector
        self._weights = weights
        self._in_flight: dict[int, asyncio.Task[Batch]] = {}

    def restore(self, step: int, state: DriverState) -> None:
        """Does nothing, since all follows from the step."""

    def state(self) -> DriverState:
        return {}

    async def publish(self, version: int) -> None:
        await self._weights.keep_only(self._schedule.needed(version))

    async def take(self, batch: int) -> Batch:
        """Also starts every later batch that the schedule lets run beside this one."""
        if self._schedule.supervised:
            return await self._collector.demonstrate(batch)
        for number in self._schedule.startable(batch, self._config.run.steps):
            if number not in self._in_flight:
                weights = await self._weights.publish(self._schedule.version(number))
                with for_step(number + 1):
                    self._in_flight[number] = asyncio.create_task(self._collect(number, weights))
        return await self._in_flight.pop(batch)

    async def evaluated_weights(self, version: int) -> Published:
        return await self._weights.publish(version)

    async def close(self) -> None:
        await cancel(*self._in_flight.values())

    async def _collect(self, batch: int, weights: Published) -> Batch:
        config = self._config
        collector = self._collector
        watch = Stopwatch()
        size = config.data.prompts_per_step
        places = range(batch * size, (batch + 1) * size)
        shown = places[:EXAMPLES] if config.run.shows_examples(batch + 1) else ()
        units = (
            places[slots.start : slots.stop] for slots in work_units(config, self._workers, size, collector.params)
        )
        parts = await together(*(collector.collect(unit, weights, watch, shown.__contains__) for unit in units))
        collected = [part for of_unit in parts for part in of_unit]
        tallies = [Tally.of([part.group, *part.replaced]) for part in collected]
        account_for_failures(config, self._workers.monitor, tallies, f"step {batch + 1}")
        return await collector.batch(batch, collected, weights.version, watch.seconds)
