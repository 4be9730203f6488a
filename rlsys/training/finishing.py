"""When a run finishes before `run.steps`: by `run.early_stop`, or because a callback says so."""

import asyncio
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from rlsys.config.run import EarlyStopConfig
from rlsys.runs.best import is_lower_better, require_evaluated

Callback = Callable[[dict[str, Any]], object]  # takes a row of metrics.jsonl; a true result finishes the run


class EarlyFinish:
    """Follows a run's rows of metrics. `reason` says in words why it is to finish, once it is."""

    def __init__(
        self, settings: EarlyStopConfig, logged: Iterable[Mapping[str, Any]], callbacks: Sequence[Callback] = ()
    ) -> None:
        """Of the rows that are `logged` already only the last can finish the run, so that new settings let it go on."""
        self._settings = settings
        self._callbacks = callbacks
        is_lower = settings.lower_is_better
        self._sign = -1 if (is_lower_better(str(settings.metric)) if is_lower is None else is_lower) else 1
        self._best: float | None = None
        self._since_best = 0
        self.reason: str | None = None
        for row in logged:
            self.reason = self._follow(row)

    async def see(self, row: Mapping[str, Any]) -> None:
        """Takes a new row, and shows it to the callbacks. Raises what one of those does."""
        if self._settings.metric:
            require_evaluated("run.early_stop.metric", self._settings.metric, row)
        self.reason = self._follow(row)
        for callback in self._callbacks:
            if await asyncio.to_thread(callback, dict(row)):
                self.reason = "a callback has asked for it"

    async def see_start(self, row: Mapping[str, Any]) -> None:
        """Takes the row of the starting model. It cannot finish the run, which trains at least one step."""
        await self.see(row)
        self.reason = None

    def _follow(self, row: Mapping[str, Any]) -> str | None:
        settings = self._settings
        value = row.get(str(settings.metric))
        if value is None or math.isnan(value):
            return None
        self._since_best += 1
        if self._best is None or self._sign * value > self._sign * self._best:
            self._best = value
            self._since_best = 0
        if settings.target is not None and self._sign * value >= self._sign * settings.target:
            return f"{settings.metric} has reached {value:.4g}"
        if settings.patience and self._since_best >= settings.patience:
            return f"{settings.metric} has not beaten {self._best:.4g} in {self._since_best} more values"
        return None
