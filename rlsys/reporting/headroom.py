"""The report's table of how much a model stands to gain from RL, at its first and its last evaluation."""

from collections.abc import Sequence
from dataclasses import dataclass

from rlsys.runs.logs import Row

_CODEC_SHARE = "the codec's share"
# By metric, the name of its line and how to read it.
_LINES = {
    "eval/reward": ("reward", "As the evaluation decodes, which by default is by search."),
    "control/last_frame/reward": (
        "reward of repeating the last seen frame",
        "A model that does no better needs more supervised training first.",
    ),
    "eval/sampled/reward": (
        "reward of a sample",
        "If it is far below the first line, RL can gain by sharpening alone.",
    ),
    "eval/sampled/group_best": (
        "reward of a group's best sample",
        "RL moves the model towards it. Its lead over a sample is the room, though some of that is luck.",
    ),
    "eval/sampled/group_std": ("deviation within a group", "Near 0, the samples tie and teach nothing."),
    "control/codec/reward": ("reward of the real frames' codes", "What a model that made no mistake would get."),
    _CODEC_SHARE: ("the codec's share of the squared error", "Near 1, only a better codec helps."),
    "eval/repeated_frames": ("repeated frames", "Frames that equal the one before, though the real video moves."),
    "eval/sampled/repeated_frames": ("repeated frames in a sample", ""),
    "control/codec/repeated_frames": (
        "repeated frames in the real frames' codes",
        "Motion that the codec misses. A model that repeats more often has a fault that a frame reward punishes.",
    ),
}


@dataclass(frozen=True)
class Line:
    """One quantity, with a value for each of the table's steps."""

    name: str
    meaning: str
    values: list[float | None]


@dataclass(frozen=True)
class Headroom:
    """The table's columns and lines."""

    steps: list[int]
    lines: list[Line]


def headroom(evaluations: Sequence[Row]) -> Headroom | None:
    """Returns the table for a run's evaluated rows of metrics, or None if none has sampled groups or a codec's."""
    diagnosed = [row for row in evaluations if "eval/sampled/reward" in row or "control/codec/reward" in row]
    rows = [{**row, _CODEC_SHARE: _codec_share(row)} for row in (*diagnosed[:1], *diagnosed[1:][-1:])]
    lines = [
        Line(name, meaning, [row.get(key) for row in rows])
        for key, (name, meaning) in _LINES.items()
        if any(row.get(key) is not None for row in rows)
    ]
    return Headroom([row["step"] for row in rows], lines) if lines else None


def _codec_share(row: Row) -> float | None:
    return row["control/codec/mse"] / row["eval/mse"] if row.get("eval/mse") and "control/codec/mse" in row else None
