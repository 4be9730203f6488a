"""The geometry of the report's line charts, which its template draws as SVG."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, stdev
from typing import NamedTuple

from rlsys.runs.logs import Row

LEFT, RIGHT, TOP, BOTTOM = 56, 348, 10, 160
_MOST_POINTS = 300


class _Point(NamedTuple):
    step: float
    mean: float
    spread: float


@dataclass(frozen=True)
class Change:
    """What a resume found changed in a run's inputs, such as mended rows or code."""

    variant: int
    run: str  # its name
    label: str
    step: int | None  # None in an older log
    messages: list[str]


@dataclass(frozen=True)
class Chart:
    """One metric's chart, in SVG coordinates."""

    title: str
    lines: dict[int, list[tuple[float, float]]]  # by variant, the mean over its seeds
    bands: dict[int, list[tuple[float, float]]]  # the outline of that mean ± the standard deviation, if there is any
    last: dict[int, float | None]  # by variant, the latest value
    x_ticks: list[tuple[float, str]]  # positions, with their labels
    y_ticks: list[tuple[float, str]]
    markers: list[tuple[float, Change]]


def chart(key: str, variants: Sequence[Sequence[Sequence[Row]]], changes: Sequence[Change]) -> Chart | None:
    """Returns the chart of the metric `key`, from the rows of each seed of each variant. None if none has a value."""
    series = {index: _thinned(points) for index, seeds in enumerate(variants) if (points := _over_seeds(key, seeds))}
    if not series:
        return None
    steps = [point.step for points in series.values() for point in points]
    values = [point.mean + side * point.spread for points in series.values() for point in points for side in (-1, 1)]
    marked = [(change.step, change) for change in changes if change.variant in series and change.step is not None]
    x_ticks = _ticks(0, max(*steps, *(step for step, _ in marked), 4))
    y_ticks = _ticks(min(values), max(values))

    def x(step: float) -> float:
        return round(LEFT + (RIGHT - LEFT) * step / x_ticks[-1], 1)

    def y(value: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * (value - y_ticks[0]) / (y_ticks[-1] - y_ticks[0]), 1)

    def line(points: Sequence[_Point], side: int) -> list[tuple[float, float]]:
        return [(x(point.step), y(point.mean + side * point.spread)) for point in points]

    has_spread = [index for index, points in series.items() if any(point.spread for point in points)]
    return Chart(
        key,
        {index: line(points, 0) for index, points in series.items()},
        {index: line(series[index], 1) + line(series[index][::-1], -1) for index in has_spread},
        {index: _latest(key, variants[index]) for index in series},
        [(x(tick), f"{tick:g}") for tick in x_ticks],
        [(y(tick), f"{tick:.4g}") for tick in y_ticks],
        [(x(step), change) for step, change in marked],
    )


def _over_seeds(key: str, seeds: Sequence[Sequence[Row]]) -> list[_Point]:
    """Returns a point for each step that all the seeds have. With fewer, the mean would jump where one of them ends."""
    by_seed = [{row["step"]: row[key] for row in rows if isinstance(row.get(key), int | float)} for rows in seeds]
    by_seed = [values for values in by_seed if values]
    if len(by_seed) < 2:
        return [_Point(step, value, 0) for values in by_seed for step, value in values.items()]
    shared = {
        step: [values[step] for values in by_seed] for step in by_seed[0] if all(step in each for each in by_seed)
    }
    return [_Point(step, fmean(values), stdev(values)) for step, values in shared.items()]


def _latest(key: str, seeds: Sequence[Sequence[Row]]) -> float | None:
    """Returns the mean of the seeds' latest values. A null counts as latest, or an earlier one would pass for it."""
    latest = [next((row[key] for row in reversed(rows) if key in row), None) for rows in seeds]
    values = [value for value in latest if value is not None]
    return fmean(values) if len(values) > 1 else next(iter(values), None)


def _thinned(points: Sequence[_Point]) -> list[_Point]:
    size = math.ceil(len(points) / _MOST_POINTS)
    parts = (points[start : start + size] for start in range(0, len(points), size))
    return [_Point(*map(fmean, zip(*part, strict=True))) for part in parts]


def _ticks(low: float, high: float) -> list[float]:
    """Returns evenly spaced round numbers that enclose `low` and `high`."""
    span = max(high - low, abs(high) / 100) or 1
    power = 10.0 ** math.floor(math.log10(span / 4))
    gap = next(factor * power for factor in (1, 2, 5, 10) if factor * power >= span / 4.01)
    first = math.floor(low / gap)
    return [count * gap for count in range(first, max(first + 1, math.ceil(high / gap)) + 1)]
