"""A chart's points, read back through its ticks."""

import statistics

import numpy as np
import pytest

from rlsys.reporting.charts import chart


def values_of(drawn, points):
    """The step and the value at each of the `points`, as a reader would take them from the axes."""
    lines = [np.polyfit(*np.array(ticks, float).T, 1) for ticks in (drawn.x_ticks, drawn.y_ticks)]
    return np.stack([np.polyval(line, axis) for line, axis in zip(lines, np.array(points).T, strict=True)], 1)


def rows(values):
    return [{"step": step, "loss": value} for step, value in enumerate(values, 1)]


def test_seeds_give_their_mean_and_deviation_at_the_steps_that_all_have():
    seeds = [[1, 2, 4, 9], [3, None, 1], [2, 5, 7.5, 0], [None]]
    drawn = chart("loss", [list(map(rows, seeds))], [])
    shared = {1: [1, 3, 2], 3: [4, 1, 7.5]}
    means = np.array([[step, statistics.mean(values)] for step, values in shared.items()])
    deviations = np.array([[0, statistics.stdev(values)] for values in shared.values()])
    assert values_of(drawn, drawn.lines[0]) == pytest.approx(means, abs=0.01)
    outline = np.concatenate([means + deviations, (means - deviations)[::-1]])
    assert values_of(drawn, drawn.bands[0]) == pytest.approx(outline, abs=0.01)


def test_equal_seeds_have_no_band_and_seeds_that_share_no_step_no_chart():
    assert not chart("loss", [[rows([0.1, 0.7])] * 3], []).bands
    assert chart("loss", [[rows([1, None]), rows([None, 1])]], []) is None


def test_a_long_run_is_drawn_as_the_means_of_neighbouring_steps():
    values = np.random.default_rng(0).random(601)
    drawn = chart("loss", [[rows(values.tolist())]], [])
    steps, means = values_of(drawn, drawn.lines[0]).T
    assert steps == pytest.approx([*range(2, 600, 3), 601], abs=0.3)
    assert means == pytest.approx([*values[:600].reshape(200, 3).mean(1), values[600]], abs=1e-3)
