"""Jobs as a Python user gives them: objects, callbacks, mixtures, a teacher, a debugger and a notebook."""

import json
import os
import re
import subprocess
import sys
import threading

import pandas
import pytest
import torch
from jupyter_client.manager import start_new_kernel
from safetensors.torch import load_file

import rlsys
from rlsys import InputError
from rlsys.cli import main
from rlsys.reporting.metric_names import may_log
from rlsys.reporting.metrics import measured
from rlsys.runs.folder import RunFolder
from tests import tiny
from tests.end_to_end import read_log
from tests.programs import say

pytestmark = pytest.mark.ray
shared = pytest.mark.usefixtures("shared_connection")


def printed_json(capsys, *words):
    capsys.readouterr()
    assert main([*map(str, words), "--json"]) == 0
    return [json.loads(line) for line in capsys.readouterr().out.splitlines()]


def assert_all_metrics_are_foreseen(config, result):
    defined = {key for row in result.metrics for key, value in measured(row, 1).items() if value is not None} - {"step"}
    assert [key for key in defined if not may_log(config, key)] == []


@shared
def test_objects_train_as_their_files_do_and_a_callback_finishes_the_run(configure, tmp_path):
    common = ("run.steps=4", "algorithm.name=dr_grpo")
    from_files = rlsys.train(configure(*common, f"run.dir={tmp_path}/files", "rewards.0.name=own"))

    def objects(length):
        def share(completions, answer):
            return [text.count(letter) / length for text, letter in zip(completions, answer, strict=True)]

        return {"data": pandas.DataFrame(tiny.task_rows()), "rewards": [{"fn": share, "name": "own"}]}

    seen = []
    config = configure(*common)
    half = rlsys.train(config, **objects(3), callbacks=[lambda row: seen.append(row) or row["step"] == 2])
    assert seen == half.metrics and len(seen) == 2 and (half.model_dir / "model.safetensors").exists()
    with pytest.raises(InputError, match="was an object in a Python program"):
        rlsys.train(half.run_dir / "config.yaml")
    with pytest.raises(ZeroDivisionError):
        rlsys.train(config, **objects(3), callbacks=[lambda row: 1 / 0])
    assert RunFolder(half.run_dir).checkpoints.steps() == [2, 3]
    whole = rlsys.train(config, **objects(3))
    assert read_log(whole.run_dir) == read_log(from_files.run_dir) and "changed" not in str(
        read_log(whole.run_dir, "events")
    )
    with pytest.raises(InputError, match="the code of <python>:share has changed"):
        rlsys.train(config, **objects(4))
    lock = threading.Lock()
    with pytest.raises(InputError, match=r"rewards\[0\].fn: workers get a copy .* cannot pickle"):
        rlsys.train(config, rewards=[lambda completions: lock and []])


@shared
def test_a_mixture_resumes_exactly_stops_early_and_is_read_and_scored_again(settings, tmp_path, capsys):
    def config(name, *overrides):
        easy = {"path": tiny.write_rows(tmp_path / "easy.jsonl", [{"prompt": "h" * n} for n in range(1, 7)])}
        hard = {"path": settings["data"]["train"], "name": "hard"}
        own = {"rewards": [{"fn": "regex", "args": {"pattern": ""}}]}
        data = {
            "train": [hard | {"weight": 3}, easy | own],
            "eval": [hard, easy],
            "prompts_per_step": 4,
            "retire_after": 1,
        }
        common = [f"run={{dir: {tmp_path / name}, steps: 6, eval_every: 3}}", "algorithm.name=dr_grpo", "sync.offset=1"]
        return rlsys.load_config(settings | {"data": data}, [*common, *overrides])

    plain = rlsys.train(config("plain"))
    assert_all_metrics_are_foreseen(config("plain"), plain)
    for row in plain.metrics[1:]:
        assert (row["source/hard/groups"], row["source/easy/groups"], row["source/easy/reward"]) == (3, 1, 1)
        assert row["reward/mean"] == pytest.approx(0.75 * row["source/hard/reward"] + 0.25)
    assert plain.metrics[-1]["eval/source/easy/reward"] == 1 and plain.metrics[-1]["data/retired"] >= 5
    samples = read_log(plain.run_dir, "samples")
    assert {(sample["source"], *sample["scores"]) for sample in samples} == {("hard", "echo"), ("easy", "easy.regex")}

    early = "run.early_stop={metric: eval/source/easy/reward, patience: 1}"
    stopped = rlsys.train(config("resumed", early))
    assert stopped.metrics[-1]["step"] == 3 and rlsys.train(config("resumed", early)) == stopped
    assert "finished: at step 3, since eval/source/easy/reward has not beaten 1" in capsys.readouterr().out
    resumed = rlsys.train(config("resumed"))
    assert read_log(resumed.run_dir) == read_log(plain.run_dir) and read_log(resumed.run_dir, "samples") == samples
    torch.testing.assert_close(
        *(load_file(own.model_dir / "model.safetensors") for own in (plain, resumed)), rtol=0, atol=0
    )

    wanted = [sample for sample in samples if sample["step"] == 2 and sample["source"] == "hard"]
    assert printed_json(capsys, "samples", plain.run_dir, "--step=2", "--source=hard") == wanted
    assert main(["samples", str(plain.run_dir), "--source=Hard"]) == 2
    assert "no samples of the source 'Hard'; its sources are easy, hard" in capsys.readouterr().err
    good = printed_json(capsys, "samples", plain.run_dir, "--no-tied", "--at-least=0.3", "--last=0")
    assert good and all(max(sample["reward"] for sample in good[at : at + 4]) >= 0.3 for at in range(0, len(good), 4))
    assert main(["samples", str(plain.run_dir), "--eval", "--source=easy", "--last=1"]) == 0
    assert re.fullmatch(
        r"step 6, prompt 6 of easy\n  > hhhhhh\n  reward 1, truncated\n.*1 of 18 matching.*",
        capsys.readouterr().out,
        re.S,
    )

    again = printed_json(capsys, "rescore", plain.run_dir / "config.yaml")
    assert [row["reward"] for row in again] == [sample["reward"] for sample in samples]
    longer = printed_json(capsys, "rescore", plain.run_dir / "config.yaml", "--source=hard", "rewards.0.fn=length")
    assert [row["reward"] for row in longer] == [
        -sample["trained_tokens"] for sample in samples if sample["source"] == "hard"
    ]
    assert main(["rescore", str(plain.run_dir / "config.yaml"), "rewards.1.weight=2"]) == 0
    assert "The reward has changed for 24 of 96 samples." in capsys.readouterr().out


@shared
def test_a_student_learns_from_a_teacher_alone(configure, model, tmp_path):
    teacher = model("qwen3", spread=0.5)
    held_out = tiny.write_rows(tmp_path / "eval.jsonl", tiny.supervised_rows(16)[12:])
    config = configure(
        f"algorithm={{name: distill, reference: {{model: {teacher}}}}}",
        *("rewards=[]", "rollout.group_size=1", "data.prompts_per_step=12", f"data.eval={held_out}"),
        "run={steps: 30, eval_every: 0, export_precision: bf16}",
    )
    result = rlsys.train(config)
    assert_all_metrics_are_foreseen(config, result)
    start, first, *_, last = result.metrics
    assert (
        last["reference/divergence"] < 0.6 * first["reference/divergence"] and last["eval/loss"] != start["eval/loss"]
    )
    assert "reward/mean" not in last and last["rollout/length"] > 1
    assert {weight.dtype for weight in load_file(result.model_dir / "model.safetensors").values()} == {torch.bfloat16}


@shared
@pytest.mark.parametrize("in_process", [False, True])
def test_a_closure_is_an_agent_and_can_run_in_the_users_process(configure, capsys, in_process):
    calls = []

    def agent(base_url, api_key, prompt):
        calls.append(prompt)
        return len(say(base_url, api_key, prompt, say(base_url, api_key, prompt), "g"))

    config = configure(
        "run.steps=2", "algorithm.name=dr_grpo", f"cluster.in_process={in_process}", "data.prompts_per_step=2"
    )
    objects = {
        "agent": agent,
        "rewards": [{"fn": lambda turns: [os.getpid()] * len(turns), "name": "pid", "weight": 0}],
    }
    result = rlsys.train(config, **objects)
    assert len(calls) == 16 * in_process and (result.metrics[-1]["reward/pid"] == os.getpid()) == in_process
    assert result.metrics[-1]["rollout/turns"] == 2 and result.metrics[-1]["grad_norm"] > 0
    (result.run_dir.parent / "new.py").write_text("def last(turns): return [len(own[-1]['content']) for own in turns]")
    saved = (result.run_dir / "config.yaml", f"rewards.0.fn={result.run_dir.parent}/new.py:last")
    for row in printed_json(capsys, "rescore", *saved):
        assert row["scores"]["pid"] == row["scores"]["environment"] == row["reward"] == row["before"]["reward"]


def test_a_breakpoint_in_a_reward_has_the_users_terminal(settings, tmp_path):
    (tmp_path / "reward.py").write_text(
        "def f(completions, answer):\n    breakpoint()\n    return [0.0] * len(answer)\n"
    )
    (tmp_path / "job.yaml").write_text(json.dumps(settings | {"rewards": [{"fn": "reward.py:f", "timeout": 0.001}]}))
    overrides = ["run.steps=1", "data.prompts_per_step=1", "algorithm.name=dr_grpo", "cluster.in_process=true"]
    command = [sys.executable, "-m", "rlsys", "train", "job.yaml", *overrides]
    typed = "p 100 + len(answer)\nc\n"
    done = subprocess.run(command, cwd=tmp_path, input=typed, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0 and "(Pdb) 104" in done.stdout, done.stdout + done.stderr


def test_a_notebook_trains_twice_and_shows_the_curves(settings, tmp_path):
    cells = [
        f"import datasets, rlsys\njob = {settings | {'algorithm': {'name': 'dr_grpo'}}!r}",
        f"rows = datasets.Dataset.from_list({tiny.task_rows()!r})\nletter = 'e'",
        *(
            f"rlsys.train(job | {{'run': {{'dir': '{name}', 'steps': 2}}}}, data=rows, "
            "rewards=[lambda completions: [text.count(letter) for text in completions]])"
            for name in ("first", "second")
        ),
    ]
    manager, client = start_new_kernel(cwd=str(tmp_path), env=os.environ | {"IPYTHONDIR": str(tmp_path / "ipython")})
    messages = []
    try:
        for cell in cells:
            answer = client.execute_interactive(cell, output_hook=messages.append, timeout=600)["content"]
            assert answer["status"] == "ok", answer
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    shown = [message["content"]["data"]["text/html"] for message in messages if message["msg_type"] == "execute_result"]
    assert len(shown) == 2 and all('aria-label="reward/mean by step"' in html and "<polyline" in html for html in shown)
    assert "step    2/2" in "".join(
        message["content"]["text"] for message in messages if message["msg_type"] == "stream"
    )
    assert read_log(tmp_path / "first") == read_log(tmp_path / "second")
