"""Supervised training and the policies with pixels, through the Python API on one embedded Ray."""

import json
from dataclasses import replace

import pytest
import transformers
from PIL import Image

import rlsys
from rlsys.cluster.connection import connect
from tests import games, tiny, worlds
from tests.end_to_end import read_log

pytestmark = pytest.mark.ray


@pytest.fixture(scope="module", autouse=True)
def cluster(shared_ray):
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
        *("run={steps: 400, eval_every: 0, checkpoint_every: 0}", "world={horizon: 3, clip_stride: 1}"),
        *("data.prompts_per_step=16", "optimizer={lr: 0.005, beta2: 0.95, eps: 1e-8, warmup_steps: 20, decay: cosine}"),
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
    assert measured["control/last_frame/repeated_frames"] == 1 and measured["eval/repeated_frames"] < 0.1
    # This codec keeps the square exactly, and loses only the one pixel that marks each episode.
    assert first["control/codec/object_iou"] > 0.98 and first["control/codec/repeated_frames"] == 0
    assert first["eval/sampled/group_best"] > first["eval/sampled/reward"] and first["eval/sampled/group_std"] > 0.01
    assert last["eval/sampled/object_iou"] > 0.8 > 0.4 > first["eval/sampled/object_iou"]
    assert "Can RL help this model?" in (result.run_dir / "report.html").read_text()
    gifs = sorted((result.run_dir / "pictures/step-000400").iterdir())
    assert [(gif.name, Image.open(gif).n_frames) for gif in gifs[::3]] == [
        ("001.gif", 5),
        ("004.gif", 5),
        ("007.gif", 5),
    ]

    with pytest.raises(rlsys.InputError, match=r"trained for other inputs: world.action_ranges was"):
        rlsys.evaluate(replace(supervised, world=replace(supervised.world, action_ranges=[[0, 2], [0, 2]])))

    given = (data, f"model.path={result.model_dir}", f"run.dir={tmp_path}/rl", "rollout.diversity_penalty=20")
    run = rlsys.train(configure_world(*given, "run.steps=3")).run_dir
    rows, searches = read_log(run), read_log(run, "searches")
    # What the plan filled in is recognised as the same run.
    assert len(rlsys.train(run / "config.yaml").metrics) == len(rows) == 4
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
    assert metrics[-1]["loss/total"] < 0.6 * metrics[0]["loss/total"]


def test_a_policy_learns_what_only_an_observation_tells(configure, tmp_path):
    (tmp_path / "mine.py").write_text("async def f(solution_str): return {'score': 0, 'size': len(solution_str)}")
    rows = tiny.write_rows(tmp_path / "rows.jsonl", games.ROWS)
    given = (*games.WHISPER, f"data={{train: {rows}, eval: {rows}}}", "run={eval_every: 0, tensorboard: true}")
    given += ("eval={temperature: 1, group_size: 32, pass_at: [1, 8], pass_of: environment}",)
    first, *_, last = (result := rlsys.train(configure(*given, f"rewards.0.fn={tmp_path}/mine.py:f"))).metrics
    assert first["eval/pass@1"] < 0.3 and last["eval/pass@8"] >= last["eval/pass@1"] == last["eval/environment"] > 0.75
    assert last["rollout/turns"] == 2 and 2 < last["reward/f/size"] < 5  # two turns and a cue
    assert "f/size" in read_log(result.run_dir, "samples")[0] and any((result.run_dir / "tensorboard").iterdir())
    assert any("user: a\nassistant: e" in sample["completion"] for sample in read_log(result.run_dir, "samples"))
    assert "<pre>a</pre>" in (result.run_dir / "report.html").read_text()

    judge = tiny.write_model(tmp_path / "judge")
    transformers.AutoModelForSequenceClassification.from_pretrained(judge, num_labels=1).save_pretrained(judge)
    judged = rlsys.evaluate(configure(*given, f"rewards=[{{fn: reward_model, model: {judge}}}]"))
    assert judged["eval/environment"] == last["eval/environment"] and judged["eval/reward_model"] != 0


def test_an_interleaved_policy_learns_to_draw_and_its_evaluation_leaves_a_grid(configure_drawing, tmp_path):
    given = (f"data.eval={tmp_path}/draw.jsonl", "eval={temperature: 1, group_size: 8}", "rollout.group_size=8")
    first, *_, last = (result := rlsys.train(configure_drawing(*given, "run={steps: 20, eval_every: 0}"))).metrics
    assert first["eval/ink"] < 0.4 and last["eval/ink"] > 0.8 and last["rollout/images"] >= 1
    assert last["text/divergence"] != last["visual/divergence"] > 0 and "rollout/unfinished_images" in last
    assert Image.open(result.run_dir / "pictures/step-000020/grid.png").height == 4 * 52 + 4


def test_a_vision_language_model_learns_what_only_its_image_tells(configure_seeing, tmp_path):
    for colour in ("red", "blue"):
        Image.new("RGB", (8, 8), colour).save(tmp_path / f"{colour}.png")
    rows = [
        {"prompt": "<image>a", "image": f"{c}.png", "answer": answer} for c, answer in (("red", "e"), ("blue", "f"))
    ]
    data = "data={{train: {0}, eval: {0}}}".format(tiny.write_rows(tmp_path / "rows.jsonl", rows))
    given = ("rollout={group_size: 32, max_new_tokens: 1}", "run={steps: 30, eval_every: 0}", "algorithm.name=grpo")
    first, *_, last = rlsys.train(configure_seeing("qwen2_vl", data, *given, "rewards=[{fn: exact_match}]")).metrics
    assert first["eval/reward"] < 1 == last["eval/reward"] and last["policy/logprob_gap"] < 1e-4
