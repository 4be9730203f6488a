"""The folder that a job takes to the cluster: its config, its data and functions, and this rlsys."""

import copy
import hashlib
import os
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from rlsys.config import Config
from rlsys.config.loading import to_yaml
from rlsys.config.paths import Kind, function_specs, map_paths
from rlsys.config.secrets import FORWARDED
from rlsys.data.attachments import attachments
from rlsys.errors import InputError
from rlsys.files import write_json
from rlsys.functions import local_imports, split_spec
from rlsys.runs.folder import INPUTS
from rlsys.submission.entry import CONFIG, FILES, JOB

MOST_BYTES = 400 << 20  # Ray takes 500 MiB


@dataclass(frozen=True)
class Shipment:
    files: list[Path]
    left: dict[str, str]  # by key, the paths that the cluster must have itself
    modules: list[Path]  # of a `module:function` in the current folder


def find_shipment(config: Config, shared: Sequence[Path]) -> Shipment:
    files, left = list[Path](), {}

    def note(key: str, kind: Kind, value: str) -> str:
        if _stays(kind, value, shared):
            if Path(value).is_absolute() and key not in ("run.dir", "world.cache"):
                left[key] = value
        elif not Path(value).exists():
            raise InputError(f"{key}: no file {value}. If only the cluster has it, name its folder with --shared")
        else:
            try:
                files.extend(attachments(config.data, key[5:]) if kind == "data" else local_imports(Path(value)))
            except ValueError as error:
                raise InputError(f"{key}: {error}") from None
        return value

    map_paths(config, note)
    files = sorted({Path(os.path.normpath(file)) for file in files})
    if (size := sum(file.stat().st_size for file in files)) > MOST_BYTES:
        raise InputError(
            f"data: {size >> 20:,} MiB is too much to ship ({MOST_BYTES >> 20} at most); put it on storage that the "
            "nodes share, and name that folder with --shared"
        )
    return Shipment(files, left, _local_modules(config))


def pack_job(folder: Path, config: Config, shipment: Shipment, environment: Mapping[str, str]) -> None:
    """The files keep their places relative to each other, as rows and manifests name them so."""
    config, inputs = copy.deepcopy(config), None
    if shipment.files:
        folders = [
            Path(own) for own in (config.data.train, config.data.eval) if own and own not in shipment.left.values()
        ]
        folders = [own for own in folders if own.is_absolute() and own.is_dir()]
        root, digest = Path(os.path.commonpath([*folders, *(file.parent for file in shipment.files)])), hashlib.sha256()
        for file in shipment.files:
            _copy(file, folder / FILES / (name := file.relative_to(root)))
            digest.update(bytes(name) + b"\0" + hashlib.sha256(file.read_bytes()).digest())
        inputs = Path(config.run.dir, INPUTS, digest.hexdigest()[:12])

        def moved(key: str, kind: Kind, value: str) -> str:
            stays = value in shipment.left.values() or _stays(kind, value, ())
            return value if stays else str(inputs / Path(value).relative_to(root))

        map_paths(config, moved)
    for module in shipment.modules:
        _copy(module, folder / module.relative_to(Path.cwd()))
    config.cluster.address = None
    (folder / CONFIG).write_text(to_yaml(config), encoding="utf-8")
    pack_command(folder, ["train", CONFIG], environment, inputs)


def pack_command(
    folder: Path, arguments: list[str], environment: Mapping[str, str], inputs: Path | None = None
) -> None:
    """The cluster runs this copy of rlsys, so that what was validated is what runs."""
    ignored = shutil.ignore_patterns("__pycache__")
    shutil.copytree(Path(__file__).parents[1], folder / "rlsys", ignore=ignored, dirs_exist_ok=True)
    environment = {**environment, FORWARDED: " ".join(environment)}
    write_json(folder / JOB, {"arguments": arguments, "environment": environment, "inputs": inputs and str(inputs)})


def _stays(kind: Kind, value: str, shared: Sequence[Path]) -> bool:
    return (
        kind in ("model", "folder")
        or not Path(value).is_absolute()
        or any(Path(value).is_relative_to(folder) for folder in shared)
    )


def _local_modules(config: Config) -> list[Path]:
    sources = {split_spec(spec)[0] for spec in function_specs(config)}
    names = {source.partition(".")[0] for source in sources if source and not source.endswith(".py")}
    return local_imports(Path.cwd(), names - {"rlsys"})


def _copy(source: Path, destination: Path) -> None:
    destination.parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(source, destination)
