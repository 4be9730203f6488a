"""`run.mirror`: copies of a run at an fsspec address, from which it resumes where its folder is gone.

Each *snapshot* is a run folder with one checkpoint, under a name that is never used again. Its listing is written last,
so one that a kill has cut short does not count.
"""

import hashlib
import json
import shutil
import threading
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from rlsys.config.run import RunConfig
from rlsys.errors import InputError, RunError
from rlsys.runs.checkpoints import damage_of
from rlsys.runs.folder import CONFIG, RECORD, RunFolder
from rlsys.runs.logs import EVENTS, LOGS
from rlsys.utils.files import PARTIAL, link_or_copy, partial_name, place_folder, staged_folder
from rlsys.utils.formats import MIRROR_FORMAT, DamagedFile, parse_versioned
from rlsys.utils.text import one_line

_KEY = "run.mirror"
_LISTING = "mirror.json"
_SNAPSHOTS = f"step-{'[0-9]' * 6}*-{'[0-9a-f]' * 16}"
_TRANSFERS = 8  # at once


@dataclass(frozen=True)
class Snapshot:
    """A whole copy of a run at one step."""

    address: str
    step: int
    started: str  # the run's, which tells it from others
    has_model: bool
    sizes: dict[str, int]  # of its files, by their paths in a run folder


class Mirror:
    """The mirror of a run. Its methods raise InputError, with the cause, for an address that cannot be used."""

    def __init__(self, run: RunConfig) -> None:
        import fsspec

        self._address = str(run.mirror)
        self._keep = run.keep_checkpoints
        self._parent = run.from_
        with self._naming_errors("open"):
            self._files, root = fsspec.url_to_fs(self._address, **run.mirror_options)
        self._root = root.rstrip("/")
        if "file" in self._files.protocol and Path(root).resolve().is_relative_to(Path(run.dir).resolve()):
            raise InputError(f"{_KEY}: lies in run.dir, and would be lost with it")

    def snapshots(self) -> list[Snapshot]:
        """Returns those that are whole, oldest first."""
        snapshots = []
        with self._naming_errors("read"):
            self._files.invalidate_cache()
            for file in self._files.glob(f"{self._root}/{_SNAPSHOTS}/{_LISTING}"):
                try:
                    listing = parse_versioned(self._files.cat_file(file), Path(file), MIRROR_FORMAT, _KEY)
                except DamagedFile:  # a kill has cut it short
                    continue
                fields = (listing[name] for name in ("step", "started", "has_model", "sizes"))
                snapshots.append(Snapshot(file.rpartition("/")[0], *fields))
        if len({snapshot.started for snapshot in snapshots}) > 1:
            raise InputError(f"{_KEY}: {self._address} holds several runs; give each its own")
        return sorted(snapshots, key=lambda snapshot: (snapshot.step, snapshot.has_model))

    def check(self, folder: RunFolder) -> str:
        """Returns in words what it holds. Raises InputError unless the run in `folder` can be mirrored here."""
        snapshots = self.snapshots()
        with self._naming_errors("write to"):
            if bucket := self._root.partition("/")[0]:
                self._files.ls(bucket)  # which a slip of the pen must not create
            self._files.makedirs(self._root, exist_ok=True)
            probe = f"{self._root}/{PARTIAL}{uuid.uuid4().hex}"
            self._files.pipe_file(probe, b"")
            self._files.rm_file(probe)
        if not snapshots:
            return f"{self._address}, which holds no checkpoint yet"
        newest = snapshots[-1]
        self._refuse_the_parents(newest)
        record = folder.record()
        if record:
            self._require_same_run(newest, record["identity"].get("started"))
        if record and newest.step > max([record.get("saved_step", 0), *folder.checkpoints.steps()]):
            raise InputError(
                f"{_KEY}: {self._address} is at step {newest.step}, ahead of {folder.path}; to go on from the mirror, "
                "choose a new run.dir"
            )
        return f"{self._address}, at step {newest.step}" + ("" if record else ", from which training resumes")

    def restore(self, folder: RunFolder) -> int | None:
        """Copies the newest snapshot into a `folder` in which no run has started, and returns its step, if any."""
        if not (snapshots := self.snapshots()):
            return None
        folder.require_empty()
        newest = snapshots[-1]
        self._refuse_the_parents(newest)

        def damaged(name: str) -> InputError:
            older = [snapshot.step for snapshot in snapshots[:-1]]
            remedy = f"; to resume from step {older[-1]}, delete {newest.address}/{_LISTING}" if older else ""
            return InputError(f"{_KEY}: {newest.address}/{name} is missing, or not as it was written{remedy}")

        def download(name: str) -> None:
            if PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts:
                raise ValueError(f"its listing names {name}, which is outside a run folder")
            (staged / name).parent.mkdir(parents=True, exist_ok=True)
            try:
                self._files.get_file(f"{newest.address}/{name}", str(staged / name))
            except FileNotFoundError:
                raise damaged(name) from None
            if (staged / name).stat().st_size != newest.sizes[name]:
                raise damaged(name)

        with staged_folder(folder.path) as staged:
            with self._naming_errors("read"), ThreadPoolExecutor(_TRANSFERS) as threads:
                list(threads.map(download, newest.sizes))
                checkpoint = RunFolder(staged).checkpoints.open(newest.step)
                files = [checkpoint.path / name for name in checkpoint.files]
                for file, damage in zip(files, threads.map(damage_of, files, checkpoint.files.values()), strict=True):
                    if damage:
                        raise damaged(file.relative_to(staged).as_posix())
            place_folder(staged, folder.path, last=RECORD)
        return newest.step

    def upload(self, copy: RunFolder, step: int) -> None:
        """Adds the `copy` of a run as a snapshot, unless it has one. Then removes all but the newest whole ones."""
        has_model = copy.model.exists()
        started = (copy.record() or {})["identity"].get("started")
        for newest in self.snapshots()[-1:]:
            self._require_same_run(newest, started)
            if (newest.step, newest.has_model) == (step, has_model):
                return
        # With the run's mark in the name, pruning spares what another run is uploading here by mistake.
        mark = hashlib.sha256(str(started).encode()).hexdigest()[:8]
        address = f"{self._root}/step-{step:06}-{mark}{uuid.uuid4().hex[:8]}"
        files = (file for file in copy.path.rglob("*") if file.is_file())
        sizes = {file.relative_to(copy.path).as_posix(): file.stat().st_size for file in files}
        listing = {"format_version": MIRROR_FORMAT, "step": step, "started": started, "has_model": has_model}
        with self._naming_errors("write to"), ThreadPoolExecutor(_TRANSFERS) as threads:
            for parent in {PurePosixPath(name).parent for name in sizes}:
                self._files.makedirs(f"{address}/{parent}".removesuffix("/."), exist_ok=True)
            list(threads.map(lambda name: self._files.put_file(str(copy.path / name), f"{address}/{name}"), sizes))
            self._files.pipe_file(f"{address}/{_LISTING}", json.dumps(listing | {"sizes": sizes}).encode())
        self._prune(mark)

    def _refuse_the_parents(self, snapshot: Snapshot) -> None:
        """A fork that is started from its parent's config.yaml has that one's mirror, unless the user changes it."""
        record = RunFolder(self._parent).record() if self._parent else None
        if record and record["identity"].get("started") == snapshot.started:
            raise InputError(f"{_KEY}: {self._address} holds run.from itself; give the new run a mirror of its own")

    def _require_same_run(self, snapshot: Snapshot, started: str) -> None:
        if snapshot.started != started:
            raise InputError(f"{_KEY}: {self._address} holds another run; give each its own")

    def _prune(self, mark: str) -> None:
        whole = [snapshot.address for snapshot in self.snapshots()]
        with self._naming_errors("remove from"):
            for address in {*self._files.glob(f"{self._root}/step-*-{mark}????????")} - {*whole[-self._keep :]}:
                if address in whole:
                    self._files.rm_file(f"{address}/{_LISTING}")  # first, so that the rest no longer counts
                self._files.rm(address, recursive=True)

    @contextmanager
    def _naming_errors(self, verb: str) -> Iterator[None]:
        try:
            yield
        except InputError:
            raise
        except Exception as error:  # each file system has errors of its own
            cause = one_line(f"{type(error).__name__}: {error}", 400)
            raise InputError(f"{_KEY}: cannot {verb} {self._address}: {cause}") from None


class Uploader:
    """Sends checkpoints to the mirror from a thread. Of those that come while it is busy, only the newest goes."""

    def __init__(self, mirror: Mirror, folder: RunFolder, emit: Callable[[str, str], None]) -> None:
        self._mirror = mirror
        self._folder = folder
        self._emit = emit
        self._waiting: tuple[RunFolder, int] | None = None
        self._is_closed = False
        self._changed = threading.Condition()
        self.failure: str | None = None  # of the last upload
        self._thread = threading.Thread(target=self._work, daemon=True)
        self._thread.start()

    def send(self, step: int) -> None:
        """Sets the run aside as it is at the checkpoint of `step`, to be uploaded. Weights are linked, not copied."""
        folder = self._folder
        copy = RunFolder(partial_name(folder.path / "mirror"))
        linked = [
            folder.checkpoints.open(step).path,
            folder.best,
            *([folder.model] if folder.is_exported(step) else []),
        ]
        for file in (file for parent in linked for file in parent.rglob("*") if file.is_file()):
            target = copy.path / file.relative_to(folder.path)
            target.parent.mkdir(parents=True, exist_ok=True)
            link_or_copy(file, target)
        for name in (RECORD, CONFIG, EVENTS, *LOGS):
            if (folder.path / name).exists():
                shutil.copyfile(folder.path / name, copy.path / name)
        with self._changed:
            if self._waiting:
                shutil.rmtree(self._waiting[0].path)
            self._waiting = copy, step
            self._changed.notify()

    def close(self) -> None:
        """Waits until all that was sent has been uploaded."""
        with self._changed:
            self._is_closed = True
            self._changed.notify()
        self._thread.join()

    def _work(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._waiting or self._is_closed)
                if not self._waiting:
                    return
                copy, step = self._waiting
                self._waiting = None
            try:
                self._mirror.upload(copy, step)
                self.failure = None
            except (InputError, OSError) as error:
                self.failure = f"step {step} is saved in {self._folder.path}, but not mirrored: {error}"
                self._emit("mirror", self.failure)
            shutil.rmtree(copy.path, ignore_errors=True)  # what stays goes at the next start


@contextmanager
def mirroring(run: RunConfig, folder: RunFolder, emit: Callable[[str, str], None]) -> Iterator[Uploader | None]:
    """Yields the run's uploader, if it has a mirror. Waits for it at the end, and raises RunError if it failed last."""
    if not run.mirror:
        yield None
        return
    uploader = Uploader(Mirror(run), folder, emit)
    try:
        yield uploader
    finally:
        uploader.close()
    if uploader.failure:
        raise RunError(f"{uploader.failure}. The same command tries again")
