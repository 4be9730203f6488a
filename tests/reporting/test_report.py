"""The report in a real browser, and the warnings."""

import json
import re
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import yaml

from rlsys.cli import main
from rlsys.reporting.recorder import Recorder
from rlsys.reporting.terminal import Terminal
from rlsys.reporting.warnings import warnings_of
from rlsys.runs.folder import RunFolder
from rlsys.training.plan import make_plan
from rlsys.trajectory import Batch, Completion, GroupRecord
from tests.browser import browser_page
from tests.nodes import until

HOSTILE = "</pre><script>document.title='x'</script><img src=x> [red]{{ 7 * 7 }}\x1b[2J\u202e"
EVALUATED = {"eval/reward": 1.0, "eval/unscored": 1319, "eval/pass@1": 0.5}
RELEASED = Path(__file__).parents[1] / "released/0.1"


def row(step, **changes):
    usual = {"reward/mean": step / 10, "reward/tied_groups": 0, "reward/unscored": 0, "rollout/truncated": 0}
    usual |= {"policy/steps": 1, "policy/logprob_gap": 0, "policy/staleness": 0, "time/step": 2, "time/learn": 1}
    usual |= {"rollout/length": 3}
    return {"step": step, "grad_norm": None} | usual | changes


def record(config, pixels=None, **changes):
    plan, folder = make_plan(config), RunFolder(config.run.dir)
    prompt, rewards = replace(plan.train[0], id=HOSTILE), [1.0, 0.0]
    made = [Completion(HOSTILE, 3, False), Completion("plain", 3, True)]
    group = GroupRecord(prompt, None, made, scores={"echo": rewards}, rewards=rewards, trained=rewards, pixels=pixels)
    with folder.open(plan.config, plan.identity), Recorder(plan.config, folder, Terminal(), []) as recorder:
        for step in range(1, 7):
            recorder.batch(step, Batch(step, [group], None, {}), {})
            recorder.step(row(step, **changes))
        until(folder.report.exists)
    return folder.path


def test_the_page_in_a_browser(configure, configure_world, tmp_path):
    text = record(configure("run.steps=6", f"run.dir={tmp_path}/<b>text"), **{"reward/tied_groups": 1} | EVALUATED)
    video = record(configure_world("run.steps=6"), [np.zeros((4, 16, 16, 3), np.float32)] * 2)
    changed = [{"step": 2, "message": HOSTILE}, {"step": 2, "message": "row 7"}, {"step": 6, "message": "a secret"}]
    changed += [{"message": "of an older log"}]
    notes = [{"event": "note", "step": 4, "message": "more than the page lists"}] * 200
    RunFolder(text).logs.append("events.jsonl", [{"event": "changed"} | event for event in changed] + notes)
    file = tmp_path / "both.html"
    assert main(["report", str(text), str(video), "-o", str(file)]) == 0
    with browser_page() as page:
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
        captions = page.locator("figcaption:visible").all_inner_texts()
        assert [caption.split() for caption in captions[1:3]] == [["eval/reward", "1"], ["eval/unscored", "1319"]]
        assert page.locator(".changes li:visible").all_inner_texts() == [
            f"change 1, in <b>text at step 2: {HOSTILE[:-5]}" + r"\x1b[2J\u202e; row 7",
            "change 2, in <b>text at step 6: a secret",
            "change 3, in <b>text: of an older log",
        ]
        chart = page.get_by_role("img", name="reward/mean by step")
        assert chart.locator(".marker text:visible").all_text_contents() == ["change 1", "change 2"]
        points = [point.get_attribute("cx") for point in chart.locator(".run0 circle").all()]
        assert [line.get_attribute("x1") for line in chart.locator(".marker line").all()] == [points[1], points[5]]
        first, second = page.locator("article:visible").all()[:2]
        assert first.locator("pre").inner_text() == HOSTILE[:-5] + r"\x1b[2J\u202e"
        assert first.bounding_box()["y"] == second.bounding_box()["y"] and "cut off" in second.inner_text()
        assert page.locator("img:visible").evaluate_all("all => all.map(one => one.naturalWidth)") == [320] * 3
        page.get_by_text("Groups of step 1").first.click()
        assert page.locator("article:visible").count() == 6
        page.set_viewport_size({"width": 380, "height": 700})
        assert page.evaluate("document.documentElement.scrollWidth") <= 380
    assert (
        main(["report", str(text / "checkpoints")])
        == main(["report", str(text), "-o", str(text / "metrics.jsonl")])
        == 2
    )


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


def page_of(folder, kind="text", identity=None, metrics=(), **sections):
    """The words of the report on a run of release 0.1, with changes to its identity, metrics and config."""
    for name in ("run.json", "config.yaml", "metrics.jsonl"):
        shutil.copyfile(RELEASED / kind / name, folder / name)
    stored = json.loads((folder / "run.json").read_text())
    stored["identity"] |= identity or {}
    (folder / "run.json").write_text(json.dumps(stored))
    config = yaml.safe_load((folder / "config.yaml").read_text())
    for name, values in sections.items():
        config[name] |= values
    (folder / "config.yaml").write_text(yaml.safe_dump(config))
    RunFolder(folder).logs.append("metrics.jsonl", metrics)
    assert main(["report", str(folder)]) == 0
    return " ".join(re.sub("<[^>]*>", " ", (folder / "report.html").read_text()).split())


OTHER_ROWS = {"data.eval": {"content": "other"}}


@pytest.mark.parametrize(
    ("kind", "identity", "data", "trained"),
    [
        ("text", {"eval_is_trained": True} | OTHER_ROWS, {"eval": "/copy.jsonl"}, True),
        ("text", {"eval_is_trained": False}, {}, False),
        ("text", {}, {"train": "/folder", "eval": "/folder"}, True),
        ("text", OTHER_ROWS, {}, True),  # as with a large file
        ("text", OTHER_ROWS, {"eval": "/test.jsonl"}, False),
        ("text", OTHER_ROWS, {"train": "/folder", "eval": "/folder"}, False),
        ("text", OTHER_ROWS, {"train": "a/b", "eval": "a/b", "eval_split": "test"}, False),
        ("text", OTHER_ROWS, {"train": "a/b", "eval": "a/b", "eval_split": "train"}, True),
        ("world", {}, {"train": "/manifest.jsonl", "eval": "/manifest.jsonl"}, False),
    ],
)
def test_the_page_says_when_it_evaluates_training_rows(tmp_path, kind, identity, data, trained):
    words = page_of(tmp_path, kind, identity, data=data)
    assert ("evaluated on the training rows" in words) == trained and "held out" not in words


@pytest.mark.parametrize(("settings", "name"), [({"pass_of": "regex"}, "regex"), ({}, "the total reward")])
def test_the_page_says_what_pass_at_k_is_of(tmp_path, settings, name):
    assert f"eval/pass@1 0.5 of {name} " in page_of(tmp_path, metrics=[{"step": 3} | EVALUATED], eval=settings)


def test_an_earlier_reward_does_not_pass_for_that_of_an_unscored_evaluation(tmp_path):
    words = page_of(tmp_path, metrics=[{"step": 3, "eval/reward": None, "eval/unscored": 12}])
    assert "eval/reward \N{EN DASH} " in words and "eval/unscored 12 " in words


def test_ties_are_no_fault_where_a_teacher_or_a_critic_gives_the_signal():
    rows = [row(1, **{"reward/tied_groups": 1})]
    assert warnings_of(rows, preset="grpo", advantage="group_normalized")
    assert not warnings_of(rows, preset="distill", advantage="group_normalized")
    assert not warnings_of(rows, preset="ppo", advantage="gae")
