"""Whole runs on the cards of this machine, where Ray and DeepSpeed are installed."""

from pathlib import Path

import pytest
import torch

import rlsys
from tests import tiny

TASKS = Path(__file__).parents[1] / "tasks.py"


@pytest.mark.parametrize("engine", ["torch", "vllm"])
@pytest.mark.parametrize(
    "layout", ["cluster.colocate=true", "cluster.colocate=false", "lora.rank=8", "cluster.learner.offload=optimizer"]
)
def test_the_reward_rises(tmp_path, engine, layout):
    for library in ("ray", "deepspeed", engine):
        pytest.importorskip(library)
    wide = {"hidden_size": 128, "num_attention_heads": 2, "head_dim": 64}
    rows = tiny.write_rows(tmp_path / "rows.jsonl", [row | {"answer": "e"} for row in tiny.task_rows()])
    settings = {
        "run": {"dir": str(tmp_path / "run"), "steps": 30},
        "model": {"path": str(tiny.write_model(tmp_path / "model", spread=0.1, **wide))},
        "data": {"train": rows, "prompts_per_step": 4},
        "rewards": [{"fn": f"{TASKS}:echo"}],
        "rollout": {"engine": engine, "group_size": 16, "max_new_tokens": 3},
        "optimizer": {"lr": 0.002},
        "cluster": {"learner": {"workers": min(2, torch.cuda.device_count())}},
    }
    steps = rlsys.train(rlsys.load_config(settings, [layout])).metrics
    assert steps[0]["reward/mean"] < 0.3 < 0.7 < steps[-1]["reward/mean"]
    assert max(row["policy/logprob_gap"] for row in steps) < 0.1  # in bf16
