"""The report in a real browser, the warnings, the trackers and pass@k."""

import itertools
import os
import shutil
from dataclasses import replace

import numpy as np
import pytest
from playwright.sync_api import sync_playwright
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from rlsys.cli import main
from rlsys.config.schema import EvalConfig
from rlsys.outcomes import Batch, Completion, ScoredGroup
from rlsys.plan import make_plan
from rlsys.reporting.metrics import pass_metrics
from rlsys.reporting.recorder import Recorder
from rlsys.reporting.terminal import Terminal
from rlsys.reporting.trackers import trackers
from rlsys.runs.folder import RunFolder
from tests.nodes import until

HOSTILE = "</pre><script>document.title='x'</script><img src=x> [red]{{ 7 * 7 }}\x1b[2J\u202e"


def row(step, **changes):
    usual = {"reward/mean": step / 10, "reward/tied_groups": 0, "reward/unscored": 0, "rollout/truncated": 0}
    usual |= {"policy/steps": 1, "policy/logprob_gap": 0, "policy/staleness": 0, "time/step": 2, "time/learn": 1}
    return {"step": step, "grad_norm": None} | usual | changes


def record(config, pixels=None, **changes):
    plan, folder = make_plan(config), RunFolder(config.run.dir)
    prompt, rewards = replace(plan.train[0], id=HOSTILE), [1.0, 0.0]
    made = [Completion(HOSTILE, 3, False), Completion("plain", 3, True)]
    group = ScoredGroup(prompt, None, made, {"echo": rewards}, rewards, rewards, pixels=pixels)
    with folder.open(plan.config, plan.identity), Recorder(plan.config, folder, Terminal(), []) as recorder:
        for step in range(1, 7):
            recorder.batch(step, Batch(step, [group], None, 0, {}), {})
            recorder.step(row(step, **changes))
        until(folder.report.exists)
    return folder.path


def test_the_page_in_a_browser(configure, configure_world, tmp_path):
    text = record(configure("run.steps=6", f"run.dir={tmp_path}/<b>text"), **{"reward/tied_groups": 1})
    video = record(configure_world("run.steps=6"), [np.zeros((4, 16, 16, 3), np.float32)] * 2)
    file = tmp_path / "both.html"
    assert main(["report", str(text), str(video), "-o", str(file)]) == 0
    with sync_playwright() as driver:
        program = os.environ.get("CHROMIUM") or shutil.which("chromium")
        assert program, "this test needs chromium on the PATH, or its path in CHROMIUM"
        # So that the browser itself asks no host for anything.
        page = driver.chromium.launch(
            executable_path=program, args=["--host-resolver-rules=MAP * ^NOTFOUND"]
        ).new_page()
        fetched = []
        page.on("request", lambda request: fetched.append(request.url))
        page.goto(file.as_uri())
        assert (
            fetched == [file.as_uri()] and page.title() == "<b>text, run · rlsys" and not page.locator("script").count()
        )
        curves = page.get_by_role("img", name="reward/mean by step").locator("polyline")
        assert curves.count() == 2 and curves.first.bounding_box()["height"] > 50
        assert (
            page.locator(".warning").all_inner_texts()[0].startswith("<b>text: in 100% of the groups all rewards tie")
        )
        first, second = page.locator("article:visible").all()[:2]
        assert first.locator("pre").inner_text() == HOSTILE[:-5] + r"\x1b[2J\u202e"
        assert first.bounding_box()["y"] == second.bounding_box()["y"] and "cut off" in second.inner_text()
        assert page.locator("img:visible").evaluate_all("all => all.map(one => one.naturalWidth)") == [320] * 3
        page.get_by_text("Groups of step 1").first.click()
        assert page.locator("article:visible").count() == 6
        page.set_viewport_size({"width": 380, "height": 700})
        assert page.evaluate("document.documentElement.scrollWidth") <= 380
    assert main(["report", str(tmp_path)]) == main(["report", str(text), "-o", str(text / "metrics.jsonl")]) == 2


@pytest.mark.parametrize(
    ("changes", "warning"),
    [
        ({"rollout/truncated": 0.8}, "80% of the completions are cut off"),
        ({"policy/logprob_gap": 0.5}, "sampler and learner disagree by 0.5"),
        ({"policy/logprob_gap": 0.5, "policy/staleness": 1}, None),
    ],
)
def test_a_warning_is_given_once(configure, capsys, changes, warning):
    record(configure(), **changes)
    said = [line for line in capsys.readouterr().out.splitlines() if "warning" in line]
    assert [warning in line for line in said] == [True] * bool(warning)


def test_trackers_get_the_metrics_and_no_secret(configure, tmp_path, monkeypatch):
    for name in ("CONFIG", "CACHE", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / "home"))
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    config = configure("run={tensorboard: true, wandb: {mode: offline}}", "rewards.0.args.api_key=not-for-wandb")
    (tmp_path / "run").mkdir()
    with trackers(config, "now", print) as tracks:
        for step, reward in ((1, 0.5), (2, 0.0), (3, 0.0), (2, 0.25)):  # with a setback
            for track in tracks:
                track(row(step, **{"reward/mean": reward}))
    events = EventAccumulator(str(tmp_path / "run/tensorboard")).Reload()
    assert [(event.step, event.value) for event in events.Scalars("reward/mean")] == [(1, 0.5), (2, 0.25)]
    stored = b"".join(file.read_bytes() for file in (tmp_path / "run/wandb").rglob("*") if file.is_file())
    assert b"reward/mean" in stored and b"0.25" in stored and b"group_size" in stored and b"not-for-wandb" not in stored


def test_pass_at_k_is_the_share_of_subsets_that_hold_a_pass():
    rewards = [[1.0, 0.0, None, 2.0, 0.5], [0.0] * 5]
    groups = [ScoredGroup(None, None, [], {}, own, own) for own in rewards]
    for k, found in zip(
        (1, 2, 5), pass_metrics(groups, EvalConfig(group_size=5, pass_at=[1, 2, 5])).values(), strict=True
    ):
        subsets = [subset for own in rewards for subset in itertools.combinations(own, k)]
        assert found == pytest.approx(np.mean([any((reward or 0) >= 1 for reward in subset) for subset in subsets]))
