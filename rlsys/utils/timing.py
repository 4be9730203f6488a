"""Wall time by phase."""

import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager


class Stopwatch:
    """Adds up wall time by phase. A phase runs while any task is in it, so concurrent work counts once."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = {}
        self._active_tasks: Counter[str] = Counter()
        self._started: dict[str, float] = {}

    def lap(self) -> dict[str, float]:
        """Returns the seconds by phase since the last lap, with those of the phases that are still running."""
        now = time.perf_counter()
        seconds = self.seconds
        self.seconds = {}
        for name, started in self._started.items():
            seconds[name] = seconds.get(name, 0.0) + now - started
            self._started[name] = now
        return seconds

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        """Counts the time spent in the block towards `seconds[name]`."""
        self._started.setdefault(name, time.perf_counter())
        self._active_tasks[name] += 1
        try:
            yield
        finally:
            self._active_tasks[name] -= 1
            if not self._active_tasks[name]:
                self.seconds[name] = self.seconds.get(name, 0.0) + time.perf_counter() - self._started.pop(name)
