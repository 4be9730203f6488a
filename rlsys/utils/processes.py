"""Calling functions in child processes."""

import atexit
import os
import pkgutil
import resource
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import psutil

from rlsys.utils.blas import ONE_THREAD
from rlsys.utils.functions import extend_import_path

MEMORY_BYTES = 1 << 30  # that one call of a LimitedFunction may add to its process, on Linux


def python_command(function: Callable[..., object], argument: int | str) -> list[str]:
    """Returns the command that calls one of rlsys's functions in a new interpreter.

    That imports this copy of rlsys, which need not be an installed one, and nothing from the working folder.
    """
    home = str(Path(__file__).parents[2])
    # The folder then goes last: it may hold libraries that rlsys needs, but must not shadow others.
    import_rlsys = f"import sys; sys.path.insert(0, {home!r}); import rlsys; sys.path.append(sys.path.pop(0))"
    call = f"from {function.__module__} import {function.__name__}; {function.__name__}({argument!r})"
    return [sys.executable, "-P", "-c", f"{import_rlsys}; {call}"]


def describe_exit(status: int) -> str:
    """Returns how a process with this exit status ended, as `signal 9` or `status 1`."""
    return f"signal {-status}" if status < 0 else f"status {status}"


class LimitExceeded(Exception):
    """A call has used up its CPU time or its memory."""


class LimitedFunction:
    """The function `module:name`, run in a child process that is ended when a call takes too much CPU time or memory.

    No limit within a process is as sure: C code does not heed it, and a finaliser swallows its exception. The child
    starts at the first call, and takes one call at a time. A call may be made twice, so it must have no side effects.
    """

    def __init__(self, name: str) -> None:
        self._name = name
        self._calling = threading.Lock()
        self._starting = threading.Lock()
        self._child: tuple[subprocess.Popen[bytes], Connection] | None = None
        atexit.register(self.close)
        # A fork during a start would keep the child's ends of the pipes open, and so hide that it has started or died.
        os.register_at_fork(
            before=self._starting.acquire, after_in_parent=self._starting.release, after_in_child=self._forget_child
        )

    def call(self, cpu_seconds: float, *arguments: Any) -> Any:
        """Returns the function's result. Raises LimitExceeded, or RuntimeError if the function or its process fails."""
        with self._calling:
            for _ in range(2):  # a child may be killed through no fault of this call
                try:
                    return self._call_once(cpu_seconds, arguments)
                except _ChildEnded as ended:
                    (status,) = ended.args
                if status == -signal.SIGPROF:
                    raise LimitExceeded
        if status == 0:  # the true status is lost where SIGCHLD is ignored, as by a Ray that reaps orphans
            raise LimitExceeded
        raise RuntimeError(f"the process of {self._name} ended with {describe_exit(status)}")

    def close(self) -> None:
        """Ends the child. The next call starts another."""
        if self._child is not None:
            process, connection = self._child
            self._child = None
            process.kill()
            process.wait()
            connection.close()

    def _call_once(self, cpu_seconds: float, arguments: tuple[Any, ...]) -> Any:
        try:
            if self._child is None:
                with self._starting:
                    self._start_child()
                self._ask((sys.path, self._name))
            return self._ask((cpu_seconds, arguments))
        except BaseException:
            self.close()  # also after Ctrl-C, or the next call would get this one's answer
            raise

    def _start_child(self) -> None:
        connection, child_end = Pipe()
        with child_end:
            process = subprocess.Popen(
                python_command(_serve, child_end.fileno()),
                stdin=subprocess.DEVNULL,
                pass_fds=[child_end.fileno()],
                env=os.environ | ONE_THREAD,  # BLAS takes memory for each core, when a call first imports numpy
                start_new_session=True,  # Ctrl-C is for the parent, which may want to finish its work
            )
        self._child = process, connection

    def _ask(self, message: Any) -> Any:
        assert self._child is not None
        process, connection = self._child
        try:
            connection.send(message)
            result, error = connection.recv()
        except (EOFError, ConnectionError):
            raise _ChildEnded(process.wait()) from None
        if error:
            raise RuntimeError(f"{self._name} raised {error}")
        return result

    def _forget_child(self) -> None:
        """Runs in a fork, which would otherwise take answers that are meant for its parent."""
        self._starting.release()
        self._calling = threading.Lock()
        if self._child is not None:
            self._child[1].close()
            self._child = None


class _ChildEnded(Exception):
    """The child has ended without an answer. The argument is its exit status."""


def _serve(descriptor: int) -> None:
    """Runs in the child: imports the function, and answers calls until the parent hangs up, or until one fails."""
    with Connection(descriptor) as connection, suppress(EOFError, ConnectionError):
        search_path, name = connection.recv()
        extend_import_path(*search_path)
        try:
            function = pkgutil.resolve_name(name)
            connection.send((None, None))
            while True:
                cpu_seconds, arguments = connection.recv()
                with _limited_memory(), _limited_cpu_time(cpu_seconds):
                    result = function(*arguments)
                connection.send((result, None))
        except MemoryError:
            signal.raise_signal(signal.SIGPROF)  # there may be no memory left to answer with
        except Exception as error:
            connection.send((None, f"{type(error).__name__}: {error}"))


@contextmanager
def _limited_cpu_time(seconds: float) -> Iterator[None]:
    """Lets the kernel end this process with SIGPROF if the block takes more than `seconds` of CPU time."""
    # The parent may have ignored or blocked the signal, and a child inherits both.
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPROF])
    signal.setitimer(signal.ITIMER_PROF, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


@contextmanager
def _limited_memory() -> Iterator[None]:
    """Makes an allocation fail that takes this process `MEMORY_BYTES` past its size now. A lower limit stays."""
    soft, hard = resource.getrlimit(resource.RLIMIT_AS)
    limit = psutil.Process().memory_info().vms + MEMORY_BYTES
    if sys.platform == "linux" and (soft == resource.RLIM_INFINITY or limit < soft):  # macOS does not enforce it
        resource.setrlimit(resource.RLIMIT_AS, (limit, hard))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, (soft, hard))
