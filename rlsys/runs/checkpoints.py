"""The checkpoints of a run. Each is a folder that is complete or absent."""

import json
import re
import uuid
import zlib
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from rlsys.errors import InputError
from rlsys.utils.files import Digests, atomic_folder, digest, link_or_copy, remove_folder, write_json
from rlsys.utils.formats import CHECKPOINT_FORMAT, DamagedFile, read_versioned

_MANIFEST = "checkpoint.json"
_RECEIPT = "receipt-"


@dataclass
class Checkpoint:
    """One checkpoint's manifest. Later prompts and random streams follow from the seed, `step` and `driver`."""

    path: Path
    step: int
    learner: dict[str, int] = field(default_factory=dict)
    versions: list[int] = field(default_factory=list)  # older weights that the schedule still needs
    log_sizes: dict[str, int] = field(default_factory=dict)  # bytes of each log at this step
    files: Digests = field(default_factory=dict)  # each file's digest, from the worker that wrote it
    driver: dict[str, Any] = field(default_factory=dict)  # the driver's state, under a key for each of its owners

    def has_receipts(self, ranks: int) -> bool:
        """Returns whether that many ranks have written their files."""
        return sum(1 for _ in self.path.glob(f"{_RECEIPT}*")) == ranks

    def take_receipts(self) -> None:
        """Takes the digests of the files from the ranks' receipts, and removes those."""
        for receipt in sorted(self.path.glob(f"{_RECEIPT}*")):
            self.files |= json.loads(receipt.read_bytes())
            receipt.unlink()

    def fill_from(self, source: "Checkpoint", first_version: int) -> None:
        """Takes the learners' state from another run's checkpoint, with its older weights from `first_version` on."""
        self.learner = source.learner | {"skipped_in_a_row": 0}
        self.versions = [version for version in source.versions if version >= first_version]
        unused = tuple(f"version-{version}-" for version in source.versions if version < first_version)
        self.files = {name: written for name, written in source.files.items() if not name.startswith(unused)}
        for name in self.files:
            link_or_copy(source.path / name, self.path / name)


class Checkpoints:
    """Lists, opens, writes and prunes the checkpoints in a run folder."""

    def __init__(self, run_dir: Path) -> None:
        self.folder = run_dir / "checkpoints"
        self._rejected: dict[int, str] = {}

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
        """Returns the checkpoint of a step, by default the newest. Raises DamagedFile if a file has another size.

        Whoever reads a file checks its content, and may `reject` the checkpoint.
        """
        checkpoint = self.manifest(step)
        if damage := self._rejected.get(checkpoint.step):
            raise DamagedFile(f"run.dir: {damage}")
        for name, written in checkpoint.files.items():
            file = checkpoint.path / name
            if not file.is_file() or file.stat().st_size != written["bytes"]:
                raise DamagedFile(f"run.dir: {_not_as_written(file)}")
        return checkpoint

    def reject(self, step: int, damage: str) -> None:
        """Makes `open` raise for a checkpoint in which this `damage` has been found."""
        self._rejected[step] = damage

    def manifest(self, step: int | None) -> Checkpoint:
        """Does as `open`, without looking at the files of tensors."""
        path = self._path(self.find(step))
        manifest = read_versioned(path / _MANIFEST, CHECKPOINT_FORMAT)
        if manifest.pop("crc32", None) != _checksum(manifest):
            raise DamagedFile(f"run.dir: {path / _MANIFEST} is not as it was written")
        return Checkpoint(
            path, **{spec.name: manifest[spec.name] for spec in fields(Checkpoint) if spec.name in manifest}
        )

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
        self._rejected.pop(step, None)
        path = self._path(step)
        return path.rename(path.with_name(f"damaged-{path.name}-{uuid.uuid4().hex[:8]}"))

    def remove(self, step: int) -> None:
        """Removes a checkpoint, unless it is a link or holds a file of the user's."""
        if _is_all_ours(self._path(step)):
            remove_folder(self._path(step))

    @contextmanager
    def writing(self, step: int, keep: int, finished: Collection[int] = ()) -> Iterator[Checkpoint]:
        """Yields a checkpoint to fill in. Once it is on disk, removes all but the newest `keep` and the `finished`."""
        with atomic_folder(self._path(step)) as folder:
            checkpoint = Checkpoint(folder, step)
            yield checkpoint
            manifest = {key: value for key, value in vars(checkpoint).items() if key != "path"}
            manifest = {"format_version": CHECKPOINT_FORMAT, **manifest}
            write_json(folder / _MANIFEST, manifest | {"crc32": _checksum(manifest)})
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


def leave_receipt(staged: Path, rank: int, files: Digests) -> None:
    """Records that a rank has written all its `files` of a checkpoint."""
    write_json(staged / f"{_RECEIPT}{rank}", files)


def damage_of(file: Path, written: Mapping[str, int]) -> str | None:
    """Reads a checkpoint's file through, and returns what is wrong with it, given its digest when it was `written`."""
    return None if file.is_file() and digest(file) == written else _not_as_written(file)


def require_intact(file: Path) -> None:
    """Reads a file through, and raises DamagedFile unless it is as a manifest beside it says, if there is one."""
    if (file.parent / _MANIFEST).exists():
        written = read_versioned(file.parent / _MANIFEST, CHECKPOINT_FORMAT)["files"].get(file.name, {})
        if damage := damage_of(file, written):
            raise DamagedFile(f"run.dir: {damage}")


def _not_as_written(file: Path) -> str:
    return f"{file} is missing, or not as it was written"
