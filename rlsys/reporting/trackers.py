"""Copies of the metrics for TensorBoard, Weights & Biases and MLflow. A tracker's failure is only an event."""

import hashlib
import inspect
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, Self

from rlsys.config.options import leaves, value_at
from rlsys.config.schema import Config
from rlsys.config.secrets import public_config
from rlsys.errors import InputError
from rlsys.utils.imports import import_extra, is_installed, missing_extra
from rlsys.utils.text import one_line

Track = Callable[[Mapping[str, Any]], None]  # takes a row of metrics.jsonl

PATIENCE = 120  # seconds for a tracker to start, to take a row or to finish; W&B itself allows 90 for its start
_COLOUR = re.compile(r"\x1b\[[\d;]*m")
_PROGRAM = Path(__file__).with_name("tracker_process.py")


def check_trackers(config: Config) -> None:
    """Raises InputError for a tracker that is not installed, or a setting that W&B's client does not take."""
    if config.run.tensorboard:
        import_extra("tensorboard", "tensorboard")
    if config.run.mlflow and not is_installed("mlflow"):  # importing it here would start its telemetry
        raise InputError(f"run.mlflow: {missing_extra('mlflow', 'mlflow')}")
    if options := config.run.wandb:
        wandb = import_extra("wandb", "wandb")
        try:
            inspect.signature(wandb.init).bind(**options)
            # These arguments of `init` are settings too, which is where W&B checks their values.
            arguments = {key: options[key] for key in ("mode", "project", "entity") if key in options}
            wandb.Settings(**{**options.get("settings", {}), **arguments})
        except (TypeError, ValueError, wandb.Error) as error:
            raise InputError(f"run.wandb: {error}") from None


@contextmanager
def trackers(config: Config, started: str, log_event: Callable[[str, str], None]) -> Iterator[list[Track]]:
    """Starts the trackers that are on, and yields for each a function that takes a row and never waits or raises.

    `started` tells this run from an earlier one in the same folder. `log_event(kind, message)` records an event.
    """
    options = {}
    if config.run.tensorboard:
        options["tensorboard"] = {"dir": str(Path(config.run.dir, "tensorboard"))}
    if config.run.wandb:
        options["wandb"] = _wandb_options(config, started)
    if config.run.mlflow:
        options["mlflow"] = _mlflow_options(config, started)
    with ExitStack() as stack:
        yield [stack.enter_context(_Tracker(name, options[name], config.run.dir, log_event)).track for name in options]


def _wandb_options(config: Config, started: str) -> dict[str, Any]:
    """Returns the arguments of `wandb.init`."""
    folder = Path(config.run.dir)
    public = public_config(config)
    defaults = {
        "name": config.run.shown_name,
        "dir": str(folder),
        "resume": "allow",
        "id": _run_id(config, started),
        "config": public,
    }
    # It would otherwise store command lines and output, in which there may be secrets.
    settings = {"x_disable_meta": True, "console": "off", **config.run.wandb.get("settings", {})}
    redacted = {key: value for key, value in public["run"]["wandb"].items() if key == "config"}
    return {**defaults, **config.run.wandb, **redacted, "settings": settings}


def _mlflow_options(config: Config, started: str) -> dict[str, Any]:
    """Returns `run.mlflow`, with the run's name, its id and its settings."""
    public = public_config(config)
    settings = {key: value_at(public, key) for key, _, _ in leaves(config)}
    named = {
        "name": config.run.shown_name,
        "id": _run_id(config, started),
        "settings": settings,
        "folder": str(Path.cwd()),
    }
    return config.run.mlflow | named


def _run_id(config: Config, started: str) -> str:
    return hashlib.sha256(f"{Path(config.run.dir)}{started}".encode()).hexdigest()[:16]


class _Tracker:
    """The driver's end of tracker_process.py. After a failure, which it reports once, it drops the rows."""

    def __init__(
        self, name: str, options: Mapping[str, Any], folder: str, log_event: Callable[[str, str], None]
    ) -> None:
        self._name = name
        self._folder = folder  # to work in, as Ray may unpack a job's own working directory anew
        self._log_event = log_event
        self._unsent = bytearray(_line(options))
        self._process: subprocess.Popen[bytes] | None = None

    def __enter__(self) -> Self:
        # -P keeps this folder, with its warnings.py, off the path.
        command = [sys.executable, "-P", str(_PROGRAM), self._name, str(PATIENCE)]
        try:
            self._output = tempfile.TemporaryFile()
            # In a session of its own, so that Ctrl-C leaves it to take the last step.
            self._process = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=self._output, cwd=self._folder, start_new_session=True
            )
        except OSError as error:
            self._failed(f"it could not start: {error}")
        self._send()
        return self

    def track(self, row: Mapping[str, Any]) -> None:
        if self._process:
            self._unsent += _line(row)
            self._send()

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        self._unsent += _line(int(failure is not None))
        self._finish()

    def _send(self) -> None:
        """Writes as much as the pipe takes at once. The rest goes with the next row."""
        if self._process is None or self._process.stdin is None:
            return
        pipe = self._process.stdin.fileno()
        os.set_blocking(pipe, False)
        # A pipe is broken only by a process that has ended, which is reported below or with the next row.
        with suppress(BlockingIOError, BrokenPipeError):
            del self._unsent[: os.write(pipe, self._unsent)]
        if self._process.poll() is not None:
            self._unsent.clear()
            self._finish()

    def _finish(self) -> None:
        """Sends what is left, waits for the process to end, and reports any failure."""
        process = self._process
        if process is None:
            return
        self._process = None
        with process, self._output:
            try:
                process.communicate(bytes(self._unsent), timeout=PATIENCE)
                hung = process.returncode == -signal.SIGALRM
            except subprocess.TimeoutExpired:
                hung = True
            finally:
                process.kill()
            self._output.seek(0)
            cause = one_line(" ".join(_COLOUR.sub("", self._output.read().decode(errors="replace")).split()), 1000)
        if hung:
            self._failed(f"it did not answer within {PATIENCE} s")
        elif process.returncode:
            self._failed(cause or f"its process ended with status {process.returncode}")

    def _failed(self, cause: str) -> None:
        self._log_event(
            "tracker", f"run.{self._name} failed, and gets no more rows; metrics.jsonl has them all: {cause}"
        )


def _line(message: object) -> bytes:
    return json.dumps(message, default=str).encode() + b"\n"
