"""Opening a run folder, new or to resume, without ever losing what is in it."""

import hashlib
import json
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

from filelock import FileLock, Timeout

from rlsys.config import Config
from rlsys.config.loading import to_yaml
from rlsys.errors import InputError
from rlsys.files import PARTIAL, remove_partials, write_json, write_text
from rlsys.formats import RUN_FORMAT, read_versioned
from rlsys.runs.checkpoints import Checkpoint, Checkpoints
from rlsys.runs.identity import RECORDED, differences, meaning
from rlsys.runs.logs import METRICS, Logs
from rlsys.runs.migration import OF_READING, is_read_anew
from rlsys.runs.requests import Requests

_RECORD = "run.json"
_LOCK = ".lock"
# `rlsys eval` and `rlsys submit` may write these before any run has started.
_PICTURES, INPUTS = "pictures", "inputs"


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.model = self.path / "model"
        self.config_file = self.path / "config.yaml"
        self.report = self.path / "report.html"
        self.checkpoints = Checkpoints(self.path)
        self.logs = Logs(self.path)

    @classmethod
    def existing(cls, path: str | os.PathLike[str]) -> Self:
        if (folder := cls(Path(path))).record() is None:
            raise InputError(f"{path} is not a run folder")
        return folder

    def pictures(self, step: int, identity: Mapping[str, Any] | None = None) -> Path:
        """Those of an evaluation with other settings or another model than the run's get a folder of their own."""
        record, name = self.record(), f"step-{step:06}"
        if identity is not None and (record is None or differences(record["identity"], identity)):
            settings = json.dumps(
                {key: value for key, value in identity.items() if key not in RECORDED}, sort_keys=True
            )
            name += f"-{hashlib.sha256(settings.encode()).hexdigest()[:8]}"
        return self.path / _PICTURES / name

    def record(self) -> dict[str, Any] | None:
        """The run's `identity`, and the `exported_step` of `model/`. None where no run has started."""
        file = self.path / _RECORD
        return read_versioned(file, RUN_FORMAT) if file.exists() else None

    def binding_identity(self, config: Config) -> dict[str, Any]:
        """Returns what `config` must match to go on here. A run that has finished no step binds to nothing."""
        record = self.record()
        if record is None:
            return {}
        if not (self.checkpoints.steps() or self.model.exists() or any(row["step"] for row in self.logs.read(METRICS))):
            return {}
        identity = record["identity"]
        if is_read_anew(identity, self.config_file, config):
            return {key: value for key, value in identity.items() if key not in OF_READING}
        return identity

    def resume_point(self, config: Config, identity: Mapping[str, Any]) -> Checkpoint | None:
        """Where this config would go on, or None for the start. Raises InputError if it may not. Writes nothing."""
        nearest = next(path for path in (self.path, *self.path.parents) if path.exists())
        if not nearest.is_dir():
            raise InputError(f"run.dir: {nearest} is a file")
        record = self.record()
        if record is None:
            if any(
                path.name not in (_LOCK, _PICTURES, INPUTS) and not path.name.startswith(PARTIAL)
                for path in self.path.glob("*")
            ):
                raise InputError(f"run.dir: {self.path} is not empty and is not a run; choose another folder")
            return None
        checkpoint, damaged = self.checkpoints.newest_whole()
        if changed := differences(self.binding_identity(config), identity):
            raise InputError(
                f"run.dir: {self.path} holds a run that this config would not continue: {'; '.join(changed)}. "
                "Undo the change, or choose another run.dir"
            )
        reached = checkpoint.step if checkpoint else 0
        if (record["exported_step"] or 0) > max([reached, *damaged]):
            raise InputError(
                f"run.dir: {self.path} finished step {record['exported_step']}, but that checkpoint is gone; "
                "restore it, or choose another run.dir"
            )
        if config.run.steps < reached:
            raise InputError(f"run.steps: {self.path} is already at step {reached}, past {config.run.steps}")
        return checkpoint

    @contextmanager
    def open(self, config: Config, identity: Mapping[str, Any]) -> Iterator[None]:
        """Holds the folder for one run."""
        self.resume_point(config, identity)
        lock = FileLock(self.path / _LOCK)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire(timeout=0.2)  # `is_running` takes it for a moment
        except Timeout:
            raise InputError(f"run.dir: another run is writing to {self.path}") from None
        except OSError as error:
            raise InputError(f"run.dir: cannot write to {self.path}: {error.strerror}") from None
        try:
            self.resume_point(config, identity)  # again, now that nobody else can write
            self._write_record(identity, (self.record() or {}).get("exported_step"))
            write_text(self.config_file, to_yaml(config))
            remove_partials(self.path)
            Requests(self.path).clear()
            yield
        finally:
            lock.release()

    def rewind(self, tell: Callable[[str, str], None]) -> Checkpoint | None:
        """Cuts the logs back to the newest whole checkpoint, and returns it. The folder must be open."""
        (checkpoint, damaged), record = self.checkpoints.newest_whole(), self.record()
        assert record is not None
        self.logs.cut_to(checkpoint.log_sizes if checkpoint else {})
        if record["exported_step"] in damaged:
            self._write_record(record["identity"], None)
        for step, cause in damaged.items():
            tell("damaged", f"{cause}; it is now {self.checkpoints.set_aside(step).name}, and an older one is used")
        remove_partials(self.checkpoints.folder)
        return checkpoint

    def is_running(self) -> bool:
        if not (self.path / _RECORD).exists():
            return False
        try:
            with FileLock(self.path / _LOCK, timeout=0):
                return False
        except Timeout:
            return True

    def trained_from(self, identity: Mapping[str, Any], step: int | None) -> Checkpoint | None:
        """The checkpoint to evaluate for a config with this identity, or None for its starting model."""
        record = self.record()
        if record is None or record["identity"]["model.path"] != identity["model.path"]:
            if step:
                raise InputError(f"run.dir: {self.path} holds no run that started from model.path")
            return None
        untrained = step is None and not self.checkpoints.steps() and not self.model.exists()
        if step == 0 or untrained:
            return None
        if changed := differences(record["identity"], meaning(identity)):
            raise InputError(
                f"run.dir: the weights in {self.path} were trained for other inputs: {'; '.join(changed)}. "
                f"Start from {self.config_file}"
            )
        return self.checkpoints.open(step)

    def is_exported(self, step: int) -> bool:
        return self.model.is_dir() and (self.record() or {}).get("exported_step") == step

    def mark_exported(self, step: int) -> None:
        record = self.record()
        assert record is not None
        self._write_record(record["identity"], step)

    def _write_record(self, identity: Mapping[str, Any], exported_step: int | None) -> None:
        record = {"format_version": RUN_FORMAT, "exported_step": exported_step, "identity": identity}
        write_json(self.path / _RECORD, record)
