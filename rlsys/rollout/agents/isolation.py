"""Running one episode's user code in a process of its own, which may die or hang without harm to any other."""

import asyncio
import math
import os
import socket
import subprocess
import sys
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

from rlsys.rollout.agents.host import CLOSE_SECONDS, Host, kill_with_children
from rlsys.rollout.agents.keys import hide_keys
from rlsys.rollout.agents.programs import EpisodeFailed, Program
from rlsys.trajectory import Failure
from rlsys.utils.functions import extend_import_path
from rlsys.utils.given_objects import pickled_functions, receive_functions
from rlsys.utils.processes import describe_exit, python_command
from rlsys.utils.redaction import known_secrets, redact_worker_output
from rlsys.utils.waiting import in_thread

_EXIT_SECONDS = CLOSE_SECONDS / 3  # for a child to close its program, after which it is killed


class Isolated(Program):
    """A `Program` that runs another in a child process."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self._process: subprocess.Popen[bytes] | None = None
        self._is_busy = False

    def start(self) -> None:
        self._socket, theirs = socket.socketpair()
        self._connection = Connection(os.dup(self._socket.fileno()))
        with theirs:
            command = python_command(_serve, theirs.fileno())
            self._process = subprocess.Popen(command, stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno()])
        self._ask((sys.path, known_secrets(), pickled_functions()))
        self._ask(self._program)

    def step(self, message: Any) -> Any:
        return self._ask(message)

    def is_interruptible(self) -> bool:
        """The child interrupts its own step, when it is closed."""
        return False

    def close(self) -> None:
        if self._process is None:
            return
        try:
            with suppress(OSError):  # it has died
                self._socket.shutdown(socket.SHUT_WR)
            self._process.wait(_EXIT_SECONDS)
            if not self._is_busy and self._connection.poll():
                self._answer()
        except subprocess.TimeoutExpired:
            kill_with_children(self._process.pid)
            self._process.wait()
            if not self._is_busy:
                raise EpisodeFailed(Failure(f"did not close within {_EXIT_SECONDS:g} s", "no close")) from None
        finally:
            self._socket.close()

    def _ask(self, message: Any) -> Any:
        self._is_busy = True
        with suppress(ConnectionError):  # it has died, which the answer will say
            self._connection.send(message)
        answer = self._answer()
        self._is_busy = False
        return answer

    def _answer(self) -> Any:
        assert self._process is not None
        try:
            answer = self._connection.recv()
        except (EOFError, ConnectionError):
            cause = f"ended its process with {describe_exit(self._process.wait())}"
            raise EpisodeFailed(Failure(cause, cause)) from None
        if isinstance(answer, EpisodeFailed):
            raise answer
        return answer


def _serve(descriptor: int) -> None:
    """Runs in the child. It answers each message, and closes the program once the parent has hung up or died."""
    os.set_inheritable(descriptor, False)
    connection = Connection(descriptor)
    search_path, secrets, functions = connection.recv()
    receive_functions(functions)
    extend_import_path(*search_path)
    redact_worker_output(secrets)
    hide_keys()
    connection.send(None)
    try:
        outcome = asyncio.run(_answer_steps(connection, connection.recv()))
    except EpisodeFailed as failed:
        outcome = failed
    with suppress(ConnectionError):
        connection.send(outcome)
    sys.stdout.flush()
    os._exit(0)  # threads that the program has left would keep the process


async def _answer_steps(connection: Connection, program: Program) -> EpisodeFailed | None:
    def receive() -> list[Any]:
        """Returns a list of the next message, which is empty at the end."""
        try:
            return [connection.recv()]
        except (EOFError, ConnectionError):
            return []

    async with Host(program, math.inf) as host:
        connection.send(None)
        incoming = asyncio.wrap_future(in_thread(receive))
        while messages := await incoming:
            host.step(*messages)
            incoming = asyncio.wrap_future(in_thread(receive))
            stepped = asyncio.ensure_future(host.wait(math.inf))
            either: list[asyncio.Future[Any]] = [incoming, stepped]
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
            if stepped.done():
                connection.send(host.result()[0])
    return None
