"""The folder that a job takes to the cluster: its config, its data and functions, and this rlsys.

Ray unpacks it on every node, readable by all, and keeps it there as a cache. So it holds no secret.
"""

import copy
import hashlib
import os
import shutil
from pathlib import Path

from rlsys.cluster.submit.entry import CONFIG, FILES
from rlsys.cluster.submit.shipment import Shipment, is_never_shipped
from rlsys.config.loading import to_yaml
from rlsys.config.paths import PathRole, map_paths
from rlsys.config.schema import Config
from rlsys.errors import InputError
from rlsys.runs.folder import INPUTS
from rlsys.utils.folders import users_files

_PACKAGE = Path(__file__).parents[2]
# What a run reads of the package, beside its modules.
_PACKAGE_DATA = ("reporting/*.html", "model/kernels/*.cpp", "model/kernels/*.h")


def pack_job(folder: Path, config: Config, shipment: Shipment) -> Path | None:
    """Fills `folder` with the config, the `shipment` and this rlsys.

    Returns the place in the run folder where the packed config expects the shipped files, or None if there are none.
    """
    config = copy.deepcopy(config)
    inputs = None
    if shipment.files:
        root, digest = _pack_files(folder / FILES, config, shipment)
        inputs = Path(config.run.dir, INPUTS, digest)

        def path_on_cluster(key: str, role: PathRole, value: str) -> str:
            if value in shipment.left.values() or is_never_shipped(role, value, ()):
                return value
            return str(inputs / Path(value).relative_to(root))

        map_paths(config, path_on_cluster)
    for module in shipment.modules:
        _copy(module, folder / module.relative_to(Path.cwd()))
    pack_rlsys(folder)
    config.cluster.address = None
    (folder / CONFIG).write_text(to_yaml(config), encoding="utf-8")
    return inputs


def pack_rlsys(folder: Path) -> None:
    """Copies this rlsys into `folder`, so that what was validated is what runs. A checkout's other files stay out."""
    for file in users_files(_PACKAGE):
        name = file.relative_to(_PACKAGE)
        is_module = file.suffix == ".py" and file.with_name("__init__.py").exists()
        if is_module or any(map(name.match, _PACKAGE_DATA)):
            _copy(file, folder / "rlsys" / name)


def _pack_files(destination: Path, config: Config, shipment: Shipment) -> tuple[Path, str]:
    """Copies the files, in the same places relative to each other, as rows and manifests name them so.

    Returns the folder that `destination` stands for, and a digest of the names and contents.
    """
    sources: dict[Path, Path] = {}  # by path without `..`, which after a link leads elsewhere than it seems to
    for file in shipment.files:
        other = sources.setdefault(_normalised(file), file)
        if not other.samefile(file):
            raise InputError(f"data: {other} and {file} are two files, which would be shipped under one name")
    data_paths = [source.path for which in ("train", "eval") for source in config.data.sources(which)]
    data_paths = [path for path in data_paths if path not in shipment.left.values()]
    folders = {path for path in map(Path, data_paths) if path.is_absolute() and path.is_dir()}
    # A path such as `a/../b.png` needs the folders that it passes through.
    steps_up = {parent for file in shipment.files for parent in file.parents if parent.name == ".."}
    folders |= {_normalised(path) for step_up in steps_up for path in (step_up, step_up.parent)}
    root = Path(os.path.commonpath([*folders, *(path.parent for path in sources)]))

    for path in folders:
        (destination / path.relative_to(root)).mkdir(parents=True, exist_ok=True)
    digest = hashlib.sha256()
    for path, source in sorted(sources.items()):
        name = path.relative_to(root)
        _copy(source, destination / name)
        digest.update(bytes(name) + b"\0" + hashlib.sha256((destination / name).read_bytes()).digest())
    return root, digest.hexdigest()[:12]


def _normalised(path: Path) -> Path:
    return Path(os.path.normpath(path))


def _copy(source: Path, destination: Path) -> None:
    destination.parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(source, destination)
