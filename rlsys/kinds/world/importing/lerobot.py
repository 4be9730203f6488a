"""LeRobot data sets. In v2 each episode has files of its own; in v3 several lie end to end in one."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow
import pyarrow.compute
import pyarrow.parquet
from PIL import Image

from rlsys.data.images import decode_image
from rlsys.errors import InputError
from rlsys.kinds.world.importing.decoding import frames_at
from rlsys.kinds.world.importing.source import (
    Choices,
    Recording,
    Source,
    Steps,
    choose_actions,
    choose_camera,
    joined_actions,
    split_named,
)
from rlsys.utils.files import read_lines, read_text

INFO = Path("meta/info.json")
_BOOKKEEPING = ("timestamp", "frame_index", "episode_index", "index", "task_index")


@dataclass(frozen=True)
class _Episode:
    """Where the data set's metadata says that an episode is."""

    index: int
    length: int
    tasks: Sequence[str] | str
    table: Path
    video: Path | None  # None where the frames are images in the table
    start: float  # seconds into that video


def open_lerobot(folder: Path, choices: Choices) -> Source:
    """Returns the episodes of the data set in `folder`."""
    try:
        info = json.loads(read_text(folder / INFO))
        version = str(info["codebase_version"])
        if not version.startswith(("v2.", "v3.")):
            raise InputError(f"SOURCE: {folder} is a LeRobot data set of {version}, and rlsys reads v2 and v3")
        types = {name: feature["dtype"] for name, feature in info["features"].items()}
        camera = choose_camera([name for name in types if types[name] in ("video", "image")], choices)
        numeric = [name for name in types if types[name].startswith(("float", "int", "uint", "bool"))]
        actions = choose_actions([name for name in numeric if name not in _BOOKKEEPING], choices)
        list_episodes = _episodes_v2 if version.startswith("v2.") else _episodes_v3
        episodes = list(list_episodes(folder, info, camera if types[camera] == "video" else None))
        splits = _splits(info.get("splits") or {})
        fps = float(info["fps"])
        absent = info["total_episodes"] - len(episodes)
    except InputError:
        raise
    except (ValueError, LookupError, TypeError, AttributeError, OSError, pyarrow.ArrowException) as error:
        raise InputError(f"SOURCE: {folder / INFO.parent} is damaged ({type(error).__name__}: {error})") from None
    recordings = [
        Recording(
            f"episode_{episode.index:06}",
            [file for file in (episode.table, episode.video) if file],
            partial(_read, episode, camera, actions, fps),
            next((name for name, indices in splits if episode.index in indices), None),
        )
        for episode in episodes
    ]
    notes = [f"{INFO} counts {absent:,} more episodes than the metadata lists"] if absent > 0 else []
    return Source(f"LeRobot {version}", recordings, actions, camera, notes)


def _episodes_v2(folder: Path, info: Mapping[str, Any], video_key: str | None) -> Iterator[_Episode]:
    for row in map(json.loads, filter(str.strip, read_lines(folder / "meta/episodes.jsonl"))):
        index = row["episode_index"]
        place = {"episode_chunk": index // info["chunks_size"], "episode_index": index, "video_key": video_key}
        video = folder / info["video_path"].format(**place) if video_key else None
        yield _Episode(index, row["length"], row["tasks"], folder / info["data_path"].format(**place), video, 0.0)


def _episodes_v3(folder: Path, info: Mapping[str, Any], video_key: str | None) -> Iterator[_Episode]:
    def path(template: str, row: Mapping[str, Any], prefix: str) -> Path:
        place = {name: row[f"{prefix}/{name}"] for name in ("chunk_index", "file_index")}
        return folder / info[template].format(video_key=video_key, **place)

    videos = f"videos/{video_key}"
    for file in sorted(folder.glob("meta/episodes/chunk-*/file-*.parquet")):
        columns = [name for name in pyarrow.parquet.read_schema(file).names if not name.startswith("stats/")]
        for row in pyarrow.parquet.read_table(file, columns=columns).to_pylist():
            video = path("video_path", row, videos) if video_key else None
            start = row[f"{videos}/from_timestamp"] if video_key else 0.0
            table = path("data_path", row, "data")
            yield _Episode(row["episode_index"], row["length"], row["tasks"], table, video, start)


def _splits(ranges: Mapping[str, str]) -> list[tuple[str | None, range]]:
    """Returns the splits of a mapping such as {"train": "0:50"}."""
    return [(split_named([name]), range(*map(int, span.split(":")))) for name, span in ranges.items()]


def _read(episode: _Episode, camera: str, actions: Sequence[str], fps: float) -> Steps:
    columns = ["frame_index", "timestamp", *actions, *([] if episode.video else [camera])]
    try:
        is_its_row = pyarrow.compute.field("episode_index") == episode.index
        rows = pyarrow.parquet.read_table(episode.table, columns=columns, filters=is_its_row, partitioning=None)
        rows = rows.take(pyarrow.compute.sort_indices(rows["frame_index"]))
    except FileNotFoundError:
        raise ValueError(f"{episode.table} is missing") from None
    except (OSError, pyarrow.ArrowException) as error:
        raise ValueError(f"cannot read {episode.table}: {str(error).splitlines()[0]}") from None
    if len(rows) != episode.length or not len(rows):
        raise ValueError(f"{episode.table} has {len(rows)} rows of it, and the metadata says {episode.length}")
    values = [np.array(rows[name].to_pylist(), np.float64) for name in actions]
    if episode.video:
        times = [episode.start + time for time in rows["timestamp"].to_pylist()]
        frames = frames_at(episode.video, times, tolerance=0.4 / fps)
    else:
        frames = _images(rows[camera])
    instruction = episode.tasks if isinstance(episode.tasks, str) else next(iter(episode.tasks or ()), "")
    return Steps(frames, joined_actions(values), instruction)


def _images(column: pyarrow.ChunkedArray) -> Iterator[Image.Image]:
    for index, cell in enumerate(column):
        yield decode_image((cell.as_py() or {}).get("bytes") or b"", f"its frame {index}")
