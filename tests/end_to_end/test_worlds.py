"""Supervised training and world models, through the Python API on one embedded Ray."""

import json

import pytest
from PIL import Image

import rlsys
from rlsys.cluster.connection import connect
from tests import tiny, worlds
from tests.end_to_end import read_log


@pytest.fixture(scope="module", autouse=True)
def cluster():
    with connect(None) as connection:
        yield connection


def test_a_world_model_learns_from_episodes_beats_its_controls_and_is_post_trained(configure_world, tmp_path):
    episodes, start = (
        worlds.write_episodes(tmp_path / "episodes", 96, 8),
        worlds.write_model(tmp_path / "new", spread=0.05),
    )
    data = f"data={{train: {episodes}, eval: {episodes}}}"
    supervised = configure_world(
        *(data, f"model.path={start}", "algorithm.name=sft", "rollout.proposer=sample", "eval.horizons=[1, 3]"),
        *("run={steps: 250, eval_every: 0, checkpoint_every: 0}", "world={horizon: 3, clip_stride: 1}"),
        *("data.prompts_per_step=16", "optimizer={lr: 0.01, eps: 1e-8, warmup_steps: 10, decay: cosine}"),
    )
    result = rlsys.train(supervised)
    first, last = result.metrics[0], result.metrics[-1]
    assert last["eval/loss"] < 0.1 < 1.5 < first["eval/loss"] and "reward/mean" not in last

    measured = rlsys.evaluate(supervised)
    assert {key: measured[key] for key in last if key in measured} == {k: last[k] for k in last if k in measured}
    assert measured["eval/object_iou"] > 0.9 and measured["control/background/object_iou"] == 0
    assert measured["control/shuffled_actions/object_iou"] < 0.6
    stays = [(~worlds.episode(seed)["actions"][1].astype(bool)).all() for seed in range(96, 104)]
    assert measured["control/last_frame/object_iou@1"] == pytest.approx(sum(stays) / 8, abs=0.02)
    gifs = sorted((result.run_dir / "gifs/step-000250").iterdir())
    assert [(gif.name, Image.open(gif).n_frames) for gif in gifs[::3]] == [("001.gif", 5), ("004.gif", 5)]

    def post_train(name, *steps):
        given = (data, f"model.path={result.model_dir}", f"run.dir={tmp_path / name}", "rollout.diversity_penalty=20")
        return [rlsys.train(configure_world(*given, f"run.steps={until}")) for until in steps][-1].run_dir

    run = post_train("resumed", 1, 3)
    rows, searches = read_log(run), read_log(run, "searches")
    assert all(
        row["rollout/distinct"] > 1 and row["policy/logprob_gap"] < 1e-4 and row["grad_norm"] for row in rows[1:]
    )
    assert [search["step"] for search in searches] == [1] * 3 + [2] * 3 + [3] * 3
    assert searches[0]["retained"] == [[1], [1, 2], [1, 2, 3], [1, 3, 4]]
    assert json.loads((run / "model/world.json").read_text())["action_ranges"] == [[0, 1], [0, 1]]


def test_text_is_trained_supervised_by_the_learners_alone_and_resumes(configure, model, tmp_path):
    rows = tiny.write_rows(tmp_path / "rows.jsonl", tiny.supervised_rows())
    given = (f"model.path={model(spread=0.02)}", f"data.train={rows}", "algorithm.name=sft", "rewards=[]")
    rlsys.train(configure(*given, "run.steps=20", "optimizer.eps=1e-8"))
    metrics = rlsys.train(configure(*given, "run.steps=60", "optimizer.eps=1e-8")).metrics
    assert [row["step"] for row in metrics] == list(range(1, 61))
    assert metrics[-1]["loss/total"] < 0.5 < 2 < metrics[0]["loss/total"]
