"""Commands that end before any worker would start."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import ray
import torch

from rlsys.cli import main
from rlsys.config.loading import to_yaml
from rlsys.reporting.terminal import Terminal
from rlsys.trajectory import Prompt


@pytest.fixture
def job(configure, tmp_path):
    (tmp_path / "job.yaml").write_text(to_yaml(configure()))
    return str(tmp_path / "job.yaml")


@pytest.fixture(autouse=True)
def no_ray(monkeypatch):
    monkeypatch.setattr("rlsys.cluster.local.embedded.Embedded.addresses", lambda *_: pytest.fail("Ray was joined"))
    assert not ray.is_initialized()


def test_check_prints_the_plan_and_writes_nothing(job, capsys, tmp_path):
    assert main(["check", job, "run.steps=6", "cluster.rollout.workers=3"]) == 0
    printed = " ".join(capsys.readouterr().out.split())
    for fact in ("12 prompts to train", "4 prompts x 4 samples", "0.04 x jsd", "6 (2 passes", "rollout actors 3 x"):
        assert fact in printed
    assert not (tmp_path / "run").exists()
    main(["check", job, "algorithm.reference={beta: 0, divergence: k3}"])
    without = capsys.readouterr().out
    assert "reference actors" in printed and "reference actors" not in without
    assert "does nothing while reference.beta is 0" in without and "warning" not in printed
    main(["check", job, "rewards.0.weight=0"])
    assert "every reward has a weight of 0" in capsys.readouterr().out


@pytest.mark.parametrize("command", ["check", pytest.param("train", marks=pytest.mark.ray)])
@pytest.mark.parametrize(
    ("override", "named"),
    [
        ("rollout.grup_size=2", "rollout.grup_size"),
        ("model.path=./nowhere", "model.path: no folder"),
        ("model.path=nobody/nothing", "model.path: nobody/nothing is not a folder"),
        ("data.train=nowhere.jsonl", "data.train: cannot read"),
        ("data.max_prompt_tokens=4", "train.jsonl, row 5: the prompt has 5 tokens"),
        ("rewards.0.fn=nowhere.py:f", "rewards[0].fn: no file"),
        ("rewards.0.fn=exact", "rewards[0].fn: 'exact' is not built in"),
        ("rewards.0.fn=dir/mine.py", "rewards[0].fn: no file"),
        ("rewards=[{fn: regex, args: {pattern: [0-9]}}]", "rewards[0].args.pattern: YAML reads this as"),
        ("env.fn=builtins:dict", "env.fn: the class dict has no method `step`"),
        ("eval={pass_at: [1], pass_of: nothing}", "eval.pass_of: no reward is named"),
        ("rewards.0.fn=ftp://judge/score", "rewards[0].fn: 'ftp://judge/score' is not built in"),
        ("algorithm.advantage=math:floor", "algorithm.advantage: a trial call failed"),
        ("algorithm.advantage=torch:sum", "algorithm.advantage: "),
        ("cluster.learner.gpus=1", "cluster.learner.gpus: the job asks for 1 GPUs"),
        ("cluster.rollout.cpus=9999", "cluster.rollout.cpus: the job asks for 9999 CPUs"),
    ],
)
def test_bad_input_gets_status_2_and_one_line(job, capsys, tmp_path, command, override, named):
    assert main([command, job, override]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("error: ") and named in line
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda folder: (folder / "config.json").unlink(), "has no config.json"),
        (lambda folder: (folder / "config.json").write_text("{"), "cannot read the config"),
        (lambda folder: (folder / "config.json").write_text('{"model_type": "t5"}'), "not a causal language model"),
        (lambda folder: (folder / "model.safetensors").write_text("x"), "is damaged"),
        (lambda folder: [file.unlink() for file in folder.glob("tokenizer*")], "tokenizer"),
        (lambda f: [(f / "model.safetensors").unlink(), torch.save({}, f / "pytorch_model.bin")], "pickled weights"),
    ],
)
def test_a_broken_model_folder_is_named(job, model, capsys, tmp_path, damage, cause):
    damage(folder := Path(shutil.copytree(model(), tmp_path / "model")))
    assert main(["check", job, f"model.path={folder}"]) == 2
    error = capsys.readouterr().err
    assert error.startswith("error: model.path: ") and cause in error


@pytest.mark.ray
def test_other_commands_refuse_what_they_cannot_do(job, capsys, tmp_path):
    for arguments, cause in [
        (["train", "no-such-recipe"], "nor a shipped recipe (agent, distill, "),
        (["eval", job], "data.eval: is required"),
        (["eval", job, "--step", "3", "data.eval=${data.train}"], "holds no run"),
        (["export", str(tmp_path), str(tmp_path / "out")], "is not a run folder"),
        (["train", job, "cluster.address=http://127.0.0.1:8265"], "cluster.address: "),
        (["train", job, "cluster.address=127.0.0.1:0"], "cluster.address: cannot join"),
    ]:
        assert main(arguments) == 2
        assert cause in capsys.readouterr().err


def test_text_stays_text_in_the_terminal(capsys):
    row, text = {"step": 0, "eval/reward": 1.0}, "[red]x\x1b[2J:smile:"
    Terminal().results([row], [{"step": 0, "prompt_id": 1, "completion": text}], [Prompt(1, None, "[/]", {})])
    printed = capsys.readouterr().out
    assert "[red]x\\x1b[2J:smile:" in printed and "[/]" in printed and "\x1b" not in printed


def test_help_loads_no_heavy_library():
    done = subprocess.run([sys.executable, "-X", "importtime", "-m", "rlsys", "--help"], capture_output=True, text=True)
    loaded = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.returncode == 0 and "rlsys.cli" in loaded
    assert not loaded & {"torch", "ray", "transformers", "deepspeed", "numpy"}


def test_a_copied_recipe_says_which_values_it_lacks(tmp_path, capsys):
    assert main(["recipes", "distill", str(tmp_path / "open")]) == 0
    assert "set algorithm.reference.model, data.train, model.path." in capsys.readouterr().out
    assert main(["recipes", "quickstart", str(tmp_path / "whole")]) == 0
    assert "???" not in capsys.readouterr().out
