"""Opening a run folder, new or to resume, without ever losing what is in it."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from rlsys.config import Config, to_yaml
from rlsys.errors import InputError
from rlsys.files import PARTIAL, remove_partials, write_json, write_text
from rlsys.formats import RUN_FORMAT, read_versioned
from rlsys.runs.checkpoints import Checkpoint, Checkpoints
from rlsys.runs.identity import differences, meaning
from rlsys.runs.logs import METRICS, Logs

_RECORD = "run.json"
_LOCK = ".lock"
_PICTURES = "pictures"  # `rlsys eval` may write it before any run has started


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.model = self.path / "model"
        self.config_file = self.path / "config.yaml"
        self.checkpoints = Checkpoints(self.path)
        self.logs = Logs(self.path)

    def pictures(self, step: int, identity: Mapping[str, Any] | None = None) -> Path:
        """Those of an evaluation with other settings or another model than the run's get a folder of their own."""
        record, name = self.record(), f"step-{step:06}"
        if identity is not None and (record is None or differences(record["identity"], identity)):
            settings = json.dumps({key: value for key, value in identity.items() if key != "started"}, sort_keys=True)
            name += f"-{hashlib.sha256(settings.encode()).hexdigest()[:8]}"
        return self.path / _PICTURES / name

    def record(self) -> dict[str, Any] | None:
        """The run's `identity`, and the `exported_step` of `model/`. None where no run has started."""
        file = self.path / _RECORD
        return read_versioned(file, RUN_FORMAT) if file.exists() else None

    def resume_point(self, config: Config, identity: Mapping[str, Any]) -> Checkpoint | None:
        """Where this config would go on, or None for the start. Raises InputError if it may not. Writes nothing."""
        nearest = next(path for path in (self.path, *self.path.parents) if path.exists())
        if not nearest.is_dir():
            raise InputError(f"run.dir: {nearest} is a file")
        record = self.record()
        if record is None:
            if any(
                path.name not in (_LOCK, _PICTURES) and not path.name.startswith(PARTIAL)
                for path in self.path.glob("*")
            ):
                raise InputError(f"run.dir: {self.path} is not empty and is not a run; choose another folder")
            return None
        checkpoint = self.checkpoints.open() if self.checkpoints.steps() else None
        # A run that failed before its first step has nothing to lose.
        started = checkpoint or self.model.exists() or any(row["step"] for row in self.logs.read(METRICS))
        if started and (changed := differences(record["identity"], identity)):
            raise InputError(
                f"run.dir: {self.path} holds a run that this config would not continue: {'; '.join(changed)}. "
                "Undo the change, or choose another run.dir"
            )
        reached = checkpoint.step if checkpoint else 0
        if (record["exported_step"] or 0) > reached:
            raise InputError(
                f"run.dir: {self.path} finished step {record['exported_step']}, but that checkpoint is gone; "
                "restore it, or choose another run.dir"
            )
        if config.run.steps < reached:
            raise InputError(f"run.steps: {self.path} is already at step {reached}, past {config.run.steps}")
        return checkpoint

    @contextmanager
    def open(self, config: Config, identity: Mapping[str, Any]) -> Iterator[Checkpoint | None]:
        """Holds the folder for one run, with its logs cut back to the checkpoint that it yields."""
        self.resume_point(config, identity)
        lock = FileLock(self.path / _LOCK)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire(timeout=0)
        except Timeout:
            raise InputError(f"run.dir: another run is writing to {self.path}") from None
        except OSError as error:
            raise InputError(f"run.dir: cannot write to {self.path}: {error.strerror}") from None
        try:
            checkpoint = self.resume_point(config, identity)  # again, now that nobody else can write
            self._write_record(identity, (self.record() or {}).get("exported_step"))
            self.logs.cut_to(checkpoint.log_sizes if checkpoint else {})
            write_text(self.config_file, to_yaml(config))
            remove_partials(self.path)
            remove_partials(self.checkpoints.folder)
            yield checkpoint
        finally:
            lock.release()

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
