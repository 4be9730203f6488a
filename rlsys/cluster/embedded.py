"""The processes of an embedded Ray, from the driver's side. It imports no Ray, so they can start before that."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import IO, Any

from rlsys.cluster.forking import fork_server
from rlsys.errors import RunError

ENVIRONMENT = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # despite its name, this keeps every listener on loopback
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_enable_worker_prestart": "0",  # our actors have an environment of their own, so these would go unused
    "RAY_prestart_worker_first_driver": "0",
    "RAY_worker_maximum_startup_concurrency": "64",  # by default, only as many as there are cores start at once
}


@dataclass(frozen=True)
class Embedded:
    forking_python: str | None
    _head: subprocess.Popen[str]
    _answers: IO[str]
    _log: IO[str]

    def start(self, options: Mapping[str, Any]) -> tuple[str, str | None]:
        """Starts Ray with these arguments of `ray.init`. Returns the addresses of the cluster and of its dashboard."""
        if self._head.poll() is None:
            print(json.dumps(options), file=self._head.stdin, flush=True)
        if not (answer := self._answers.readline()):
            self._log.seek(0)
            raise RunError(f"the embedded Ray did not start:\n{self._log.read()[-2000:]}")
        address, dashboard = json.loads(answer)
        return address, dashboard


_standing: list[Embedded] = []


def is_embedded(address: str | None) -> bool:
    """Ray's job service names its cluster in RAY_ADDRESS."""
    connected = "ray" in sys.modules and sys.modules["ray"].is_initialized()
    return (address or os.environ.get("RAY_ADDRESS") or "local") == "local" and not connected


@contextmanager
def standing_by() -> Iterator[Embedded]:
    """Starts the head's process and the fork server, unless they stand by already. Until `start` they only import."""
    if _standing:
        yield _standing[0]
        return
    env, (reading, writing) = os.environ | ENVIRONMENT, os.pipe()
    command = [sys.executable, "-P", "-m", "rlsys.cluster.head", str(writing)]
    with os.fdopen(reading) as answers, tempfile.TemporaryFile("w+") as log, fork_server(env) as python:
        streams: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": log, "stderr": log, "pass_fds": [writing]}
        # A new session, so that a signal for the driver's group leaves Ray alive to write the checkpoint.
        head = subprocess.Popen(command, env=env, text=True, start_new_session=True, **streams)
        os.close(writing)
        _standing.append(Embedded(python, head, answers, log))
        try:
            yield _standing[0]
        finally:
            _standing.pop()
            head.communicate()
