"""A fork server, so that the CPU workers of an embedded Ray import Ray, torch and transformers once between them.

Ray starts a worker as `fork_server.py ask FOLDER COMMAND...` in place of `python COMMAND...`. That process hands its
command, environment and streams to the server, whose child becomes the worker. Each of the two ends with the other.
"""

import gc
import json
import os
import runpy
import select
import shlex
import shutil
import signal
import socket
import sys
import tempfile
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from importlib import import_module
from itertools import dropwhile
from pathlib import Path
from typing import Any, NoReturn

from rlsys.cluster.local.tether import ending_descendants, tethered
from rlsys.utils.allocator import ALLOCATOR
from rlsys.utils.blas import ONE_THREAD
from rlsys.utils.imports import importing

_STREAMS = [0, 1, 2]
_OPEN_FILES = 65536  # as Ray gives the workers that it starts itself
_MODULES = ("cluster.actors", "rewards.worker", "rollout.worker", "reference.worker", "learner.worker")
# A process with threads cannot fork safely.
_ENVIRONMENT = ONE_THREAD | ALLOCATOR | {"CUDA_VISIBLE_DEVICES": "", "DS_ACCELERATOR": "cpu"}


@contextmanager
def fork_server(environment: Mapping[str, str]) -> Iterator[str | None]:
    """Runs a fork server for the block. Yields the command that a worker runs in place of Python; None off Linux."""
    if sys.platform != "linux":
        yield None
        return
    command = [sys.executable, "-P", __file__]
    with tempfile.TemporaryDirectory(prefix="rlsys-fork-") as folder, ExitStack() as stack:
        # Opened here, so that those who ask before the server is ready wait for it.
        with socket.socket(socket.AF_UNIX) as listener, _address(folder) as address:
            listener.bind(address)
            listener.listen(256)
            options: dict[str, Any] = {"env": {**environment, **_ENVIRONMENT}, "pass_fds": [listener.fileno()]}
            serve = [*command, "serve", folder, str(listener.fileno())]
            server = stack.enter_context(tethered(serve, **options))
        try:
            yield shlex.join([*command, "ask", folder])
        finally:
            server.terminate()  # heeded only during its imports


def _serve(folder: str, descriptor: str) -> None:
    """Imports the workers' modules, and then forks a worker for each connection, until standard input closes."""
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _OPEN_FILES)), hard))
    listener = socket.socket(fileno=int(descriptor))
    with importing():
        for module in _MODULES:
            import_module(f"rlsys.{module}")
        gc.freeze()  # or else each worker's collector would touch, and so copy, every page
    _handle_signals(signal.SIG_IGN)
    with ending_descendants():
        while sys.stdin not in select.select([sys.stdin, listener], [], [])[0]:
            with listener.accept()[0] as client:
                if not os.fork():
                    listener.close()
                    _become_worker(client)
    shutil.rmtree(folder, ignore_errors=True)  # the driver may have been killed
    os._exit(0)


def _ask(folder: str, *command: str) -> None:
    """Has the server run `command` in a fork, and waits until that ends. Without a server, runs it here."""
    server = socket.socket(socket.AF_UNIX)
    # Ray may put flags before the script, for variables that the server has too.
    script = list(dropwhile(lambda word: word.startswith("-"), command))
    try:
        with _address(folder) as address:
            server.connect(address)
        socket.send_fds(server, [b"."], _STREAMS)
        server.sendall(json.dumps([script, dict(os.environ), str(Path.cwd())]).encode() + b"\n")
        if not server.recv(1):
            raise ConnectionError("it did not answer")
    except OSError as error:
        print(f"rlsys's fork server is gone ({error}), so this worker imports its own libraries.", file=sys.stderr)
        os.execv(sys.executable, [sys.executable, *command])
    server.recv(1)


def _become_worker(client: socket.socket) -> NoReturn:
    _handle_signals(signal.SIG_DFL)
    os.setpgid(0, 0)  # Ray ends a dead worker's children by its group
    _, descriptors, _, _ = socket.recv_fds(client, 1, len(_STREAMS))
    for stream, descriptor in zip(_STREAMS, descriptors, strict=True):
        os.dup2(descriptor, stream)
        os.close(descriptor)
    sys.argv, environment, folder = json.loads(client.makefile("rb").readline())
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(folder)
    sys.modules["torch"].set_num_threads(int(environment["OMP_NUM_THREADS"]))
    sys.modules["numpy"].random.seed()
    sys.modules["torch"].default_generator.seed()
    client.sendall(b".")

    def exit_with_client() -> None:
        client.recv(1)
        os._exit(1)

    threading.Thread(target=exit_with_client, daemon=True).start()
    runpy.run_path(sys.argv[0], run_name="__main__")
    sys.exit()


@contextmanager
def _address(folder: str) -> Iterator[str]:
    """Yields the socket's path in the private `folder`. It goes by a descriptor, as such a path must be short."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        yield f"/proc/self/fd/{descriptor}/socket"
    finally:
        os.close(descriptor)


def _handle_signals(handler: signal.Handlers) -> None:
    for number in (signal.SIGCHLD, signal.SIGTERM):
        signal.signal(number, handler)


if __name__ == "__main__":
    (_ask if sys.argv[1] == "ask" else _serve)(*sys.argv[2:])
