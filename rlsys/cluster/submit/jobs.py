"""Ray's job service, with a clear message for each way in which it can be out of reach."""

import asyncio
import json
import os
import re
import shlex
import time
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import aiohttp
from ray.exceptions import AuthenticationError
from ray.job_submission import JobDetails, JobStatus

from rlsys.cluster.queue import SWEEP_VARIABLE
from rlsys.cluster.ray_internals import (
    MAX_UPLOAD_BYTES,
    SETUP_HOOK_VARIABLE,
    dashboard_get,
    job_client,
    put_package,
    upload_working_dir,
)
from rlsys.cluster.submit import entry
from rlsys.config.secrets import FORWARDED
from rlsys.errors import InputError, RunError
from rlsys.utils.functions import is_url

_ENTRY_COMMAND = f'exec "${{{entry.INTERPRETER}:-python}}" -m {entry.__name__}'
_SETUP_HOOK = f"{entry.__name__}.{entry.note_interpreter.__name__}"
_SAVING_SECONDS = 600  # that `ray job stop` leaves a job to end its step and save; Ray's default is 3
_RECONNECTS = 5
_USUAL_ADDRESS = "http://127.0.0.1:8265"
_LONGEST_DOWNLOAD = 86400  # seconds, which the dashboard asks for
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")


def check_upload(size: int) -> None:
    """Raises InputError if Ray's job server would refuse an upload of `size` bytes."""
    if size > MAX_UPLOAD_BYTES:
        raise InputError(
            f"data: {size / 2**20:,.1f} MiB is too much to ship, as Ray's job server takes "
            f"{MAX_UPLOAD_BYTES >> 20} MiB with the config and rlsys; put the data on storage that the nodes "
            "share, and name that folder with --shared"
        )


class JobService:
    """The job service at a dashboard's `address`. Making one raises InputError if it does not answer."""

    def __init__(self, address: str | None) -> None:
        """Without an `address`, it takes the one that `ray job` would."""
        address = address or address_in_environment() or _USUAL_ADDRESS
        address = address if "://" in address else f"http://{address}"
        self.url = re.sub(r"://[^/]*@", "://", address)  # without credentials, for messages
        if not is_url(address):
            raise InputError(f"--address: {self.url} is not the dashboard's URL, such as http://127.0.0.1:8265")
        # Ray would prefer these variables to the address that it is given.
        with self._explained(InputError, "--address: "), _environment(RAY_ADDRESS=None, RAY_API_SERVER_ADDRESS=None):
            self._client = job_client(address, check_upload)

    def submit(
        self,
        folder: Path,
        arguments: Sequence[str],
        name: str,
        *,
        environment: Mapping[str, str] | None = None,
        inputs: Path | None = None,
        run_dir: str | None = None,
        sweep: str | None = None,
        pip: Sequence[str] = (),
    ) -> str:
        """Starts `rlsys ARGUMENTS` as a job, in a copy of a `folder` that `bundle` has packed. Returns the job's id.

        The dashboard shows its `name`. The command gets the variables in `environment`. Before it runs, Ray installs
        the requirements in `pip`, and the shipped files are copied to `inputs`. A job that trains has a `run_dir`, and
        may be one of the `sweep` in that folder. Only `arguments` and `environment` may hold secrets: Ray shows or
        keeps all else.
        """
        environment = environment or {}
        message = {
            "arguments": list(arguments),
            "inputs": str(inputs) if inputs else None,
            "environment": {**environment, FORWARDED: " ".join(environment)},
        }
        ray_variables = {SETUP_HOOK_VARIABLE: _SETUP_HOOK, "RAY_JOB_STOP_WAIT_TIME_S": str(_SAVING_SECONDS)}
        if sweep:
            ray_variables[SWEEP_VARIABLE] = sweep
        runtime_env: dict[str, Any] = {"working_dir": str(folder), "env_vars": ray_variables}
        if pip:
            runtime_env["pip"] = list(pip)
        readable = re.sub(r"[^A-Za-z0-9_.]+", "-", name)[:60].strip("-.") or "rlsys"
        # Ray leaves folders of some names, such as `venv`, out of an upload.
        with self._explained(RunError), _environment(RAY_OVERRIDE_RUNTIME_ENV_DEFAULT_EXCLUDES=""):
            upload_working_dir(self._client, runtime_env)  # first, or a slow upload would outlast the message
            message_name = self.leave_message(json.dumps(message).encode())
            return self._client.submit_job(
                # The dashboard has room for only the start of this.
                entrypoint=f"RLSYS_JOB={shlex.quote(name)} {_ENTRY_COMMAND} {message_name}",
                submission_id=f"{readable}-{uuid.uuid4().hex[:8]}",
                runtime_env=runtime_env,
                metadata={"job_name": name} | ({"run_dir": run_dir} if run_dir else {}),
            )

    def leave_message(self, message: bytes, name: str | None = None) -> str:
        """Stores `message` in the head's memory, and in no file. Returns its name for `entry.take_message`."""
        name = name or f"rlsys-{uuid.uuid4().hex}.zip"
        with self._explained(RunError):
            put_package(self._client, name, message)
        return name

    def jobs(self) -> list[JobDetails]:
        """Returns all the jobs that the cluster remembers, oldest first."""
        with self._explained(RunError):
            return sorted(self._client.list_jobs(), key=lambda job: job.start_time or 0)

    def job(self, job: str) -> JobDetails:
        """Returns the present state of the job with this id."""
        with self._explained(RunError):
            return self._client.get_job_info(job)

    def stop(self, job: str) -> None:
        """Sends SIGTERM to a submitted job."""
        with self._explained(RunError):
            self._client.stop_job(job)

    def node_files(self, job: JobDetails, pattern: str) -> list[str]:
        """Returns the paths of the files that match `pattern`, in the folder of logs on the node of a job's driver.

        There are none while the job has no node, or once that is gone.
        """
        if not (node := self._node_of(job)):
            return []
        with self._explained(RunError):
            answer = dashboard_get(self._client, "/api/v0/logs", glob=pattern, node_id=node).json()
        if not answer["result"]:
            raise RunError(f"{self.url} cannot list the files on the node of the job {id_of(job)}: {answer['msg']}")
        return sorted(path for paths in answer["data"]["result"].values() for path in paths if not path.endswith("/"))

    def node_file(self, job: JobDetails, path: str) -> Iterator[bytes]:
        """Yields the content of one of the `node_files`, piece by piece."""
        options = {"filename": path, "lines": -1, "timeout": _LONGEST_DOWNLOAD, "node_id": self._node_of(job)}
        with self._explained(RunError), dashboard_get(self._client, "/api/v0/logs/file", **options) as response:
            if response.ok:
                yield from response.iter_content(1 << 20)
                return
            cause = response.text[:300]
        raise RunError(f"{self.url} cannot send {path} from the node of the job {id_of(job)}: {cause}")

    def follow(self, job: str, say: Callable[[str], None]) -> int:
        """Passes each line of the job's log to `say` until the job ends, and returns its exit status."""
        lines_shown = 0
        failures = 0  # to connect, since the last new line

        async def tail() -> None:
            nonlocal lines_shown, failures
            unfinished_line = ""
            lines_read = 0
            async for text in self._client.tail_job_logs(job):  # from the start, each time
                *lines, unfinished_line = (unfinished_line + text).split("\n")
                for line in lines:
                    lines_read += 1
                    if lines_read > lines_shown:
                        lines_shown = lines_read
                        failures = 0
                        say(_COLOUR.sub("", line).expandtabs())

        with self._explained(RunError, f"lost sight of the job {job}, which may go on: "):
            while True:
                try:
                    asyncio.run(tail())
                    info = self._client.get_job_info(job)
                    if info.status.is_terminal():
                        break
                except (OSError, aiohttp.ClientError, RuntimeError):
                    failures += 1
                    if failures > _RECONNECTS:
                        raise
                time.sleep(2**failures)
            for line in self._client.get_job_logs(job).rstrip("\n").split("\n")[lines_shown:]:
                say(_COLOUR.sub("", line).expandtabs())
        if info.status == JobStatus.STOPPED:
            return 143  # as after SIGTERM
        if info.status == JobStatus.FAILED and not info.driver_exit_code:
            raise RunError(f"the job {job} failed. Ray says: {info.message}")
        status = info.driver_exit_code or 0
        return status if status >= 0 else 128 - status

    @cached_property
    def _living_nodes(self) -> dict[str, str]:
        """Their addresses, by id."""
        with self._explained(RunError):
            answer = dashboard_get(self._client, "/api/v0/nodes", limit=10_000).json()
            return {
                node["node_id"]: node["node_ip"]
                for node in answer["data"]["result"]["result"]
                if node["state"] == "ALIVE"
            }

    def _node_of(self, job: JobDetails) -> str | None:
        """Returns the id of the node of a job's driver, if that is alive."""
        if job.driver_node_id:
            return job.driver_node_id if job.driver_node_id in self._living_nodes else None
        address = job.driver_info and job.driver_info.node_ip_address
        return next((node for node, node_address in self._living_nodes.items() if node_address == address), None)

    @contextmanager
    def _explained(self, error_type: type[Exception], prefix: str = "") -> Iterator[None]:
        """Raises a failure to reach the service as `error_type`, with a message that tells the user what to check."""
        try:
            yield
        except (InputError, RunError):
            raise
        except AuthenticationError:
            raise error_type(
                f"{prefix}{self.url} refused the token, or got none. Set RAY_AUTH_MODE=token, and the cluster's "
                "token in RAY_AUTH_TOKEN or ~/.ray/auth_token"
            ) from None
        except (OSError, ValueError, KeyError, RuntimeError, aiohttp.ClientError) as error:
            cause = re.sub(r"://[^/\s]*@", "://", f"{type(error).__name__}: {error}")[:300]
            raise error_type(
                f"{prefix}no Ray job service answers at {self.url} (the dashboard's port, 8265 by default). {cause}"
            ) from None


def address_in_environment() -> str | None:
    """Returns the dashboard's URL, if one of the variables that `ray job` reads holds it."""
    values = (os.environ.get(name, "") for name in ("RAY_API_SERVER_ADDRESS", "RAY_ADDRESS"))
    return next(filter(is_url, values), None)


def id_of(job: JobDetails) -> str:
    """Returns the id by which users know a job."""
    return str(job.submission_id or job.job_id)


@contextmanager
def _environment(**variables: str | None) -> Iterator[None]:
    """Sets environment variables within the block. None unsets one."""

    def apply(values: Mapping[str, str | None]) -> None:
        for name, value in values.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value

    previous = {name: os.environ.get(name) for name in variables}
    apply(variables)
    try:
        yield
    finally:
        apply(previous)
