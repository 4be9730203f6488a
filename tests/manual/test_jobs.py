"""The manual's additions to the README's job train, with a tiny model in place of the hub's."""

import json
import sys
from pathlib import Path

import pytest
from omegaconf import OmegaConf

from rlsys.cli import main
from tests import tiny
from tests.end_to_end import read_log
from tests.judges import judge_server
from tests.manual.pages import README, ROOT, blocks, examples, write_files

pytestmark = [pytest.mark.ray, pytest.mark.usefixtures("shared_connection")]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """The current folder of a reader, with the files that the examples name."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    write_files(ROOT / "docs/data-and-rewards.md", tmp_path)
    row = json.loads(blocks(README, "json")[0].text)
    tiny.write_rows(tmp_path / "train.jsonl", [row])
    tiny.write_rows(tmp_path / "test.jsonl", [row | {"prompt": [{"role": "user", "content": "What is 1 + 4?"}]}])


@pytest.fixture
def write_job(chat_model):
    """Writes job.yaml: the README's job, with the example at each of the `places` and with these `changes`."""

    def write(*places, **changes):
        shown = [blocks(README, "yaml")[0], *(examples(place, "yaml")[0] for place in places)]
        small = {
            "run": {"steps": 2},
            "model": {"path": str(chat_model())},
            "data": {"prompts_per_step": 4},
            "rollout": {"group_size": 2, "max_new_tokens": 4},
            "cluster": {"reward": {"workers": 1}},
        }
        job = OmegaConf.merge(*(OmegaConf.create(block.text) for block in shown), small, changes)
        OmegaConf.save(job, "job.yaml")

    return write


def run_commands(place):
    for block in examples(place, "sh"):
        for program, *words in block.commands:
            assert program == "rlsys" and main(words) == 0


def test_a_mixture_retires_prompts_stops_early_and_is_debugged_and_read(write_job, capsys):
    write_job(
        "data-and-rewards.md#mixtures",
        "data-and-rewards.md#retiring-prompts",
        "runs.md#stopping-early",
        "objectives.md#the-gap-between-sampler-and-learner",
        run={"steps": 40, "eval_every": 5},
    )
    Path("new.py").write_text("def score(completions):\n    return [7.0] * len(completions)\n")
    run_commands("data-and-rewards.md#debugging-a-reward")
    last = read_log(Path("runs/demo"))[-1]
    # A random model never answers, so four more evaluations pass without a better one.
    assert last["step"] == 20 and last["eval/reward"] == 0
    assert (last["source/train/groups"], last["source/sums/groups"], last["data/retired"]) == (3, 1, 1)
    assert last["policy/importance_masked"] == 0
    assert "The reward has changed for 120 of 160 samples." in capsys.readouterr().out

    run_commands("runs.md#reading-samples")
    printed = capsys.readouterr().out
    assert "3 of 80 matching groups" in printed and "0 of 0 matching groups" in printed


def test_a_judge_scores_and_the_trackers_follow(write_job, tmp_path, monkeypatch):
    monkeypatch.setenv("JUDGE_KEY", "key-of-the-judge")
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("CONFIG", "CACHE", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / "home"))
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    write_job("data-and-rewards.md#a-judge", "runs.md#trackers")
    with judge_server() as server:
        server.reply = lambda mark, question: f"{mark}: 7"
        assert main(["train", "job.yaml", f"rewards.0.args.base_url=http://127.0.0.1:{server.server_port}/v1"]) == 0
    run_dir = Path("runs/demo")
    assert [row["reward/judge"] for row in read_log(run_dir)] == pytest.approx([0.7, 0.7])
    assert {key for _, _, key, _ in server.requests} == {"Bearer key-of-the-judge"}
    assert "tracker" not in [event["event"] for event in read_log(run_dir, "events")]
    assert Path("mlflow.db").exists() and (run_dir / "tensorboard").exists() and (run_dir / "wandb").exists()


def test_an_adapter_learns_a_conversation_and_then_from_a_teacher(write_job, chat_model):
    conversation = json.loads(examples("objectives.md#supervised-training", "json")[0].text)
    tiny.write_rows(Path("conversations.jsonl"), [conversation])
    write_job("objectives.md#supervised-training", rewards=[], lora={"rank": 2}, optimizer={"lr": 0.01})
    assert main(["train", "job.yaml", "data.train=conversations.jsonl", "run.dir=runs/first"]) == 0
    first, second = read_log(Path("runs/first"))
    assert second["loss/total"] < first["loss/total"]

    write_job("objectives.md#distillation", algorithm={"reference": {"model": str(chat_model())}})
    run_commands("gpus.md#starting-from-an-adapter")
    # The teacher is the adapter's base, so only the adapter sets the two apart.
    assert read_log(Path("runs/second"))[0]["reference/divergence"] > 1e-6
    assert json.loads(Path("runs/second/model/adapter_config.json").read_text())["r"] == 2
