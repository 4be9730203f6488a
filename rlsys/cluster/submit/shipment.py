"""Which of the user's files a job takes to the cluster, and the list of them that `rlsys submit` shows."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from rlsys.cluster.submit.jobs import check_upload
from rlsys.config.paths import PathRole, function_specs, map_paths
from rlsys.config.schema import Config
from rlsys.data.attachments import attachments
from rlsys.data.dataset import Attachments
from rlsys.errors import InputError, blaming
from rlsys.kinds import detect_kind, kind_classes
from rlsys.utils.functions import local_imports, split_spec
from rlsys.utils.imports import is_installed
from rlsys.utils.model_files import fetch_file, is_model_local

_MOST_NAMED = 10  # of the files in a data folder; more are counted


@dataclass(frozen=True)
class Shipment:
    """The user's files that go to the cluster with a job, and those that do not."""

    modules: list[Path]  # of a `module:function` in the current folder
    files: list[Path] = field(default_factory=list)  # data and function files, by the paths that lead to them
    left: dict[str, str] = field(default_factory=dict)  # by key, the paths that the cluster must have itself
    listing: list[str] = field(default_factory=list)  # lines for the user


def find_shipment(config: Config, shared: Sequence[Path]) -> Shipment:
    """Returns what the job takes along, which is nothing of the `shared` folders. Raises InputError."""
    packages = {source.partition(".")[0] for source in _module_names(config)} - {"rlsys"}
    shipment = Shipment(_importable(local_imports(Path.cwd(), packages), Path.cwd()))
    shipment.listing.extend(f"Shipping a module: {_shown(file)}" for file in shipment.modules)
    with_kind = replace(config, model=replace(config.model, kind=_model_kind(config)))

    def add(key: str, role: PathRole, value: str) -> str:
        path = Path(value)
        if is_never_shipped(role, value, shared):
            if path.is_absolute() and role != "output":
                shipment.left[key] = value
                shipment.listing.append(f"Not shipped, so every node must see it: {key}, {value}")
        elif not path.exists():
            raise InputError(f"{key}: no file {value}. If only the cluster has it, name its folder with --shared")
        elif role == "data":
            with blaming(key):
                which, _, place = key.removeprefix("data.").partition(".")
                source = with_kind.data.sources(which)[int(place.removesuffix(".path") or 0)]
                data = attachments(with_kind.for_source(which, source), which)
            shipment.files.extend(data.files + data.media)
            shipment.listing.extend(_list_data(key, path, data))
            if data.media and with_kind.model.kind == "auto":
                shipment.listing.append(
                    f"The kind of {config.model.path} is not known here. With model.kind=text, no images are shipped."
                )
        else:
            with blaming(key):
                function_file, *imported = local_imports(path)
            files = [function_file, *_importable(imported, path.parent)]
            shipment.files.extend(files)
            shipment.listing.extend(f"Shipping {key}: {_shown(file)}" for file in files)
        return value

    map_paths(config, add)
    # Before anything is copied. Ray does not compress, so the archive can only be larger.
    check_upload(sum(file.stat().st_size for file in {*shipment.files, *shipment.modules}))
    return shipment


def is_never_shipped(role: PathRole, value: str, shared: Sequence[Path]) -> bool:
    """Returns whether a path of the config is a model, an output, a hub name, or within a `shared` folder."""
    return (
        role in ("model", "folder", "output")
        or not Path(value).is_absolute()
        or any(Path(value).is_relative_to(folder) for folder in shared)
    )


def _model_kind(config: Config) -> Any:
    """Returns the model's kind without fetching its weights, or `auto` where only the cluster can tell."""
    model = config.model
    if model.kind != "auto":
        return model.kind
    if Path(model.path).is_absolute() and not Path(model.path).is_dir():
        return "auto"
    if is_model_local(model.path, model.revisions):
        return detect_kind(config, model.folder())
    folder = _fetch_configs(model.path, model.revisions.get(model.path))
    return "auto" if folder is None else detect_kind(config, folder)


def _fetch_configs(name: str, revision: str | None) -> Path | None:
    """Returns a folder with the small files that tell a hub model's kind, or None if the hub gives none."""
    try:
        config_file = fetch_file(name, "config.json", "model.path", revision, required=True)
        assert config_file is not None
        folder = config_file.parent  # named by its commit
        for kind in kind_classes().values():
            if kind.settings_file:
                fetch_file(name, kind.settings_file, "model.path", folder.name)
    except InputError:
        return None  # the cluster may have a network or a token that this machine lacks
    return folder


def _module_names(config: Config) -> list[str]:
    """Returns the module of each `module:function`."""
    sources = [split_spec(spec)[0] for spec in function_specs(config)]
    return [source for source in sources if source and not source.endswith(".py")]


def _importable(files: Iterable[Path], folder: Path) -> list[Path]:
    """Returns those of the Python files in `folder` that an import can reach."""
    kept = []
    for file in files:
        parts = file.relative_to(folder).parts
        name = parts[0].removesuffix(".py")
        is_hidden = any(part.startswith(".") for part in parts)
        # `import wandb` loads the library, and not a folder of that name which has no __init__.py.
        is_plain_folder = len(parts) > 1 and not (folder / name / "__init__.py").exists()
        is_library = name in sys.stdlib_module_names or (is_plain_folder and is_installed(name))
        if not is_hidden and not is_library:
            kept.append(file)
    return kept


def _list_data(key: str, source: Path, data: Attachments) -> Iterator[str]:
    """Yields a line for each file. Only where the data's own folder gives many are they counted instead."""
    folder = source if source.is_dir() else source.parent
    real_folder = folder.resolve()
    for noun, files in {"data files": data.files, "images or episodes": data.media}.items():
        is_inside = {file: file.resolve().is_relative_to(real_folder) for file in files}
        inside = [file for file in is_inside if is_inside[file]]
        if len(inside) > _MOST_NAMED:
            yield f"Shipping {key}: {len(inside):,} {noun} in {folder}"
        else:
            yield from (f"Shipping {key}: {file}" for file in inside)
        outside = [file for file in is_inside if not is_inside[file]]
        yield from (f"Shipping {key}, from outside its folder: {file.resolve()}" for file in outside)
    if data.not_images:
        first, *others = data.not_images
        more = f" and {len(others):,} more" if others else ""
        yield f"Not shipped, as it is no image: {key}, {first}{more}"


def _shown(file: Path) -> str:
    """Returns the path, with where its links lead."""
    return str(file) if file.resolve() == file else f"{file} -> {file.resolve()}"
