"""Episodes on disk: a manifest, and one NPZ file for each. Every fault is a ValueError that says where it is."""

import hashlib
import io
import json
import re
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib.npyio import NpzFile
from PIL import Image

from rlsys.config.data import DataConfig
from rlsys.data.column_names import plain_name
from rlsys.data.dataset import Attachments
from rlsys.errors import RunError
from rlsys.trajectory import Clip
from rlsys.utils.files import read_text, write_json
from rlsys.utils.folders import as_on_disk

MANIFEST = "manifest.json"
IMPORT_SETTINGS = "import.json"
SCHEMA_VERSION = 1
TRAIN = "train"
HELD_OUT = "eval"  # the split that rlsys writes; any other name than TRAIN is held out

_MOST_BYTES = 8 << 30  # of one episode, unpacked
_LARGEST_IN_FLOAT32 = 1 << 24  # it holds every whole number up to this
_FIELDS: dict[str, tuple[type, ...]] = {
    "id": (str, int),
    "episode_id": (str, int),
    "split": (str,),
    "file": (str,),
    "sha256": (str,),
    "frames": (int,),
}


@dataclass(frozen=True)
class Case:
    """One entry of a manifest."""

    id: str | int
    episode: tuple[str, str]  # the data set's name, and the episode's id in it
    split: str
    file: Path
    sha256: str
    frames: int

    @property
    def train(self) -> bool:
        return self.split == TRAIN


@dataclass(frozen=True)
class Episode:
    """The content of one NPZ file."""

    images: np.ndarray  # uint8 [frames, height, width, 3]
    actions: np.ndarray  # floats [frames, values]; row t leads to frame t + 1, and is NaN where it is not known
    instruction: str


def read_manifest(path: Path) -> list[Case]:
    """Returns the checked cases of the manifest at `path`, which is the file or its folder."""
    file = path / MANIFEST if path.is_dir() else path
    if not file.exists() and file.with_name(IMPORT_SETTINGS).exists():
        raise ValueError(f"the import into {file.parent} is unfinished; the same `rlsys world import` resumes it")
    try:
        manifest = json.loads(read_text(file), parse_float=_int_if_whole)
    except (json.JSONDecodeError, RecursionError) as error:
        raise ValueError(f"{file}: not valid JSON, as a manifest of episodes must be ({error})") from None
    if not isinstance(manifest, dict) or not isinstance(manifest.get("cases"), list):
        raise ValueError(f"{file}: a manifest is an object with schema_version, dataset and a list of cases")
    version = manifest.get("schema_version")
    if version != SCHEMA_VERSION:
        raise ValueError(f"{file}: the schema_version is {version!r}, and rlsys reads {SCHEMA_VERSION}")
    cases: dict[str, Case] = {}
    folder = file.parent.resolve()
    for number, entry in enumerate(manifest["cases"], 1):
        try:
            case = _case(entry, folder, str(manifest.get("dataset")))
            if cases.setdefault(str(case.id), case) is not case:
                raise ValueError(f"the id {case.id!r} stands twice")
        except ValueError as error:
            raise ValueError(f"{file}, case {number}: {error}") from None
    held_out = [case for case in cases.values() if not case.train]
    refuse_overlap([case for case in cases.values() if case.train], held_out)
    return list(cases.values())


def write_manifest(folder: Path, dataset: str, cases: list[dict[str, Any]], **further: Any) -> None:
    """Writes the manifest of the episodes in `folder`, with any `further` keys for a person to read."""
    write_json(folder / MANIFEST, {"schema_version": SCHEMA_VERSION, "dataset": dataset, "cases": cases, **further})


def episode_bytes(episode: Episode) -> bytes:
    """Returns the content of an episode's NPZ file, which is the same whenever the episode is."""
    stream = io.BytesIO()
    np.savez_compressed(stream, images=episode.images, actions=episode.actions, instruction=episode.instruction)
    return stream.getvalue()


def fit_frame(picture: Image.Image, size: tuple[int, int], crop: float) -> np.ndarray:
    """Returns the central `crop` of a picture's width and height, stretched to `size`, as uint8 [height, width, 3]."""
    left, top = picture.width * (1 - crop) / 2, picture.height * (1 - crop) / 2
    box = (left, top, picture.width - left, picture.height - top)
    return np.asarray(picture.convert("RGB").resize(size, Image.Resampling.BOX, box))


def refuse_overlap(train: Sequence[Case], held_out: Sequence[Case]) -> None:
    """Raises ValueError if a held-out case has the episode id or the content of a training case."""
    trained = {key: case for case in train for key in (case.episode, case.sha256)}
    for case in held_out:
        if twin := trained.get(case.episode) or trained.get(case.sha256):
            what = "content" if twin.sha256 == case.sha256 else f"episode_id, {case.episode[1]!r},"
            raise ValueError(f"the held-out case {case.id!r} has the same {what} as the training case {twin.id!r}")


def verified_bytes(file: Path, sha256: str) -> bytes:
    """Returns the content of `file`. Raises ValueError if it cannot be read, or does not have this `sha256`."""
    try:
        if not file.is_file():
            raise ValueError(f"{file} is missing")
        content = file.read_bytes()
    except OSError as error:
        raise ValueError(f"cannot read {file}: {error.strerror}") from None
    if hashlib.sha256(content).hexdigest() != sha256:
        raise ValueError(f"{file} does not have the sha256 that the manifest gives; it is damaged, or was changed")
    return content


def read_episode(file: Path, sha256: str) -> Episode:
    """Returns the episode in `file`. Raises ValueError if it is malformed, or does not have this `sha256`."""
    content = verified_bytes(file, sha256)
    try:
        return _episode(content)
    except ValueError as error:
        raise ValueError(f"{file}: {error}") from None


def read_clip(clip: Clip) -> np.ndarray:
    """Returns a clip's two seen frames and those that follow, as float32 in [0, 1]. Any fault is a RunError."""
    try:
        return read_episode(clip.file, clip.sha256).images[clip.start : clip.stop] / np.float32(255)
    except ValueError as error:
        raise RunError(f"{error}. Every node must see the episodes, unchanged") from None


def _int_if_whole(text: str) -> float:
    """Parses a JSON float, as an int if it is whole, since tables write 14 as 14.0."""
    number = float(text)
    return int(number) if number.is_integer() else number


def _case(entry: Any, folder: Path, dataset: str) -> Case:
    if not isinstance(entry, dict):
        raise ValueError(f"must be an object with {', '.join(_FIELDS)}")
    for name, types in _FIELDS.items():
        if type(entry.get(name)) not in types:
            wanted = "a whole number" if types == (int,) else "text"
            raise ValueError(f"{name} must be {wanted}, not {entry[name]!r:.80}" if name in entry else f"has no {name}")
    sha256 = entry["sha256"].strip().lower()
    if not re.fullmatch("[0-9a-f]{64}", sha256):
        raise ValueError("sha256 must be 64 hexadecimal digits")
    file = as_on_disk(folder / entry["file"].replace("\\", "/")).resolve()
    if not file.is_relative_to(folder):
        raise ValueError(f"the file {entry['file']!r} leads outside {folder}")
    split = entry["split"].strip().lower()
    if not split:
        raise ValueError(f"the split is empty; write {TRAIN!r}, or the name of a held-out split")
    return Case(entry["id"], (dataset, str(entry["episode_id"])), split, file, sha256, entry["frames"])


@contextmanager
def open_arrays(file: Path | io.BytesIO) -> Iterator[NpzFile]:
    """Yields the arrays of an NPZ file, which are never unpickled. Any fault in reading them is a ValueError."""
    try:
        with NpzFile(file, allow_pickle=False) as arrays:  # type: ignore[arg-type]
            assert arrays.zip
            if (size := sum(member.file_size for member in arrays.zip.infolist())) > _MOST_BYTES:
                raise ValueError(f"unpacks to {size >> 20:,} MiB, over the limit of {_MOST_BYTES >> 20:,}")
            yield arrays
    except (OSError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        raise ValueError(str(error)) from None


def _episode(content: bytes) -> Episode:
    with open_arrays(io.BytesIO(content)) as arrays:
        if lacking := [name for name in ("images", "actions") if name not in arrays]:
            raise ValueError(f"has no array {lacking[0]!r}")
        images, actions, instruction = (
            np.asarray(arrays.get(name, "")) for name in ("images", "actions", "instruction")
        )
    if images.dtype != np.uint8 or images.ndim != 4 or images.shape[-1] != 3 or not images.size:
        raise ValueError(f"images must be uint8 [frames, height, width, 3], not {images.dtype} {list(images.shape)}")
    if instruction.dtype.kind not in "US" or instruction.size != 1:
        raise ValueError(f"the instruction must be one text, not {instruction.dtype} {list(instruction.shape)}")
    text = instruction.item()
    return Episode(
        np.ascontiguousarray(images),
        action_rows(actions, len(images)),
        text.decode() if isinstance(text, bytes) else text,
    )


def action_rows(stored: np.ndarray, frames: int) -> np.ndarray:
    """Returns an episode's actions as floats [frames, values] in C order, from any type, byte and memory order."""
    rows = stored[:, None] if stored.ndim == 1 else stored
    if rows.dtype.kind not in "biuf" or rows.ndim != 2 or len(rows) not in (frames, frames - 1) or not rows.shape[1]:
        raise ValueError(
            f"actions must be numbers [{frames}, n] or [{frames - 1}, n], not {stored.dtype} {list(stored.shape)}"
        )
    # Large ids, such as bit masks of buttons, would merge in float32.
    has_large_ids = rows.dtype.kind in "iu" and (np.abs(rows.astype(np.float64)) > _LARGEST_IN_FLOAT32).any()
    actions = np.full((frames, rows.shape[1]), np.nan, np.float64 if has_large_ids else np.float32)
    actions[: len(rows)] = rows  # no frame follows the last, so its row is the one that may be absent
    return actions


def manifest_files(path: Path, data: DataConfig) -> Attachments | None:
    """Returns the manifest at `path` and its episodes, or None if it is no manifest."""
    manifest = path / MANIFEST if path.is_dir() else path
    return Attachments([manifest], _episode_files(manifest)) if _is_manifest(manifest, data) else None


def _is_manifest(path: Path, data: DataConfig) -> bool:
    """Whether the file is one JSON object with `cases`, and not rows of prompts that have such a column."""
    from rlsys.data.tables.sources import prompt_names  # which imports pyarrow, of no use to a reward worker

    text = read_text(path) if path.suffix.lower() == ".json" and path.is_file() else ""
    if not text.lstrip().startswith("{"):
        return False
    with suppress(ValueError, RecursionError):  # one object a line; otherwise the table's reader has the message
        content = json.loads(text)
        return "cases" in content and {*map(plain_name, content)}.isdisjoint(prompt_names(data))
    return False


def _episode_files(manifest: Path) -> list[Path]:
    """Returns the files of the manifest's cases. Raises ValueError for one that holds no episode."""
    files = [manifest.parent / case.file.relative_to(manifest.parent.resolve()) for case in read_manifest(manifest)]
    for file in files:
        try:
            with zipfile.ZipFile(file) as archive:
                archive.getinfo("images.npy")
        except OSError as error:
            raise ValueError(f"cannot read {file}: {error.strerror}") from None
        except (zipfile.BadZipFile, KeyError):
            raise ValueError(f"{manifest} names {file}, which is no NPZ file with an array 'images'") from None
    return files
