"""Waiting for actors: what can be recovered from, and the other errors as users should see them."""

import asyncio
import re
from collections.abc import Awaitable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import Any, TypeVar

from ray import exceptions
from safetensors import SafetensorError

from rlsys.cluster.actors import EngineLost
from rlsys.cluster.roles import Role
from rlsys.errors import InputError, RunError, WrongBase

T = TypeVar("T")

_FAULT = re.compile("CUDA error|Executor failed|died unexpectedly")


class WorkerLost(Exception):
    """A worker died or hung. The message continues a sentence that starts with its name."""


class Hung(WorkerLost):
    """A worker did not answer within its time limit."""


class RestartFromCheckpoint(Exception):
    """Something is gone that only the last checkpoint brings back: a learner rank, or an object in the store."""


class LostTwice(RunError):
    """A call has cost two workers, and is given up."""


class NoPlace(RunError):
    """A worker has waited for `cluster.start_timeout` for a place, after its own was lost or as an added one."""


async def result(ref: Awaitable[T], role: Role[Any]) -> T:
    """Returns the value of an actor's call. An error that is ours loses Ray's wrapping; a bug keeps its traceback."""
    try:
        return await ref
    except exceptions.RayTaskError as error:
        if (known := _explain(error.cause, role)) is None:
            raise
        raise known from None
    except exceptions.RayError as error:
        raise _explain(error, role) or RunError(f"a {role.name} worker failed. Ray says:\n{error}") from None


def _explain(error: BaseException, role: Role[Any]) -> Exception | None:
    if isinstance(error, WrongBase):  # its replacement gets whole weights
        return WorkerLost(str(error))
    if isinstance(error, InputError | RunError | EngineLost):
        return error
    if isinstance(error, exceptions.OutOfMemoryError):
        return WorkerLost(f"was ended by Ray, as its node ran out of memory ({role.memory_advice})")
    if isinstance(error, exceptions.RayActorError | exceptions.NodeDiedError):
        return WorkerLost(f"died (if it ran out of memory, {role.memory_advice})")
    if isinstance(error, exceptions.ObjectLostError):
        return RestartFromCheckpoint("an object in Ray's store was lost with its node")
    if isinstance(error, exceptions.ActorUnschedulableError):
        return RestartFromCheckpoint(f"the node for a {role.name} worker is gone")
    if isinstance(error, exceptions.ObjectStoreFullError | exceptions.OutOfDiskError):
        return RunError(
            "Ray's object store is full; lower sync.offset or data.prompts_per_step, or give it more memory"
        )
    # Torch's allocator for main memory raises a plain RuntimeError.
    if type(error).__name__.endswith("MemoryError") or "can't allocate memory" in str(error):
        return RunError(f"a {role.name} worker ran out of memory; {role.memory_advice}. {str(error)[:300]}")
    if type(error).__name__ in ("AcceleratorError", "EngineDeadError") or _FAULT.search(str(error)):
        return WorkerLost(f"lost its GPU or a shard ({str(error)[:200]})")
    if isinstance(error, OSError | SafetensorError):
        return RunError(f"a {role.name} worker could not read or write a file: {error}")
    return None


async def within(seconds: float, work: Awaitable[T], late: Exception) -> T:
    """Returns the result of `work`, or raises `late` after `seconds`.

    Unlike `asyncio.wait_for`, it takes an answer that came in time while the driver was busy.
    """
    task = asyncio.ensure_future(work)
    try:
        for timeout in (seconds, 0.2):
            if (await asyncio.wait([task], timeout=timeout))[0]:
                return task.result()
        raise late
    finally:
        task.cancel()


def run_to_end(work: Coroutine[Any, Any, T]) -> T:
    """Runs `work` in a thread of its own: the caller's may have an event loop, as in a notebook, and takes signals."""
    loop = asyncio.new_event_loop()
    task = loop.create_task(work)
    with closing(loop), ThreadPoolExecutor(1) as executor:
        try:
            return executor.submit(loop.run_until_complete, task).result()
        finally:
            loop.call_soon_threadsafe(task.cancel)  # after an interrupt; the executor then waits for the clean-up
