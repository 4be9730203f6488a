"""The geometry of the report's line charts, which its template draws as SVG."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

import numpy as np

from rlsys.runs.logs import Row

LEFT, RIGHT, TOP, BOTTOM = 56, 348, 10, 160
_MOST_POINTS = 300
_NUMBER = (int, float)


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
    curves = {index: _over_seeds(key, seeds) for index, seeds in enumerate(variants)}
    series = {index: _thinned(curve) for index, curve in curves.items() if len(curve)}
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


def _over_seeds(key: str, seeds: Sequence[Sequence[Row]]) -> np.ndarray:
    """Returns the step, mean and standard deviation [steps, 3] at each step that all the seeds have.

    With fewer seeds, the mean would jump where one of them ends. An object for each step would keep the garbage
    collector busy in a long run.
    """
    by_seed = [{row["step"]: row[key] for row in rows if isinstance(row.get(key), _NUMBER)} for rows in seeds]
    by_seed = [values for values in by_seed if values]
    if not by_seed:
        return np.empty((0, 3))
    steps = sorted(set(by_seed[0]).intersection(*by_seed[1:]))
    values = np.array([[by_step[step] for step in steps] for by_step in by_seed], float)
    offsets = values - values[0]  # so that equal seeds have a spread of exactly 0
    spread = offsets.std(0, ddof=1) if len(by_seed) > 1 else np.zeros(len(steps))
    return np.column_stack([steps, values.mean(0), spread])


def _latest(key: str, seeds: Sequence[Sequence[Row]]) -> float | None:
    """Returns the mean of the seeds' latest values. A null counts as latest, or an earlier one would pass for it."""
    latest = [next((row[key] for row in reversed(rows) if key in row), None) for rows in seeds]
    values = [value for value in latest if value is not None]
    return fmean(values) if len(values) > 1 else next(iter(values), None)


def _thinned(curve: np.ndarray) -> list[_Point]:
    """Returns few enough points to draw, each the mean of neighbouring rows of `curve` [steps, 3]."""
    starts = np.arange(0, len(curve), math.ceil(len(curve) / _MOST_POINTS))
    sizes = np.diff(starts, append=len(curve))
    return [_Point(*point) for point in (np.add.reduceat(curve, starts) / sizes[:, None]).tolist()]


def _ticks(low: float, high: float) -> list[float]:
    """Returns evenly spaced round numbers that enclose `low` and `high`."""
    span = max(high - low, abs(high) / 100) or 1
    power = 10.0 ** math.floor(math.log10(span / 4))
    gap = next(factor * power for factor in (1, 2, 5, 10) if factor * power >= span / 4.01)
    first = math.floor(low / gap)
    return [count * gap for count in range(first, max(first + 1, math.ceil(high / gap)) + 1)]
