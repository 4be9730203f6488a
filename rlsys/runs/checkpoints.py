"""The checkpoints of a run. Each is a folder that is complete or absent."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from rlsys.errors import InputError
from rlsys.files import atomic_folder, remove_folder, write_json
from rlsys.formats import CHECKPOINT_FORMAT, read_versioned

_MANIFEST = "checkpoint.json"


@dataclass
class Checkpoint:
    """The place in the data and all random streams follow from `step` and the run's seed."""

    path: Path
    step: int
    learner: dict[str, int] = field(default_factory=dict)
    versions: list[int] = field(default_factory=list)  # older weights that the schedule still needs
    log_sizes: dict[str, int] = field(default_factory=dict)  # bytes of each log at this step


class Checkpoints:
    def __init__(self, run_dir: Path) -> None:
        self.folder = run_dir / "checkpoints"

    def steps(self) -> list[int]:
        found = (re.fullmatch(r"step-(\d+)", path.name) for path in self.folder.glob("step-*"))
        return sorted(int(match[1]) for match in found if match)

    def open(self, step: int | None = None) -> Checkpoint:
        """The checkpoint of a step, by default the newest."""
        steps = self.steps()
        if not steps or step not in (None, *steps):
            wanted = "" if step is None else f" of step {step}"
            raise InputError(f"{self.folder} has no checkpoint{wanted}" + (f"; it has {steps}" if steps else ""))
        path = self._path(steps[-1] if step is None else step)
        manifest = read_versioned(path / _MANIFEST, CHECKPOINT_FORMAT)
        for name, size in manifest["files"].items():
            if not (path / name).is_file() or (path / name).stat().st_size != size:
                raise InputError(
                    f"run.dir: {path / name} is missing or cut short; move {path} away to use the checkpoint before it"
                )
        return Checkpoint(path, manifest["step"], manifest["learner"], manifest["versions"], manifest["log_sizes"])

    @contextmanager
    def writing(self, step: int, keep: int) -> Iterator[Checkpoint]:
        """Yields a checkpoint to fill in. Older ones go only once it is on disk."""
        with atomic_folder(self._path(step)) as folder:
            checkpoint = Checkpoint(folder, step)
            yield checkpoint
            manifest = {key: value for key, value in vars(checkpoint).items() if key != "path"}
            files = {file.name: file.stat().st_size for file in sorted(folder.iterdir())}
            write_json(folder / _MANIFEST, {"format_version": CHECKPOINT_FORMAT, **manifest, "files": files})
        for old in self.steps()[:-keep]:
            remove_folder(self._path(old))

    def _path(self, step: int) -> Path:
        return self.folder / f"step-{step:06}"
