"""The comparison of runs, against NumPy's means and deviations."""

import re

import numpy as np
import pytest

from rlsys.cli import main
from rlsys.config.loading import to_yaml
from rlsys.config.sweeps import load_sweep
from rlsys.reporting.comparison import compare, read_runs
from rlsys.runs.folder import RunFolder
from rlsys.runs.identity import run_identity
from rlsys.runs.logs import METRICS
from rlsys.utils.files import write_json
from tests.browser import browser_page

# By preset and seed, the evaluations of steps 0 to 2. grpo has the highest one, and rec ends higher.
SCORES = {
    "grpo": [[0.1, 0.95, 0.5], [0.1, 0.6, 0.4], [0.1, 0.2, 0.3]],
    "rec": [[0.1, 0.3, 0.8], [0.1, 0.5, 0.9], [0.1, 0.4, 0.7]],
}


def write_run(config, scores, metric="eval/reward"):
    folder = RunFolder(config.run.dir)
    folder.path.mkdir(parents=True)
    folder.config_file.write_text(to_yaml(config))
    write_json(
        folder.path / "run.json", {"format_version": 1, "exported_step": None, "identity": run_identity(config, {})}
    )
    trained = {
        "time/step": 1,
        "reference/divergence": config.algorithm.reference.beta,
        "visual/steps": 0,
        "visual/ratio_mean": 0,
    }
    rows = [
        {"step": step, "eval/reward": None, metric: score} | (trained if step else {})
        for step, score in enumerate(scores)
    ]
    folder.logs.append(METRICS, rows)
    return folder


def test_a_sweeps_page_says_who_won(configure, tmp_path, capsys):
    sweep = load_sweep(lambda chosen: configure("run.steps=2", *chosen), ["algorithm.name=grpo,rec", "run.seed=0,1,2"])
    for config in sweep.configs:
        write_run(config, SCORES[config.algorithm.name][config.run.seed])
    assert main(["report", str(sweep.folder)]) == 0
    expected = [["algorithm.name", "seeds", "steps", "final eval/reward", "best eval/reward"]]
    for name in ("rec", "grpo"):
        columns = (np.array(SCORES[name])[:, -1], np.max(SCORES[name], 1))
        expected.append([name, "3", "2", *(f"{values.mean():.3g} ± {values.std(ddof=1):.2g}" for values in columns)])
    *table, verdict, file = capsys.readouterr().out.splitlines()
    assert [line.split() for line in table] == [" ".join(row).split() for row in expected]
    assert (
        verdict
        == "algorithm.name=rec has the best final eval/reward: 0.8 ± 0.1, against 0.4 ± 0.1 for algorithm.name=grpo."
    )
    with browser_page() as page:
        page.goto(f"file://{file}")
        rows = page.locator(".comparison tr").all()
        assert [[cell.strip() for cell in row.locator("td, th").all_inner_texts()[1:]] for row in rows] == expected
        assert page.locator(".verdict").inner_text() == verdict
        chart = page.get_by_role("img", name="eval/reward by step")
        ticks = [
            (float(label.text_content()), float(label.get_attribute("y")) - 4)
            for label in chart.locator("text[text-anchor=end]").all()
        ]
        slope, intercept = np.polyfit([y for _, y in ticks], [value for value, _ in ticks], 1)
        for name, curve in zip(SCORES, chart.locator("g").all(), strict=True):
            line, band = (
                np.array([float(point.split(",")[1]) for point in curve.locator(shape).get_attribute("points").split()])
                * slope
                + intercept
                for shape in ("polyline", "polygon")
            )
            mean, deviation = np.mean(SCORES[name], 0), np.std(SCORES[name], 0, ddof=1)
            np.testing.assert_allclose(
                [*line, *band], [*mean, *(mean + deviation), *(mean - deviation)[::-1]], atol=2e-3
            )
        divergences = page.get_by_role("img", name="reference/divergence by step").locator("g title")
        assert divergences.all_text_contents() == ["algorithm.name=grpo"] and "visual/" not in page.content()
        page.set_viewport_size({"width": 380, "height": 700})
        assert page.evaluate("document.documentElement.scrollWidth") <= 380


@pytest.mark.parametrize(
    ("runs", "metric", "told"),
    [
        (
            {"optimizer.lr=1": [0, 0.5, 0.5], "optimizer.lr=2": [0, 0.4, 0.6]},
            "eval/reward",
            "b has the best.*With one seed",
        ),
        (
            {"optimizer.lr=1": [0, 0.5, 0.5], "optimizer.lr=2": [0, 0.4, 0.6]},
            "eval/loss",
            "a has the best final eval/loss",
        ),
        ({"optimizer.lr=1": [0, 0.5, 0.5], "optimizer.lr=2": [0, 0.4, 0.5]}, "eval/reward", "No winner"),
        ({"optimizer.lr=1": [0, 0.9], "optimizer.lr=2": [0, 0.4, 0.5]}, "eval/reward", "Not finished.*: a.$"),
        (
            {"rewards.0.weight=1": [0, 0, 1], "rewards.0.weight=2": [0, 0, 2]},
            "eval/reward",
            "differ in rewards.0.weight",
        ),
        (
            {
                "run.seed=0": [0, 0, 0.2],
                "run.seed=1": [0, 0, 0.6],
                "run.seed=0 lora.rank=1": [0, 0, 0.3],
                "run.seed=1 lora.rank=1": [0, 0, 0.7],
            },
            "eval/reward",
            "lora.rank=1 has the best.*within the spread",
        ),
    ],
)
def test_the_verdict_says_what_weakens_it(configure, tmp_path, runs, metric, told):
    folders = [
        write_run(configure(f"run={{dir: {tmp_path / name}, steps: 2}}", *settings.split()), scores, metric)
        for name, (settings, scores) in zip("abcd", runs.items(), strict=False)
    ]
    assert re.search(told, " ".join(compare(read_runs(folders)).verdict))
