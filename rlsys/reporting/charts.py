"""The geometry of the report's line charts, which its template draws as SVG."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

LEFT, RIGHT, TOP, BOTTOM = 56, 348, 10, 160
_MOST_POINTS = 300


@dataclass(frozen=True)
class Change:
    """What a resume found changed in a run's inputs, such as mended rows or code."""

    run: int
    label: str
    step: int | None  # None in an older log
    messages: list[str]


@dataclass(frozen=True)
class Chart:
    title: str
    lines: dict[int, list[tuple[float, float]]]  # by run
    last: dict[int, float | None]
    across: list[tuple[float, str]]  # ticks, with their labels
    up: list[tuple[float, str]]
    markers: list[tuple[float, Change]]


def chart(key: str, runs: Sequence[Sequence[Mapping[str, Any]]], changes: Sequence[Change]) -> Chart | None:
    """Returns the chart of the metric `key`, from the rows of each run's metrics.jsonl. None if no run has a value."""
    series = ([(row["step"], row[key]) for row in rows if isinstance(row.get(key), int | float)] for rows in runs)
    if not (found := {run: own for run, own in enumerate(series) if own}):
        return None
    thinned = {run: _thinned(own) for run, own in found.items()}
    steps, values = zip(*(point for own in thinned.values() for point in own), strict=True)
    marked = [(change.step, change) for change in changes if change.run in found and change.step is not None]
    xs = _ticks(0, max(*steps, *(step for step, _ in marked), 4))
    ys = _ticks(min(values), max(values))

    def x(step: float) -> float:
        return round(LEFT + (RIGHT - LEFT) * step / xs[-1], 1)

    def y(value: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * (value - ys[0]) / (ys[-1] - ys[0]), 1)

    return Chart(
        key,
        {run: [(x(step), y(value)) for step, value in own] for run, own in thinned.items()},
        # Also where that is null, or an earlier value would pass for the latest.
        {run: next(row[key] for row in reversed(runs[run]) if key in row) for run in found},
        [(x(tick), f"{tick:g}") for tick in xs],
        [(y(tick), f"{tick:.4g}") for tick in ys],
        [(x(step), change) for step, change in marked],
    )


def _thinned(points: Sequence[tuple[float, float]]) -> list[tuple[float, float]]:
    size = math.ceil(len(points) / _MOST_POINTS)
    parts = (points[start : start + size] for start in range(0, len(points), size))
    return [(fmean(step for step, _ in part), fmean(value for _, value in part)) for part in parts]


def _ticks(low: float, high: float) -> list[float]:
    """Round numbers that enclose both."""
    span = max(high - low, abs(high) / 100) or 1
    power = 10.0 ** math.floor(math.log10(span / 4))
    gap = next(factor * power for factor in (1, 2, 5, 10) if factor * power >= span / 4.01)
    first = math.floor(low / gap)
    return [count * gap for count in range(first, max(first + 1, math.ceil(high / gap)) + 1)]
