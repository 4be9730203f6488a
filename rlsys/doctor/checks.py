"""Checks and their results, and the process in which they run, so that a crash or a hang ends only one.

A check's function returns what it found, or raises: `Skipped`, `Failure`, or any other exception, which fails it too.
"""

import faulthandler
import os
import pkgutil
import signal
import tempfile
import threading
import traceback
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any, Literal

from rlsys.cluster.local.tether import tethered
from rlsys.config.secrets import credentials_in_environment, credentials_in_urls, hiding_secrets
from rlsys.utils.processes import python_command
from rlsys.utils.redaction import redact

_TRACE_LINES = 12
_TOO_SLOW = "it did not end within {:g} s (--timeout)"


class Skipped(Exception):
    """The check does not apply. The message says why."""


class Failure(Exception):
    """A fault that a check has found. A `remedy` takes the place of the check's general one."""

    def __init__(self, cause: str, remedy: str = "") -> None:
        super().__init__(cause)
        self.remedy = remedy


@dataclass(frozen=True)
class Check:
    """A call that a `CheckProcess` can run, with the remedy to show if it fails."""

    name: str
    function: str  # as `module:name`, so that a library which does not import fails only the checks that need it
    remedy: str
    arguments: dict[str, Any] = field(default_factory=dict)
    skip_because: str = ""


@dataclass(frozen=True)
class Result:
    """The outcome of a check, as the report shows it."""

    name: str
    status: Literal["pass", "FAIL", "skip"]
    finding: Any  # what the function returned, the cause of the failure, or the reason for the skip
    remedy: str = ""
    trace: str = ""


def attempt(name: str, remedy: str, function: Callable[[], Any]) -> Result:
    """Calls a check's function in this process, and returns what it returned or raised as a Result."""
    try:
        return Result(name, "pass", function())
    except Skipped as reason:
        return Result(name, "skip", str(reason))
    except Failure as failure:
        return _failed(name, str(failure), failure.remedy or remedy)
    except Exception as error:
        return _failed(name, f"{type(error).__name__}: {error}", remedy, traceback.format_exc())


class _Alarm(BaseException):
    """The time is up. It is no Exception, which Ray's loops of retries would catch."""


def attempt_within(seconds: float, name: str, remedy: str, function: Callable[[], Any]) -> Result:
    """Returns what `attempt` does, or a failure after `seconds`, for a check that must stay in this process.

    Unlike `call_within`, it stops the call: a thread that was left could go on to join Ray after the cleanup.
    """

    def ring(*_: object) -> None:
        raise _Alarm

    handler = signal.signal(signal.SIGALRM, ring)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        return attempt(name, remedy, function)
    except _Alarm:
        return _failed(name, _TOO_SLOW.format(seconds), remedy, traceback.format_exc())
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, handler)


def _failed(name: str, cause: str, remedy: str, trace: str = "") -> Result:
    """Returns a failure with the end of `trace`, and without the secrets of this machine or of any URL."""
    with hiding_secrets(credentials_in_environment() | credentials_in_urls(f"{cause}\n{trace}")):
        cause, remedy, trace = redact([cause, remedy, trace])
    cause_lines = cause.strip().splitlines()[:_TRACE_LINES]
    return Result(name, "FAIL", "\n".join(cause_lines), remedy, "\n".join(trace.splitlines()[-_TRACE_LINES:]))


class CheckProcess:
    """Runs checks one by one in a child process, so that they share their imports. A lost child is replaced."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._child: ExitStack | None = None

    def run(self, check: Check) -> Result:
        """Returns the result of `check`, which is a failure if the child dies or outlasts the timeout."""
        if check.skip_because:
            return Result(check.name, "skip", check.skip_because)
        if self._child is None:
            self._start()
        self._output.seek(0)
        self._output.truncate()
        try:
            self._pipe.send(check)
            if self._pipe.poll(self._timeout):
                return self._pipe.recv()
            cause = _TOO_SLOW.format(self._timeout)
            self._process.send_signal(signal.SIGUSR1)
            self._pipe.poll(2)  # it prints its stack, and ends
        except (EOFError, ConnectionError):
            status = self._process.wait()
            cause = "its process died: " + (f"{signal.strsignal(-status)}" if status < 0 else f"exit status {status}")
        self._output.seek(0)
        output = self._output.read().decode(errors="replace")
        self.close()
        # A crash prints its stack with the innermost call first.
        _, is_stack, stack = output.rpartition("(most recent call first):\n")
        frames = [line for line in reversed(stack.splitlines()) if line.startswith("  File ")]
        return _failed(check.name, cause, check.remedy, "\n".join(frames) if is_stack else output)

    def close(self) -> None:
        """Kills the child and its process group. The next check starts a new child."""
        if self._child is not None:
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._child.close()
            self._child = None

    def _start(self) -> None:
        self._child = child = ExitStack()
        self._pipe, child_end = Pipe()
        child.callback(self._pipe.close)
        self._output = child.enter_context(tempfile.TemporaryFile("a+b", buffering=0))  # noqa: SIM115
        command = python_command(serve, child_end.fileno())
        with child_end:
            streams = {"stdout": self._output, "stderr": self._output, "pass_fds": [child_end.fileno()]}
            self._process = child.enter_context(tethered(command, **streams))


def serve(descriptor: int) -> None:
    """Runs the checks that a `CheckProcess` sends on the pipe `descriptor`. Ends with its parent, even mid-check."""

    def end_with_parent() -> None:
        os.read(0, 1)
        os.killpg(0, signal.SIGKILL)

    threading.Thread(target=end_with_parent, daemon=True).start()
    faulthandler.enable(all_threads=False)
    faulthandler.register(signal.SIGUSR1, all_threads=False, chain=True)
    os.set_inheritable(descriptor, False)
    pipe = Connection(descriptor)
    while True:
        pipe.send(_run_here(pipe.recv()))


def _run_here(check: Check) -> Result:
    return attempt(check.name, check.remedy, lambda: pkgutil.resolve_name(check.function)(**check.arguments))
