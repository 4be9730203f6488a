"""What makes an engine a server: callers await their results, while one task steps the model for all of them."""

import asyncio
from collections.abc import Callable, Hashable, Mapping
from typing import Generic, TypeVar

K = TypeVar("K", bound=Hashable)
T = TypeVar("T")


class Server(Generic[K, T]):
    """Calls `step` for as long as anyone waits, and lets other tasks run between two calls.

    Tasks that are started together all join before the next step, in their order. So what shares a step depends on
    the clock only where a caller does.
    """

    def __init__(self, step: Callable[[], Mapping[K, T | Exception]], abort: Callable[[K], None]) -> None:
        """`step` returns by key the outcomes of the requests that it has finished. If it raises, all requests fail.

        `abort` takes out a request that is unfinished, because of that or because its caller was cancelled.
        """
        self._step = step
        self._abort = abort
        self._waiting: dict[K, asyncio.Future[T]] = {}
        self._task: asyncio.Task[None] | None = None

    async def result(self, key: K) -> T:
        """Returns the outcome of a request that the engine has just queued, or raises it."""
        future = self._waiting[key] = asyncio.get_running_loop().create_future()
        if self._task is None or self._task.done():
            self._task = asyncio.create_task(self._serve())
        try:
            return await future
        finally:
            if self._waiting.pop(key, None):
                self._abort(key)

    def interrupt(self, outcome_so_far: Callable[[K], T]) -> None:
        """Aborts all requests, and gives each caller what has come of its own so far."""
        outcomes = {key: outcome_so_far(key) for key in self._waiting}
        for key in outcomes:
            self._abort(key)
        self._answer(outcomes)

    async def _serve(self) -> None:
        while self._waiting:
            outcomes: Mapping[K, T | Exception]
            try:
                outcomes = self._step()
            except Exception as error:
                for future in self._waiting.values():
                    if not future.done():
                        future.set_exception(error)
                outcomes = {}
            self._answer(outcomes)
            await asyncio.sleep(0)

    def _answer(self, outcomes: Mapping[K, T | Exception]) -> None:
        for key, outcome in outcomes.items():
            future = self._waiting.pop(key)
            if future.done():
                continue
            if isinstance(outcome, Exception):
                future.set_exception(outcome)
            else:
                future.set_result(outcome)
