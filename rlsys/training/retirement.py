"""`data.retire_after`: prompts that the model always or never solves give way to others of their source."""

from collections import Counter
from typing import Any

from rlsys.config.schema import Config
from rlsys.trajectory import Batch
from rlsys.utils.seeding import Stream, stream_seed

_RANDOM_TRIES = 32  # for a substitute, before all the rows of its source are looked through


class Retirement:
    """Counts each row's ties in a row, batch by batch as they are trained.

    A row is retired from the first place that cannot have been drawn yet, so that timing plays no part.
    """

    def __init__(self, config: Config) -> None:
        self._config = config
        self._ties = Counter[int]()  # by row
        self._retired: dict[int, int] = {}  # by row, the first place that no longer takes it

    def restore(self, state: dict[str, Any]) -> None:
        """Takes the driver's state from a checkpoint."""
        stored = state.get("retirement", {})
        self._ties = Counter(dict(stored.get("ties", ())))
        self._retired = dict(stored.get("retired", ()))

    def state(self) -> dict[str, Any]:
        """Returns its part of the driver's state."""
        stored = {"ties": list(map(list, self._ties.items())), "retired": list(map(list, self._retired.items()))}
        return {"retirement": stored} if self._config.data.retire_after else {}

    def record(self, number: int, batch: Batch) -> dict[str, int]:
        """Takes the batch with that `number`, before its successor's weights are published. Returns its metrics."""
        config = self._config
        if not config.data.retire_after:
            return {}
        first_undrawn = (number + config.sync.offset + 1) * config.data.prompts_per_step
        for group in (*batch.replaced, *batch.groups):
            row = group.prompt.row
            assert row is not None
            if row in self._retired or sum(reward is not None for reward in group.trained) < 2:
                continue
            self._ties[row] += 1
            if not group.tied:
                del self._ties[row]
            elif self._ties[row] == config.data.retire_after:
                del self._ties[row]
                self._retired[row] = first_undrawn
        return {"data/retired": len(self._retired)}

    def active_row(self, row: int, source: range, place: int, attempt: int) -> int:
        """Returns `row`, or for a retired one another of its `source`. Where all of those are retired, it stays."""

        def is_active(candidate: int) -> bool:
            return self._retired.get(candidate, place + 1) > place

        def draw(number: int) -> int:
            return stream_seed(self._config.run.seed, Stream.SUBSTITUTE, place, attempt, number)

        if is_active(row):
            return row
        for number in range(_RANDOM_TRIES):
            if is_active(candidate := source[draw(number) % len(source)]):
                return candidate
        active = list(filter(is_active, source))
        return active[draw(_RANDOM_TRIES) % len(active)] if active else row
