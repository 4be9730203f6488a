"""Waiting for calls, which may be async, and may never return."""

import asyncio
import ctypes
import inspect
import sys
import threading
import traceback
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from concurrent.futures import Future, wait
from contextlib import asynccontextmanager, closing, suppress
from queue import SimpleQueue
from types import FrameType
from typing import Any, TypeVar

T = TypeVar("T")

_POLL_SECONDS = 0.25
_thread_state = threading.local()


class CallTimeout(Exception):
    """A user's function has run past its time limit."""


class Interrupted(BaseException):
    """Raised in a user's function that has to end. It is no Exception, so that a loop of retries lets it pass."""


class Abandoned(Exception):
    """`as_long_as` has cancelled its work."""


def awaited(result: Any) -> Any:
    """Returns a value as it is, or a coroutine's result. A DedicatedThread runs the coroutine on its own loop."""
    return getattr(_thread_state, "runner", asyncio).run(result) if inspect.iscoroutine(result) else result


async def together(*calls: Awaitable[T]) -> list[T]:
    """Returns the results of concurrent calls, as `asyncio.gather` does, but the first error cancels the others."""
    tasks = [asyncio.ensure_future(call) for call in calls]
    try:
        return await asyncio.gather(*tasks)
    finally:
        await cancel(*tasks)


async def to_their_ends(*calls: Awaitable[T]) -> list[T]:
    """Returns the results of concurrent calls. It raises the first one's error only after all have ended."""
    tasks = [asyncio.ensure_future(call) for call in calls]
    await asyncio.gather(*tasks, return_exceptions=True)
    return [task.result() for task in tasks]


async def as_long_as(condition: Callable[[], bool], work: Awaitable[T]) -> T:
    """Returns the result of `work`. Once `condition` no longer holds, it cancels that and raises Abandoned."""
    task = asyncio.ensure_future(work)
    try:
        while not (await asyncio.wait([task], timeout=_POLL_SECONDS))[0]:
            if not condition():
                raise Abandoned
        return task.result()
    finally:
        await cancel(task)


@asynccontextmanager
async def in_background(work: Coroutine[Any, Any, None]) -> AsyncIterator[None]:
    """Runs `work` beside the block, and cancels it at the block's end. If it has failed, its error is raised there."""
    task = asyncio.create_task(work)
    try:
        yield
    finally:
        await cancel(task)
    if not task.cancelled():
        task.result()


async def cancel(*tasks: asyncio.Future[Any]) -> None:
    """Cancels the tasks, and waits until they have ended."""
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


def in_thread(function: Callable[[], T]) -> Future[T]:
    """Calls `function` in a new thread, for which the process does not wait when it ends. Returns its outcome."""
    outcome = Future[T]()

    def call() -> None:
        try:
            outcome.set_result(function())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=call, daemon=True).start()
    return outcome


def call_within(seconds: float, function: Callable[[], T]) -> T:
    """Returns what `function` returns, or raises what it raises. After `seconds` it is left: raises CallTimeout."""
    outcome = in_thread(function)
    if not wait([outcome], seconds).done:
        raise CallTimeout(f"did not return within {seconds:g} s")
    return outcome.result()


class DedicatedThread:
    """One thread and one event loop for a series of calls, since a connection is bound to those that opened it.

    Unlike an executor's, the thread can be abandoned if a call hangs.
    """

    def __init__(self) -> None:
        self._calls = SimpleQueue[Callable[[], None] | None]()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._thread = threading.Thread(target=self._work, daemon=True)
        self._thread.start()

    def start(self, call: Callable[[], None]) -> None:
        """Queues a call to run on the thread, and returns at once."""
        self._calls.put(call)

    def close(self) -> None:
        """Lets the thread end after the calls that are queued. It does not wait for them."""
        self._calls.put(None)

    def frames(self) -> list[FrameType]:
        """Returns where the thread is, the outermost call first, and then where each of its asyncio tasks waits."""
        innermost = sys._current_frames().get(self._thread.ident or 0)
        frames = [frame for frame, _ in traceback.walk_stack(innermost)][::-1] if innermost else []
        for task in asyncio.all_tasks(self._loop) if self._loop else ():
            coroutine: Any = task.get_coro()
            while frame := getattr(coroutine, "cr_frame", None):
                frames.append(frame)
                coroutine = coroutine.cr_await
        return frames

    def cancel_tasks(self) -> None:
        """Cancels the asyncio tasks of the call that is running, if it has any."""
        if (loop := self._loop) and loop.is_running():
            for task in asyncio.all_tasks(loop):
                loop.call_soon_threadsafe(task.cancel)

    def interrupt(self) -> None:
        """Raises Interrupted in the thread, as soon as that runs Python code again."""
        ctypes.pythonapi.PyThreadState_SetAsyncExc(
            ctypes.c_ulong(self._thread.ident or 0), ctypes.py_object(Interrupted)
        )

    def _new_loop(self) -> asyncio.AbstractEventLoop:
        self._loop = asyncio.new_event_loop()
        asyncio.set_event_loop(self._loop)
        return self._loop

    def _work(self) -> None:
        # The runner opens its loop when it is first used.
        with closing(asyncio.Runner(loop_factory=self._new_loop)) as _thread_state.runner:
            while True:
                with suppress(Interrupted):  # which may come just after the call that it was meant for
                    for call in iter(self._calls.get, None):
                        call()
                    return
