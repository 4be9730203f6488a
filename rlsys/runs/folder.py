"""Opening a run folder, new or to resume, without ever losing what is in it."""

import fcntl
import hashlib
import json
import os
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

import yaml
from filelock import FileLock, Timeout

from rlsys.config.loading import to_yaml
from rlsys.config.options import value_at
from rlsys.config.schema import Config
from rlsys.errors import InputError, renaming_key
from rlsys.runs.checkpoints import Checkpoint, Checkpoints
from rlsys.runs.identity import (
    RECORDED,
    Identity,
    Parent,
    accepted_edits,
    differences,
    has_other_episodes,
    has_other_evaluation,
    meaning,
    require_same_run,
    rotated,
    starting_model_part,
)
from rlsys.runs.journal.folder import Journal
from rlsys.runs.logs import EVENTS, LOGS, METRICS, Logs, Row
from rlsys.runs.migration import READER_KEYS, is_from_older_reader
from rlsys.runs.requests import Requests
from rlsys.utils.files import remove_partials, write_json, write_text
from rlsys.utils.folders import is_litter
from rlsys.utils.formats import RUN_FORMAT, read_versioned

RECORD = "run.json"
CONFIG = "config.yaml"
REPORT = "report.html"
_LOCK = ".lock"
# `rlsys eval` and `rlsys submit` may write these before any run has started.
_PICTURES = "pictures"
INPUTS = "inputs"


class RunFolder:
    """The folder `run.dir`: a run's record, config, logs, checkpoints and exported models."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.model = self.path / "model"
        self.best = self.path / "best"
        self.config_file = self.path / CONFIG
        self.report = self.path / REPORT
        self.checkpoints = Checkpoints(self.path)
        self.logs = Logs(self.path)
        self.journal = Journal(self.path)
        self._record_lock = threading.Lock()  # a checkpoint is completed in a thread

    @classmethod
    def existing(cls, path: str | os.PathLike[str]) -> Self:
        """Returns the run folder at `path`. Raises InputError if no run has started there."""
        folder = cls(Path(path))
        if folder.record() is None:
            raise InputError(f"{path} is not a run folder")
        return folder

    @classmethod
    def at_or_in(cls, path: str | os.PathLike[str]) -> list[Self]:
        """Returns the run at `path`, or else the runs directly in that folder, as of a sweep. There may be none."""
        if cls(Path(path)).record():
            return [cls(Path(path))]
        return [cls(record.parent) for record in sorted(Path(path).glob(f"*/{RECORD}"))]

    def pictures(self, step: int, identity: Identity | None = None) -> Path:
        """Returns the folder for an evaluation's pictures. An `identity` other than the run's gets a separate one."""
        name = f"step-{step:06}"
        record = self.record()
        stored = record["identity"] if record else {}
        if identity is not None and (not stored or differences(stored, identity) or accepted_edits(stored, identity)):
            settings = {key: value for key, value in identity.items() if key not in RECORDED}
            name += "-" + hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()[:8]
        return self.path / _PICTURES / name

    def record(self) -> dict[str, Any] | None:
        """Returns what run.json holds, which the manual describes. None where no run has started."""
        file = self.path / RECORD
        return read_versioned(file, RUN_FORMAT) if os.path.exists(file) else None  # noqa: PTH110 (it never raises)

    def stored_setting(self, key: str) -> Any:
        """Returns a key's value in the run's own config, or None where that file is gone."""
        return value_at(yaml.safe_load(self.config_file.read_bytes()), key) if self.config_file.exists() else None

    def identity_to_match(self, config: Config) -> dict[str, Any]:
        """Returns the stored identity that `config` must match to resume here, or {} if nothing is at stake.

        That is until a step has finished, and in a fork only while its parent still has the checkpoint too.
        """
        record = self.record()
        if record is None:
            return {}
        identity = record["identity"]
        first = parent.step if (parent := Parent.of(identity)) else 0
        has_saved = any(step > first for step in self.checkpoints.steps())
        is_last_copy = (
            parent and first in self.checkpoints.steps() and first not in Checkpoints(Path(parent.run)).steps()
        )
        if not (has_saved or is_last_copy or self.model.exists() or self._last_logged_step() > first):
            return {}
        if is_from_older_reader(identity, self.config_file, config):
            return {key: value for key, value in identity.items() if key not in (*READER_KEYS, "rows")}
        return identity

    def resume_point(self, config: Config, identity: Identity) -> Checkpoint | None:
        """Returns the checkpoint from which this config would resume, or None for the start. Writes nothing.

        Raises InputError if the config may not run in this folder.
        """
        self._require_writable()
        record = self.record()
        if record is None:
            self.require_empty()
            return None
        stored = self.identity_to_match(config)
        if not stored and Parent.of(record["identity"]):
            return None  # its one checkpoint is its parent's, which `open` replaces
        checkpoint, damaged = self.checkpoints.newest_undamaged()
        require_same_run(self.path, stored, identity)
        reached = checkpoint.step if checkpoint else 0
        if (record["exported_step"] or 0) > max([reached, *damaged]):
            raise InputError(
                f"run.dir: {self.path} finished step {record['exported_step']}, but that checkpoint is gone; "
                "restore it, or choose another run.dir"
            )
        self._require_checkpoints(record)
        self.require_ahead(config.run.steps, reached)
        if config.run.steps == reached:
            self.require_unedited(config, identity, "raise run.steps")
        self.logs.require(checkpoint.log_sizes if checkpoint else {})
        return checkpoint

    def require_unedited(self, config: Config, identity: Identity, remedy: str) -> None:
        """Raises InputError if the inputs of this finished run have changed. With the `remedy`, it would go on."""
        if changed := accepted_edits(self.identity_to_match(config), identity):
            raise InputError(
                f"run.dir: {self.path} has finished, and is no result of these inputs: {'; '.join(changed)}. "
                f"Choose another run.dir, or {remedy} to go on with them"
            )

    @contextmanager
    def open(self, config: Config, identity: Identity) -> Iterator[list[str]]:
        """Locks the folder for one run, and yields a message for each input that has changed since its last start."""
        self.resume_point(config, identity)
        lock = FileLock(self.path / _LOCK)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire(timeout=0.2)  # `is_running` takes it for a moment
        except Timeout:
            raise self._in_use() from None
        except OSError as error:
            raise InputError(f"run.dir: cannot write to {self.path}: {error.strerror}") from None
        try:
            self.resume_point(config, identity)  # again, now that nobody else can write
            stored = self.identity_to_match(config)
            of_journal = self._prune_journal(config, identity)
            if stored:
                self._resume_record(stored, identity)
            else:
                self._begin(identity)
            write_text(self.config_file, to_yaml(config))
            for folder in (self.path, self.model, self.best):
                remove_partials(folder)
            Requests(self.path).clear()
            yield accepted_edits(stored, identity) + rotated(stored, identity) + of_journal
        finally:
            lock.release()

    def rewind(self, log_event: Callable[[str, str], None]) -> Checkpoint | None:
        """Cuts the logs back to the newest undamaged checkpoint, and returns it. The folder must be open.

        Newer, damaged checkpoints are renamed, and each is reported with `log_event(kind, message)`.
        """
        checkpoint, damaged = self.checkpoints.newest_undamaged()
        record = self.record()
        assert record is not None
        self.logs.cut_to(checkpoint.log_sizes if checkpoint else {})
        reached = checkpoint.step if checkpoint else 0
        if record.get("saved_step", 0) > reached:
            self.journal.clear()  # it goes on from a checkpoint that is lost
            self._update_record(saved_step=reached)
        if record["exported_step"] in damaged:
            self._update_record(exported_step=None)
        for step, cause in damaged.items():
            renamed = self.checkpoints.set_aside(step)
            log_event("damaged", f"{cause}; it is now {renamed.name}, and an older one is used")
        remove_partials(self.checkpoints.folder)
        return checkpoint

    @contextmanager
    def saving(self, step: int, keep: int) -> Iterator[Checkpoint]:
        """Yields a checkpoint to fill in, which counts on the logs as they are now.

        Of the others, the newest and those at which the run finished are kept.
        """
        with self.checkpoints.writing(step, keep, self._finished_steps()) as checkpoint:
            checkpoint.log_sizes = self.logs.flush()
            yield checkpoint
        self._update_record(has_saved=True, saved_step=step)

    def is_running(self) -> bool:
        """Returns whether a run holds this folder's lock."""
        if not os.path.exists(self.path / _LOCK):  # noqa: PTH110 (it never raises)
            return False
        # Shared and read-only, so that a colleague who may not write here can ask too.
        with (self.path / _LOCK).open("rb") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                return True
        return False

    def require_empty(self) -> None:
        """Raises InputError if the folder, in which no run has started, holds files of the user's."""
        if any(path.name not in (_PICTURES, INPUTS) and not is_litter(path.name) for path in self.path.glob("*")):
            hint = ". If its runs are of a sweep, give --sweep to resume them" if self.at_or_in(self.path) else ""
            raise InputError(f"run.dir: {self.path} is not empty and is not a run; choose another folder{hint}")

    def require_ahead(self, steps: int, reached: int) -> None:
        """Raises InputError if the run has `reached` a step beyond the `steps` that a job asks for."""
        if steps < reached:
            raise InputError(f"run.steps: {self.path} is already at step {reached}, past {steps}")

    def require_no_run(self) -> None:
        """Raises InputError if this is a run's folder, where a sweep needs one for the folders of its runs."""
        if self.record():
            raise InputError(f"run.dir: {self.path} holds a run; a sweep needs a folder of its own")

    def require_idle(self) -> None:
        """Raises InputError while another run is writing here."""
        if self.is_running():
            raise self._in_use()

    def trained_from(self, config: Config, identity: Identity, step: int | None) -> Checkpoint | None:
        """Returns the checkpoint to evaluate for a config with this identity, or None for its starting model."""
        record = self.record()
        if record is None or differences(record["identity"], starting_model_part(identity)):
            if record and step != 0 and self.stored_setting("model.path") == config.model.path:
                raise self._other_model(config)
            if step:
                raise InputError(f"run.dir: {self.path} holds no run that started from model.path")
            return None
        if step == 0:
            return None
        self._require_checkpoints(record)
        if step is None and not self.checkpoints.steps() and not self.model.exists():
            return None
        if changed := differences(record["identity"], meaning(identity)):
            raise InputError(
                f"run.dir: the weights in {self.path} were trained for other inputs: {'; '.join(changed)}. "
                f"Start from {self.config_file}"
            )
        return self.checkpoints.open(step)

    def require_starting_model(self, config: Config, fingerprints: Mapping[str, str]) -> None:
        """Raises InputError unless `model.path`, which has these fingerprints, is the model that the run began with."""
        current = {key: {"content": fingerprint} for key, fingerprint in fingerprints.items()}
        if differences((self.record() or {})["identity"], current):
            raise self._other_model(config)

    def is_exported(self, step: int) -> bool:
        """Returns whether `model/` holds the weights of this step."""
        return self.model.is_dir() and (self.record() or {}).get("exported_step") == step

    def mark_exported(self, step: int) -> None:
        """Records that the run finished at `step`, and that `model/` holds its weights."""
        self._update_record(exported_step=step, finished_steps=sorted({*self._finished_steps(), step}))

    def best_evaluation(self) -> dict[str, Any] | None:
        """Returns the `metric`, `step` and `value` of the best evaluation so far, if there is one."""
        return (self.record() or {}).get("best")

    def mark_best(self, metric: str, step: int, value: float) -> None:
        """Records the best evaluation so far."""
        self._update_record(best={"metric": metric, "step": step, "value": value})

    def precisions(self) -> dict[str, str] | None:
        """Returns by role the precision in which the run began, or None if its release did not record that."""
        return (self.record() or {}).get("precisions")

    def mark_precisions(self, precisions: dict[str, str]) -> None:
        """Records by role the precision in which the run began."""
        self._update_record(precisions=precisions)

    def evaluations(self, rows: Iterable[Row]) -> list[Row]:
        """Returns those `rows` of metrics.jsonl that hold an evaluation on the present `data.eval`."""
        replaced_at = self.eval_replaced_at()
        return [row for row in rows if "eval/reward" in row and row["step"] > replaced_at]

    def eval_replaced_at(self) -> int:
        """Returns the last step that was evaluated on another `data.eval` than the present one, or -1."""
        return (self.record() or {}).get("eval_replaced_at", -1)

    def _prune_journal(self, config: Config, identity: Identity) -> list[str]:
        """Removes what other inputs than the job's have left in the journal. Returns a message if that is any work."""
        previous = (self.record() or {}).get("identity", {})
        if has_other_episodes(previous, identity, config):
            message = "the episodes since the last checkpoint came from other inputs, and are played again"
            return [message] if self.journal.clear() else []
        if accepted_edits(previous, identity):
            self.journal.forget_scores()
        return []

    def _begin(self, identity: Identity) -> None:
        """Records a run that has trained no step, and takes in its parent's checkpoint. A kill may cut this short."""
        parent = Parent.of(identity)
        with renaming_key("run.dir", "run.from"):
            source = parent and Checkpoints(Path(parent.run)).open(parent.step)
        for step in self.checkpoints.steps():  # of an earlier start's parent
            self.checkpoints.remove(step)
        if self.checkpoints.steps():
            raise InputError(f"run.dir: {self.checkpoints.folder} holds files of yours; choose another folder")
        if self.record():
            self.logs.cut_to({})
        self._update_record(identity=identity, has_saved=False, best=None, precisions=_inherited_precisions(parent))
        if parent and source:
            with self.saving(parent.step, keep=1) as checkpoint:
                checkpoint.fill_from(source, parent.first_version)

    def _resume_record(self, stored: Identity, identity: Identity) -> None:
        changes: dict[str, Any] = {}
        if has_other_evaluation(stored, identity):
            checkpoint, _ = self.checkpoints.newest_undamaged()
            has_logs = checkpoint and checkpoint.log_sizes[METRICS]
            changes = {"best": None, "eval_replaced_at": checkpoint.step if checkpoint and has_logs else -1}
        self._update_record(identity=identity, has_saved=bool(self.checkpoints.steps()), **changes)

    def _finished_steps(self) -> list[int]:
        record = self.record() or {}
        return record.get("finished_steps") or [step for step in [record.get("exported_step")] if step]

    def _last_logged_step(self) -> int:
        return max((row["step"] for row in self.logs.rows(METRICS)), default=0)

    def _require_checkpoints(self, record: Mapping[str, Any]) -> None:
        """Raises InputError if saved checkpoints are gone, since the run would start again and empty its logs."""
        if self.checkpoints.steps():
            return
        has_saved = record.get("has_saved")
        if has_saved is None:  # release 0.1 kept no note of it
            has_saved = 0 < (self.stored_setting("run.checkpoint_every") or 0) < self._last_logged_step()
        if has_saved:
            raise InputError(
                f"run.dir: {self.path} has trained {self._last_logged_step()} steps, but {self.checkpoints.folder} is "
                "gone or empty; restore it, or choose another run.dir"
            )

    def _require_writable(self) -> None:
        try:
            nearest = next(path for path in (self.path, *self.path.parents) if path.exists() or path.is_symlink())
            inner = (self.checkpoints.folder, self.model, self.best)
            for folder in (nearest, *(path for path in inner if path.exists() or path.is_symlink())):
                if not folder.is_dir():
                    raise InputError(f"run.dir: {folder} is a {'file' if folder.exists() else 'link to nothing'}")
                tempfile.TemporaryFile(dir=folder).close()
            for file in (self.path / name for name in (*LOGS, EVENTS, _LOCK)):
                if file.exists():
                    file.open("ab").close()
        except OSError as error:
            raise InputError(f"run.dir: cannot write to {self.path}: {error.strerror}") from None

    def _in_use(self) -> InputError:
        return InputError(f"run.dir: another run is writing to {self.path}")

    def _other_model(self, config: Config) -> InputError:
        return InputError(
            f"model.path: {config.model.path} has other content than the model from which {self.path} started; "
            f"restore it, or name its new place in {self.config_file}"
        )

    def _update_record(self, **changes: Any) -> None:
        with self._record_lock:
            record = self.record() or {"format_version": RUN_FORMAT, "exported_step": None}
            write_json(self.path / RECORD, record | changes)


def _inherited_precisions(parent: Parent | None) -> dict[str, str] | None:
    """Returns the precisions with which a new run begins: those that `auto` gave its parent, if it has one."""
    record = (RunFolder(parent.run).record() if parent else None) or {}
    return record.get("precisions") if record.get("identity", {}).get("model.precision") == "auto" else {}
