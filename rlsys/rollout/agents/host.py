"""Running one episode's user code on a thread of its own, so that nothing it does holds up another episode."""

import asyncio
import math
import subprocess
import sys
import time
import traceback
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Any, Self

import psutil

from rlsys.rollout.agents.programs import EpisodeFailed, Program
from rlsys.trajectory import Failure
from rlsys.utils.functions import explain_exception, traceback_text
from rlsys.utils.waiting import DedicatedThread

CLOSE_SECONDS = 30.0
_GRACE_SECONDS = 1.0  # for each of the two ways of interrupting a step


class Host:
    """Starts a program when it is entered. On leaving, it interrupts a step that still runs, and closes the program.

    Whatever the program raises comes out as EpisodeFailed.
    """

    def __init__(self, program: Program, start_seconds: float) -> None:
        self._program = program
        self._start_seconds = start_seconds
        self._began = time.monotonic()
        self._thread = DedicatedThread()
        self._running = Future[Any]()  # the newest call on the thread

    async def __aenter__(self) -> Self:
        try:
            self._running = _submit(self._thread, self._program.start)
            if not await self.wait(self._start_seconds):
                raise self.overdue(f"did not start within {self._start_seconds:g} s (cluster.start_timeout)")
            self.result()
        except BaseException:
            await self._close_despite_cancellation()
            raise
        return self

    async def __aexit__(self, raised: type[BaseException] | None, *_: object) -> None:
        has_ended_well = raised is None and self._running.done()
        failed = await self._close_despite_cancellation()
        if failed and has_ended_well:
            raise failed
        if failed:  # the episode's first outcome stands, or hanging an environment would escape its penalty
            print(f"warning: closing an episode's environment {failed.failure.cause}", file=sys.stderr)

    def step(self, message: Any) -> None:
        """Begins a step of the program."""
        self._running = _submit(self._thread, partial(self._program.step, message))

    async def wait(self, seconds: float) -> bool:
        """Waits up to `seconds` for the step, and returns whether it has ended."""
        return await _ends_within(self._running, seconds)

    def result(self) -> tuple[Any, float]:
        """Returns what the step that has ended gave, and the seconds that it took."""
        outcome, seconds = self._running.result()
        if isinstance(outcome, EpisodeFailed):
            raise outcome
        return outcome, seconds

    def overdue(self, cause: str) -> EpisodeFailed:
        """Returns the failure of a step that is out of time, with the place at which it waits as its traceback."""
        stack = traceback.StackSummary.extract((frame, frame.f_lineno) for frame in self._thread.frames())
        return EpisodeFailed(Failure(cause, cause, traceback_text(["It was at:\n", *stack.format()])))

    async def _close_despite_cancellation(self) -> EpisodeFailed | None:
        closing = asyncio.ensure_future(self._close())
        try:
            return await asyncio.shield(closing)
        finally:
            await asyncio.wait([closing])

    async def _close(self) -> EpisodeFailed | None:
        """Returns the failure of closing, if any."""
        if not self._running.done() and self._program.is_interruptible():
            await self._interrupt()
        if not self._running.done():
            self._thread.close()  # it is left behind, in a call that Python cannot interrupt
            self._thread = DedicatedThread()
        self._running = _submit(self._thread, self._program.close)
        try:
            if not await self.wait(CLOSE_SECONDS):
                return self.overdue(f"did not close within {CLOSE_SECONDS:g} s")
            outcome, _ = self._running.result()
            return outcome
        finally:
            self._thread.close()

    async def _interrupt(self) -> None:
        """Cancels the step's tasks, or else raises an exception in it, and ends the child processes that it holds."""
        held = (value for frame in self._thread.frames() for value in list(frame.f_locals.values()))
        children = [value for value in held if isinstance(value, subprocess.Popen | asyncio.subprocess.Process)]
        self._thread.cancel_tasks()
        if not await self.wait(_GRACE_SECONDS):
            self._thread.interrupt()
        for child in children:
            # An older one may be a server that all episodes share.
            if child.returncode is None and _age(child.pid) < time.monotonic() - self._began + _GRACE_SECONDS:
                kill_with_children(child.pid)
                if isinstance(child, subprocess.Popen):  # asyncio reaps its own
                    await _reap(child)
        await self.wait(_GRACE_SECONDS)


async def _reap(child: subprocess.Popen[Any]) -> None:
    """Collects the exit status of a killed child. The interrupted step never will, which would leave a zombie."""
    deadline = time.monotonic() + _GRACE_SECONDS
    while child.poll() is None and time.monotonic() < deadline:
        await asyncio.sleep(0.01)


def _age(pid: int) -> float:
    """Returns the seconds for which a process has run, or infinity if it is gone."""
    try:
        return time.time() - psutil.Process(pid).create_time()
    except psutil.NoSuchProcess:
        return math.inf


def kill_with_children(pid: int) -> None:
    """Ends a child process, and all that it has started."""
    with suppress(psutil.NoSuchProcess):
        parent = psutil.Process(pid)
        for process in (*parent.children(recursive=True), parent):
            with suppress(psutil.NoSuchProcess):
                process.kill()


def _submit(thread: DedicatedThread, call: Callable[[], Any]) -> Future[tuple[Any, float]]:
    """Returns the future of a call's result, or else its EpisodeFailed, and of the seconds that it took."""
    future = Future[tuple[Any, float]]()
    future.set_running_or_notify_cancel()  # a thread cannot be called back

    def run() -> None:
        began = time.monotonic()
        try:
            outcome = call()
        except EpisodeFailed as failed:
            outcome = failed
        except BaseException as error:
            outcome = EpisodeFailed(Failure(*explain_exception(error)))
        future.set_result((outcome, time.monotonic() - began))

    thread.start(run)
    return future


async def _ends_within(future: Future[Any], seconds: float) -> bool:
    with suppress(TimeoutError):
        await asyncio.wait_for(asyncio.wrap_future(future), seconds)
    return future.done()
