"""Copying a run's record, curves and models to a folder of the user's."""

from collections.abc import Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

from rlsys.errors import InputError, RunError
from rlsys.runs.folder import CONFIG, RECORD, RunFolder
from rlsys.runs.logs import EVENTS, EXAMPLES, METRICS
from rlsys.runs.view import RunView
from rlsys.utils.files import place_folder, staged_folder
from rlsys.utils.folders import is_litter

_FILES = (RECORD, CONFIG, METRICS, EVENTS, EXAMPLES)  # all that the report is made of
MODELS = ("model", "best")
_FETCHED = ".fetched"  # marks a copy, which a later fetch may overwrite


def fetch_run(run: RunView, destination: Path, models: Sequence[str]) -> RunFolder:
    """Copies a run's files, and the `models` among `model` and `best`. Returns the copy, which is whole or as it was.

    `destination` must be new, empty, or an earlier copy of the same run, whose models are then kept up to date too.
    Raises InputError.
    """
    record = run.record()
    if record is None:
        raise InputError(f"there is nothing to fetch of {run.path}: its job is {run.status().state}")
    _require_free(RunFolder(destination), record["identity"]["started"])
    copied = RunFolder(destination).record() or {}
    outdated = [
        model for model in MODELS if (destination / model).exists() and step_of(model, copied) != step_of(model, record)
    ]
    models = sorted({*models, *outdated})  # or the copy's record would be of other weights than it has
    files = [file for file in _FILES if run.files(file)]
    for model in models:
        paths = map(PurePosixPath, run.files(f"{model}/**/*"))
        # That also keeps `..` out, whatever the other side lists.
        found = [str(path) for path in paths if path.parts[0] == model and not any(map(is_litter, path.parts))]
        if not any(file.endswith(".safetensors") for file in found):
            when = "when the run finishes" if model == "model" else "after an evaluation of a trained step"
            raise InputError(f"--{model}: {run.path} has no {model}/ yet; that is written {when}")
        files += found
    with staged_folder(destination) as staged:
        (staged / _FETCHED).touch()
        for file in files:
            (staged / file).parent.mkdir(parents=True, exist_ok=True)
            with (staged / file).open("wb") as stream:
                stream.writelines(run.chunks(file))
        now = run.record() or {}
        if any(step_of(model, record) != step_of(model, now) for model in models):
            raise RunError(f"the job replaced a model in {run.path} while it was being fetched; fetch it again")
        place_folder(staged, destination)
    return RunFolder(destination)


def step_of(model: str, record: Mapping[str, Any]) -> int | None:
    """Returns the step whose weights `model` or `best` holds, by a run's `record`."""
    return record.get("exported_step") if model == "model" else (record.get("best") or {}).get("step")


def _require_free(destination: RunFolder, started: str) -> None:
    path = destination.path
    if not path.exists() or (path.is_dir() and all(is_litter(entry.name) for entry in path.iterdir())):
        return
    if not (path / _FETCHED).exists() or (destination.record() or {}).get("identity", {}).get("started") != started:
        raise InputError(f"{path} is neither empty nor an earlier fetch of this run; name a new folder")
