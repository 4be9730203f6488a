"""Calling actors: errors as users should see them, and work going to whichever worker is free."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Coroutine, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, closing
from typing import Any, TypeVar

import ray
from ray.exceptions import RayActorError, RayError, RayTaskError
from safetensors import SafetensorError

from rlsys.errors import InputError, RunError

T = TypeVar("T")


async def result(ref: Awaitable[Any], role: str) -> Any:
    """The value of a call to an actor. An error that is ours loses Ray's wrapping; a bug keeps its traceback."""
    try:
        return await ref
    except RayTaskError as error:
        if isinstance(error.cause, InputError | RunError):
            raise error.cause from None
        if isinstance(error.cause, OSError | SafetensorError):
            raise RunError(f"a {role} worker could not read or write a file: {error.cause}") from None
        raise
    except RayError as error:
        what = "died" if isinstance(error, RayActorError) else "failed"
        raise RunError(
            f"a {role} worker {what}. The same command resumes from the last checkpoint. Ray says:\n{error}"
        ) from None


class Pool:
    """The workers of one role."""

    def __init__(self, role: str, actors: Sequence[Any]) -> None:
        self.role, self.actors = role, list(actors)
        self._idle: asyncio.Queue[Any] = asyncio.Queue()
        for actor in actors:
            self._idle.put_nowait(actor)

    @asynccontextmanager
    async def worker(self) -> AsyncIterator[Any]:
        """Lends the next free actor, first come first served."""
        actor = await self._idle.get()
        try:
            yield actor
        finally:
            self._idle.put_nowait(actor)

    async def produce(self, method: str, objects: int, *args: Any) -> tuple[Any, list[ray.ObjectRef]]:
        """Calls a method that returns a summary and then `objects` values. Only the summary comes to the driver."""
        async with self.worker() as actor:
            summary, *refs = getattr(actor, method).options(num_returns=1 + objects).remote(*args)
            return await result(summary, self.role), refs

    async def on_all(self, method: str, *args: Any) -> list[Any]:
        return await together(*(result(getattr(actor, method).remote(*args), self.role) for actor in self.actors))


async def together(*calls: Awaitable[Any]) -> list[Any]:
    """Like `asyncio.gather`, but the first error ends the other calls too."""
    tasks = [asyncio.ensure_future(call) for call in calls]
    try:
        return await asyncio.gather(*tasks)
    finally:
        await cancel(*tasks)


async def cancel(*tasks: asyncio.Future[Any]) -> None:
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


def run_to_end(work: Coroutine[Any, Any, T]) -> T:
    """Runs `work` in a thread of its own: the caller's may have an event loop, as in a notebook, and takes signals."""
    loop = asyncio.new_event_loop()
    task = loop.create_task(work)
    with closing(loop), ThreadPoolExecutor(1) as executor:
        try:
            return executor.submit(loop.run_until_complete, task).result()
        finally:
            loop.call_soon_threadsafe(task.cancel)  # after an interrupt; the executor then waits for the clean-up
