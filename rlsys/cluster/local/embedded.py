"""The processes of an embedded Ray, from the driver's side. It imports no Ray, so that they start early."""

import json
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from rlsys.cluster.local.fork_server import fork_server
from rlsys.cluster.local.tether import tethered
from rlsys.errors import InputError, RunError

ENVIRONMENT = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # despite its name, this keeps every listener on loopback
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_enable_worker_prestart": "0",  # our actors have an environment of their own, so these would go unused
    "RAY_prestart_worker_first_driver": "0",
    "RAY_worker_maximum_startup_concurrency": "64",  # by default, only as many as there are cores start at once
    # A CPU worker's threads wait for each other, so all of them stand still while Ray has a core.
    "METRICS_RECORD_INTERVAL_S": "60",  # the dashboard measures its own memory
    "RAY_LOG_MONITOR_MANY_FILES_THRESHOLD": "0",  # it then looks for new log files twice a second, and not ten times
}
# In bytes. A socket's path may have 103 on macOS and 107 on Linux, of which Ray needs up to 72 within the folder.
_LONGEST_FOLDER = 31


class Embedded:
    """An embedded Ray and its fork server. They start at once, in processes that end when `stack` closes."""

    def __init__(self, stack: ExitStack) -> None:
        self._env = os.environ | ENVIRONMENT
        self.folder = stack.enter_context(_temporary_folder())
        self.forking_python = stack.enter_context(fork_server(self._env))
        self._head = stack.enter_context(ExitStack())
        self.restart(store_bytes=0)

    def restart(self, store_bytes: int) -> None:
        """Starts Ray anew, with an object store of `store_bytes`, or of Ray's default size for 0."""
        self._head.close()
        self._address_line = ""
        read_end, write_end = os.pipe()
        self._pipe = self._head.enter_context(os.fdopen(read_end))
        self._log = self._head.enter_context(tempfile.TemporaryFile("w+"))  # noqa: SIM115
        command = [
            sys.executable,
            "-P",
            "-m",
            "rlsys.cluster.local.head",
            str(write_end),
            str(store_bytes),
            str(self.folder),
        ]
        env = self._env | {"TMPDIR": str(self.folder)}  # the dashboard leaves a folder there
        self._head.enter_context(tethered(command, env=env, stdout=self._log, stderr=self._log, pass_fds=[write_end]))
        os.close(write_end)

    def addresses(self) -> tuple[str, str | None]:
        """Waits for Ray, and returns its address and its dashboard's. Raises RunError if it did not start."""
        self._address_line = self._address_line or self._pipe.readline()
        if not self._address_line:
            self._log.seek(0)
            raise RunError(f"the embedded Ray did not start:\n{self._log.read()[-2000:]}")
        address, dashboard = json.loads(self._address_line)
        return address, dashboard


@contextmanager
def _temporary_folder() -> Iterator[Path]:
    """Yields a new private folder for Ray. It stays only after a failure that Ray's logs may help to explain."""
    parent = os.environ.get("RAY_TMPDIR") or None
    if parent:
        Path(parent).mkdir(parents=True, exist_ok=True)
    folder = Path(tempfile.mkdtemp(prefix="rlsys-", dir=parent)).absolute()
    logs: list[Path] = []
    try:
        with _short_path(folder) as path:
            yield path
    except Exception as error:  # not Ctrl-C or SIGTERM, which are clean ends
        if not isinstance(error, InputError):
            logs = sorted(folder.glob("ray/session_[0-9]*/logs"))
        raise
    finally:
        if logs:
            print(f"Ray's logs are kept in {logs[-1]}", file=sys.stderr)
        else:
            shutil.rmtree(folder)


@contextmanager
def _short_path(folder: Path) -> Iterator[Path]:
    """Yields `folder`, or a link to it in /tmp where its path is too long for sockets."""
    if len(bytes(folder)) <= _LONGEST_FOLDER:
        yield folder
        return
    link = Path("/tmp", folder.name)
    link.symlink_to(folder)
    try:
        yield link
    finally:
        link.unlink()


_started: list[Embedded] = []


def is_embedded(address: str | None) -> bool:
    """Returns whether a job with this `cluster.address` runs on an embedded Ray.

    It does not if this process has joined a cluster, or if RAY_ADDRESS names one, as it does in Ray's job service.
    """
    connected = "ray" in sys.modules and sys.modules["ray"].is_initialized()
    return (address or os.environ.get("RAY_ADDRESS") or "local") == "local" and not connected


@contextmanager
def embedded_ray() -> Iterator[Embedded]:
    """Yields this process's embedded Ray. If there is none, it starts one for the block, without waiting for it."""
    with ExitStack() as stack:
        if not _started:
            _started.append(Embedded(stack))
            stack.callback(_started.pop)
        yield _started[0]
