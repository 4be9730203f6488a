"""Missing rewards and pass@k, from the scorer to the logs, the terminal and Ray's gauges."""

import asyncio
import itertools
import json
import re
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from types import SimpleNamespace

import pytest

from rlsys import InputError
from rlsys.cluster import monitor
from rlsys.reporting.metrics import batch_metrics, control_metrics, eval_metrics
from rlsys.reporting.progress import Progress
from rlsys.reporting.recorder import Recorder
from rlsys.reporting.rows import eval_sample_rows, sample_rows
from rlsys.reporting.terminal import Terminal
from rlsys.rewards.conventions import Scores
from rlsys.rewards.totals import with_pass_of
from rlsys.runs.folder import RunFolder
from rlsys.training.overview import describe
from rlsys.training.plan import make_plan
from rlsys.training.scoring import Scorer
from rlsys.trajectory import Batch, Completion, GroupRecord

JUDGED = "rewards=[{fn: 'TASKS:echo', name: judge}, {fn: length, name: short, weight: 0.001}]"
SAMPLED = "eval={temperature: 1, group_size: 3, pass_at: [1]}"
PROMPT = SimpleNamespace(id=1, text="2 + 3?", scene=None, clip=None, source=None, row=0)


def scored(config, *scores, truncated=()):
    """The group that the scorer makes of each reward's scores. `truncated` holds places in the group."""
    completions = [Completion(f"reply {place}", 3, place in truncated) for place in range(len(scores[0]))]
    diagnostics = {"unique_trajectories": 2, "mean_pairwise_token_difference_fraction": 1}
    generated = GroupRecord(PROMPT, None, completions, diagnostics=diagnostics)
    scorer = Scorer(SimpleNamespace(config=config), None)
    return asyncio.run(scorer._total(generated, [Scores(values=list(values)) for values in scores], measure=False))


def test_a_missing_reward_counts_as_its_groups_mean(configure):
    group = scored(configure(JUDGED), [-1, -2, None, None], [-3, -3, -3, None])
    assert group.rewards == group.trained == pytest.approx([-1.003, -2.003, -1.503, None])
    metrics = batch_metrics(Batch(0, [group], None, {}), 1)
    assert (metrics["reward/judge"], metrics["reward/mean"]) == pytest.approx((-1.5, -1.503))
    assert [metrics[f"reward/unscored{of}"] for of in ("", "/judge", "/short")] == [1, 2, 1]


def test_a_filled_in_reward_breaks_no_tie(configure):
    assert len(set(scored(configure(JUDGED), [0.1, 0.1, 0.1, None], [0] * 4).trained)) == 1


def test_a_skipped_completion_neither_helps_nor_harms_an_unjudged_one(configure):
    config = configure(JUDGED, "algorithm.skip_truncated=true")
    group = scored(config, [-1, -2, None, 9], [0] * 4, truncated=[3])
    assert group.trained == [-1, -2, -1.5, None]
    assert fmean(group.rewards) == 2  # the mean of what the judge gave
    (sample,) = sample_rows(Batch(0, [group], None, {}), 1, {(0, 2): 0.0})
    assert sample["reward"] == -1.5


def test_unscored_completions_are_counted_beside_the_reward(configure, capsys):
    config = configure()
    groups = [scored(config, [score]) for score in (1.0, *[None] * 1319)]
    row = {"step": 0} | eval_metrics(groups, config) | control_metrics({"last_frame": groups[:10]})
    assert (row["eval/reward"], row["eval/unscored"], row["control/last_frame/unscored"]) == (1, 1319, 9)
    Terminal().step(row)
    assert "held out: reward 1  unscored 1319  " in capsys.readouterr().out
    Terminal().results([row], eval_sample_rows(groups, 0), [PROMPT])
    table = capsys.readouterr().out
    assert re.search(r"reward\W+1\W+1\W+unscored\W+1319\W+9\W", table) and "reply 0" in table


def test_a_judge_that_fails_beside_another_reward_is_counted(configure, capsys):
    config = configure(JUDGED)
    row = eval_metrics([scored(config, [score], [0]) for score in (-1, None, None)], config)
    assert (row["eval/judge"], row["eval/unscored"], row["eval/unscored/judge"]) == (-1, 0, 2)
    Terminal().step({"step": 0} | row)
    assert "unscored 0  unscored/judge 2  judge -1  " in capsys.readouterr().out


def test_the_gauges_and_the_dashboard_have_the_unscored_count(configure, monkeypatch):
    monkeypatch.setattr(monitor.ray, "get_runtime_context", lambda: SimpleNamespace(get_job_id=lambda: "job"))
    monkeypatch.setattr(monitor, "Gauge", lambda *_: None)
    watching = monitor.Monitor(configure(), Progress(configure().run, print))
    watching.step({"step": 0, "eval/reward": 1.0, "eval/unscored": 9})
    assert watching._values == {("step", ()): 0, ("eval_reward", ()): 1, ("eval_unscored", ()): 9}
    watching.step({"step": 1, "eval/reward": None, "eval/unscored": 10})
    assert watching._values == {("step", ()): 1, ("eval_unscored", ()): 10}
    dashboard = (Path(__file__).parents[2] / "deploy/grafana/rlsys.json").read_text()
    (panel,) = (str(panel) for panel in json.loads(dashboard)["panels"] if "ray_rlsys_eval_reward" in str(panel))
    assert "ray_rlsys_eval_unscored" in panel and "held out" not in dashboard


@pytest.mark.parametrize(
    ("overrides", "judge", "short", "name", "passed"),
    [
        (["rewards.1.weight=1"], [0, 0, 0], [1, 1, 1], "judge", 0),
        ([], [1, 1, 1], [-5, -5, -5], "judge", 1),
        (["rewards.0.weight=0.1"], [1, 1, 1], [0, 0, 0], "judge", 1),
        ([], [1, None, None], [0, 0, 0], "judge", 1 / 3),
        (["rewards.0.weight=0"], [1, 1, 1], [1, 0, 0], "short", 1 / 3),
        (["eval.pass_of=short"], [1, 1, 1], [1, 0, 0], "short", 1 / 3),
    ],
)
def test_pass_at_k_is_of_one_reward_and_says_which(configure, capsys, overrides, judge, short, name, passed):
    config = with_pass_of(configure(JUDGED, SAMPLED, *overrides))
    row = {"step": 0} | eval_metrics([scored(config, judge, short)], config)
    assert row["eval/pass@1"] == pytest.approx(passed)
    terminal = Terminal(pass_of=config.eval.pass_of)
    terminal.step(row)
    terminal.results([row], [], [])
    assert capsys.readouterr().out.count(f"pass@1 of {name} ") == 2


def test_pass_of_must_name_a_reward(configure):
    with pytest.raises(InputError, match=r"eval\.pass_of: no reward is named 'jduge'; there are judge, short"):
        with_pass_of(configure(JUDGED, SAMPLED, "eval.pass_of=jduge"))


def test_pass_at_k_is_the_share_of_subsets_that_hold_a_pass(configure):
    config = with_pass_of(configure("eval={temperature: 1, group_size: 5, pass_at: [1, 2, 5]}"))
    rewards = [[1.0, 0.0, None, 2.0, 0.5], [0.0] * 5]
    metrics = eval_metrics([scored(config, of_group) for of_group in rewards], config)
    for k in config.eval.pass_at:
        subsets = [subset for of_group in rewards for subset in itertools.combinations(of_group, k)]
        passing = [any((reward or 0) >= 1 for reward in subset) for subset in subsets]
        assert metrics[f"eval/pass@{k}"] == pytest.approx(fmean(passing))


def test_every_evaluated_completion_is_logged(configure, tmp_path):
    config = configure()
    folder = RunFolder(tmp_path)
    Recorder(config, folder, Terminal(), []).evaluation(0, [scored(config, [1.0])] * 1319)
    assert len(folder.logs.read("eval_samples.jsonl")) == 1319


def test_the_terminal_does_not_call_training_rows_held_out(capsys):
    terminal = Terminal(held_out=False)
    row = {"step": 0, "eval/reward": 1.0}
    terminal.step(row)
    terminal.results([row], [], [])
    said = capsys.readouterr().out
    assert said.count("evaluated on the training rows") == 2 and "held out" not in said


@pytest.mark.parametrize(("trained", "words"), [(True, "of those rows to evaluate"), (False, "held out")])
def test_the_plan_does_not_call_training_rows_held_out(configure, trained, words):
    plan = make_plan(configure())
    plan = replace(plan, held_out=[plan.train[0]], identity=plan.identity | {"eval_is_trained": trained})
    assert f"to train, 1 {words}, " in describe(plan, {}, None)["data"]
