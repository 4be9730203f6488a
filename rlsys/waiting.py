"""Calling users' environments and tools, which may be async, and may never return."""

import asyncio
import inspect
import threading
from collections.abc import Callable
from contextlib import closing
from queue import SimpleQueue
from typing import Any

_own = threading.local()


def awaited(result: Any) -> Any:
    """Runs a coroutine to its end; in an OwnThread, on that thread's loop."""
    return getattr(_own, "runner", asyncio).run(result) if inspect.iscoroutine(result) else result


class OwnThread:
    """One thread and one event loop for a series of calls, since a connection is bound to those that opened it.

    Unlike an executor's, the thread can be left behind.
    """

    def __init__(self) -> None:
        self._calls = SimpleQueue[Callable[[], None] | None]()
        threading.Thread(target=self._work, daemon=True).start()

    def start(self, call: Callable[[], None]) -> None:
        self._calls.put(call)

    def close(self) -> None:
        self._calls.put(None)

    def _work(self) -> None:
        with closing(asyncio.Runner()) as _own.runner:  # which opens its loop when it is first used
            for call in iter(self._calls.get, None):
                call()
