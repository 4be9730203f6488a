"""Merging the requests that wait for a busy service into one call."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from typing import Generic, TypeVar

T = TypeVar("T")
R = TypeVar("R")


class Merger(Generic[T, R]):
    """Hands items to `process`, up to `size` at a time. An item waits only while `most_calls()` are in flight."""

    def __init__(
        self, process: Callable[[Sequence[T]], Awaitable[Sequence[R]]], size: int, most_calls: Callable[[], int]
    ) -> None:
        self._process = process
        self._size = size
        self._most_calls = most_calls
        self._waiting = deque[tuple[T, asyncio.Future[R]]]()
        self._tasks: set[asyncio.Task[None]] = set()
        self._callers = 0

    async def result(self, item: T) -> R:
        """Returns what `process` gives for the item, or raises the error of the call that had it."""
        outcome: asyncio.Future[R] = asyncio.get_running_loop().create_future()
        self._waiting.append((item, outcome))
        if len(self._tasks) < self._most_calls():
            self._tasks.add(asyncio.create_task(self._work()))
        self._callers += 1
        try:
            return await outcome
        finally:
            self._callers -= 1
            if not self._callers:  # any call that is left is for callers who were cancelled
                self._waiting.clear()
                while self._tasks:
                    self._tasks.pop().cancel()

    async def _work(self) -> None:
        while self._waiting:
            taken = [self._waiting.popleft() for _ in range(min(self._size, len(self._waiting)))]
            try:
                results = await self._process([item for item, _ in taken])
            except Exception as error:
                for _, outcome in taken:
                    if not outcome.done():
                        outcome.set_exception(error)
            else:
                for (_, outcome), result in zip(taken, results, strict=True):
                    if not outcome.done():
                        outcome.set_result(result)
        self._tasks -= {asyncio.current_task()}
