"""`rlsys submit --pip`: the libraries that Ray installs for one job, on top of those that the nodes have."""

import re
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement

from rlsys.config.secrets import credentials_in_urls
from rlsys.errors import InputError, blaming
from rlsys.utils.files import digest, read_text

_FOLDER = "wheels"  # in the job's upload
_UPLOAD = "${RAY_RUNTIME_ENV_CREATE_WORKING_DIR}"  # where Ray has unpacked that, as it tells pip
_ARCHIVES = (".whl", ".tar.gz")
_INCLUDE = re.compile(r"(?:-r|--requirement[ =])\s*(.+)")
_LOCAL_OPTION = re.compile(r"(?:-[cef]|--(?:constraint|editable|find-links)[ =])\s*(?!/|\S*://)\S")
_VARIABLE = re.compile(r"\$\{[A-Z0-9_]+\}")  # pip reads it on each node


@dataclass(frozen=True)
class Dependencies:
    """Lines of a requirements file that hold on any node, and the files that some of them name."""

    requirements: list[str] = field(default_factory=list)
    archives: dict[str, Path] = field(default_factory=dict)  # by their paths in the upload

    def pack(self, folder: Path) -> None:
        """Copies the archives into the folder that a job takes along."""
        for name, file in self.archives.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, folder / name)


def find_dependencies(given: Sequence[str]) -> Dependencies:
    """Takes requirements, paths of wheels and paths of requirements files. Raises InputError for one that cannot go."""
    dependencies = Dependencies()
    for entry in given:
        path = Path(entry)
        is_list = path.suffix.lower() in (".txt", ".in")
        for line, folder, where in _lines_of(path, ()) if is_list else [(entry.strip(), Path.cwd(), "--pip")]:
            dependencies.requirements.append(_portable(line, folder, where, dependencies.archives))
    return dependencies


def _lines_of(file: Path, including: tuple[Path, ...]) -> Iterator[tuple[str, Path, str]]:
    """Yields each line of a requirements file and of those that it includes, with its folder and its place in words."""
    if file.resolve() in including:
        raise InputError(f"--pip: {file} includes itself")
    with blaming("--pip"):
        lines = read_text(file).splitlines()
    begun = ""
    for number, text in enumerate([*lines, ""], 1):
        line = begun + re.sub(r"(^|\s)#.*", "", text).strip()
        begun = line.removesuffix("\\") if line.endswith("\\") else ""
        if begun or not line:
            continue
        if (included := _INCLUDE.fullmatch(line)) and "://" not in line:
            yield from _lines_of(file.parent / included[1], (*including, file.resolve()))
        else:
            yield line, file.parent, f"--pip: {file}, line {number}"


def _portable(line: str, folder: Path, where: str, archives: dict[str, Path]) -> str:
    """Returns a line as the nodes need it, and adds any archive that it names to `archives`."""
    if credentials_in_urls(re.sub(rf"://[^/@\s]*{_VARIABLE.pattern}@", "://", line)):
        raise InputError(
            f"{where}: a URL holds a login, which Ray would show in its dashboard. Put it in the nodes' pip.conf, or "
            "write ${NAME} for a variable that they have"
        )
    if "://" in line or (line.startswith("-") and not _LOCAL_OPTION.match(line)):
        return line
    if line.endswith(_ARCHIVES):
        file = folder / Path(line).expanduser()
        if not file.is_file():
            raise InputError(f"{where}: no file {file}")
        # Ray reuses an environment whose lines are the same, so the line must change with the content.
        name = f"{_FOLDER}/{digest(file)['crc32']:08x}/{file.name}"
        archives[name] = file
        return f"{_UPLOAD}/{name}"
    try:
        Requirement(line.partition(" --")[0])
    except InvalidRequirement:
        raise InputError(
            f"{where}: {line!r} is not a requirement such as sympy>=1.12, a wheel or a requirements file (.txt). For "
            "a project of your own, build a wheel and name that"
        ) from None
    return line
