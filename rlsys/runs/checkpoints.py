"""The checkpoints of a run. Each is a folder that is complete or absent."""

import json
import re
import uuid
import zlib
from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rlsys.errors import InputError
from rlsys.utils.files import Digests, atomic_folder, digest, link_or_copy, remove_folder, write_json
from rlsys.utils.formats import CHECKPOINT_FORMAT, DamagedFile, read_versioned

_MANIFEST = "checkpoint.json"


@dataclass
class Checkpoint:
    """One checkpoint's manifest. The position in the data and all random streams follow from `step` and the seed."""

    path: Path
    step: int
    learner: dict[str, int] = field(default_factory=dict)
    versions: list[int] = field(default_factory=list)  # older weights that the schedule still needs
    log_sizes: dict[str, int] = field(default_factory=dict)  # bytes of each log at this step
    files: Digests = field(default_factory=dict)  # each file's digest, from the worker that wrote it

    def fill_from(self, source: "Checkpoint", first_version: int) -> None:
        """Takes the learners' state from another run's checkpoint, with its older weights from `first_version` on."""
        self.learner = source.learner | {"skipped_in_a_row": 0}
        self.versions = [version for version in source.versions if version >= first_version]
        unused = tuple(f"version-{version}-" for version in source.versions if version < first_version)
        self.files = {name: written for name, written in source.files.items() if not name.startswith(unused)}
        for name in self.files:
            link_or_copy(source.path / name, self.path / name)


class Checkpoints:
    """Lists, verifies, writes and prunes the checkpoints in a run folder."""

    def __init__(self, run_dir: Path) -> None:
        self.folder = run_dir / "checkpoints"
        self._verified: set[Path] = set()

    def steps(self) -> list[int]:
        """Returns the steps that have a checkpoint, oldest first."""
        matches = (re.fullmatch(r"step-(\d+)", path.name) for path in self.folder.glob("step-*"))
        return sorted(int(match[1]) for match in matches if match)

    def find(self, step: int | None) -> int:
        """Returns `step`, or without one the newest checkpoint's. Raises InputError if there is no such checkpoint."""
        steps = self.steps()
        if not steps or step not in (None, *steps):
            wanted = "" if step is None else f" of step {step}"
            others = f"; it has {steps}" if steps else ""
            raise InputError(f"run.dir: {self.folder} has no checkpoint{wanted}{others}")
        return steps[-1] if step is None else step

    def open(self, step: int | None = None) -> Checkpoint:
        """Returns the checkpoint of a step, by default the newest. Raises DamagedFile if a checksum does not match."""
        path = self._path(self.find(step))
        manifest = read_versioned(path / _MANIFEST, CHECKPOINT_FORMAT)
        if manifest.pop("crc32", None) != _checksum(manifest):
            raise DamagedFile(f"run.dir: {path / _MANIFEST} is not as it was written")
        if path not in self._verified:
            on_disk = _digests(path)
            if wrong := [name for name, written in manifest["files"].items() if on_disk.get(name) != written]:
                raise DamagedFile(f"run.dir: {path / wrong[0]} is missing, or not as it was written")
            self._verified.add(path)
        return Checkpoint(path, **{key: manifest[key] for key in ("step", "learner", "versions", "log_sizes", "files")})

    def newest_undamaged(self) -> tuple[Checkpoint | None, dict[int, str]]:
        """Returns the newest undamaged checkpoint or None, and by step what is wrong with each newer one.

        Raises DamagedFile if there are checkpoints, and all are damaged.
        """
        damaged: dict[int, str] = {}
        for step in reversed(self.steps()):
            try:
                return self.open(step), damaged
            except DamagedFile as error:
                damaged[step] = str(error).removeprefix("run.dir: ")
        if damaged:
            raise DamagedFile(f"run.dir: no checkpoint is whole: {'; '.join(damaged.values())}")
        return None, damaged

    def set_aside(self, step: int) -> Path:
        """Renames a damaged checkpoint so that it is no longer listed, and returns its new path."""
        path = self._path(step)
        return path.rename(path.with_name(f"damaged-{path.name}-{uuid.uuid4().hex[:8]}"))

    def remove(self, step: int) -> None:
        """Removes a checkpoint, unless it is a link or holds a file of the user's."""
        if _is_all_ours(self._path(step)):
            remove_folder(self._path(step))

    def forget_verified(self) -> None:
        """Makes `open` verify each checkpoint's files again."""
        self._verified.clear()

    @contextmanager
    def writing(self, step: int, keep: int, finished: Collection[int] = ()) -> Iterator[Checkpoint]:
        """Yields a checkpoint to fill in. Once it is on disk, removes all but the newest `keep` and the `finished`."""
        with atomic_folder(self._path(step)) as folder:
            checkpoint = Checkpoint(folder, step)
            yield checkpoint
            manifest = {key: value for key, value in vars(checkpoint).items() if key != "path"}
            manifest = {"format_version": CHECKPOINT_FORMAT, **manifest}
            write_json(folder / _MANIFEST, manifest | {"crc32": _checksum(manifest)})
        self._verified.add(self._path(step))
        for old in self.steps()[:-keep]:
            if old not in finished:
                self.remove(old)

    def _path(self, step: int) -> Path:
        return self.folder / f"step-{step:06}"


def _is_all_ours(checkpoint: Path) -> bool:
    """Returns False for a link, and for a checkpoint that holds a file which rlsys did not write."""
    try:
        written = {_MANIFEST, *read_versioned(checkpoint / _MANIFEST, CHECKPOINT_FORMAT).get("files", ())}
    except DamagedFile:
        return False
    return not checkpoint.is_symlink() and all(file.name in {*written, ".DS_Store"} for file in checkpoint.iterdir())


def _checksum(manifest: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(manifest, sort_keys=True).encode())


def _digests(folder: Path) -> Digests:
    files = [file for file in folder.iterdir() if file.is_file()]
    with ThreadPoolExecutor(8) as threads:
        return dict(zip((file.name for file in files), threads.map(digest, files), strict=True))
