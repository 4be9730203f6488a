"""The configs of large models, and the planner's tables for them. `make docs` writes those into the manual."""

import json
import re
import tempfile
from pathlib import Path

import rlsys
from rlsys.sizing.hardware import GB, Hardware
from rlsys.sizing.layout import Layout
from rlsys.sizing.report import workload_of
from rlsys.sizing.step_time import checkpoint_seconds, step_seconds

ROOT = Path(__file__).parents[1]
PAGE = ROOT / "docs/large-models.md"

_SIZES = ("hidden_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads", "intermediate_size")
_QWEN = {"model_type": "qwen3", "vocab_size": 151936, "head_dim": 128, "max_position_embeddings": 40960}
_EXPERTS = {"model_type": "qwen3_moe", "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
_LLAMA = {"model_type": "llama", "vocab_size": 128256, "max_position_embeddings": 131072}
# As their makers publish them: the sizes, the other settings, and the billions of parameters.
MODELS = {
    "Qwen/Qwen3-1.7B": ((2048, 28, 16, 8, 6144), _QWEN | {"tie_word_embeddings": True}, 1.7),
    "Qwen/Qwen3-8B": ((4096, 36, 32, 8, 12288), _QWEN, 8.2),
    "Qwen/Qwen3-14B": ((5120, 40, 40, 8, 17408), _QWEN, 14.8),
    "Qwen/Qwen3-30B-A3B": ((2048, 48, 32, 4, 6144), _QWEN | _EXPERTS, 30.5),
    "Qwen/Qwen3-32B": ((5120, 64, 64, 8, 25600), _QWEN, 32.8),
    "meta-llama/Llama-3.3-70B-Instruct": ((8192, 80, 64, 8, 28672), _LLAMA, 70.6),
}
RECIPES = {
    "gsm8k-1-gpu.yaml": "1x24",
    "gsm8k-8-gpus.yaml": "8x80",
    "gsm8k-4-nodes.yaml": "32x80",
    "gsm8k-30b-moe.yaml": "16x80",
    "gsm8k-32b.yaml": "16x80",
    "gsm8k-70b.yaml": "32x80",
}


def write_config(folder, name):
    """Returns a folder that holds nothing but the config.json of one of the MODELS."""
    sizes, settings, _ = MODELS[name]
    (path := Path(folder, name)).mkdir(parents=True, exist_ok=True)
    (path / "config.json").write_text(json.dumps(dict(zip(_SIZES, sizes, strict=True)) | settings))
    return path


def recipe(folder, file, *overrides):
    """Returns the name of a recipe's model, and its config with a folder in that one's place."""
    name = rlsys.load_config(ROOT / "configs" / file).model.path
    return name, rlsys.load_config(ROOT / "configs" / file, [f"model.path={write_config(folder, name)}", *overrides])


def _table(rows):
    lines = ["| " + " | ".join(row) + " |" for row in rows]
    return "\n".join([lines[0], "|---" * len(rows[0]) + "|", *lines[1:]])


def _recipes_table(folder):
    rows = [
        [
            "config",
            "trains",
            "GPUs",
            "GB of a GPU: learning",
            "rollout, at least",
            "GB on a node",
            "of that, object store",
        ]
    ]
    for file, gpus in RECIPES.items():
        name, config = recipe(folder, file)
        layout = Layout(workload_of(config), Hardware.parse(gpus))
        sizes = (layout.gpu_need("learner"), layout.gpu_need("rollout"), layout.node_bytes, layout.store_bytes)
        model = name.partition("/")[2] + ", with LoRA" * bool(config.lora.rank)
        rows.append([f"[{file}](../configs/{file})", model, gpus, *(f"{size / GB:,.0f}" for size in sizes)])
    return _table(rows)


def _times_table(folder):
    def apart(gpus):
        workers = {"learner": gpus // 2, "rollout": gpus // 2}
        counts = [f"cluster.{role}.workers={count}" for role, count in workers.items()]
        return ["cluster.colocate=false", f"data.prompts_per_step={16 * gpus}", *counts]

    jobs = {
        "8B on 8 GPUs": ("gsm8k-8-gpus.yaml", 8, []),
        "the same, moving every role": (
            "gsm8k-8-gpus.yaml",
            8,
            ["cluster.resident=[]", "cluster.reference={on_learners: false, workers: 8}"],
        ),
        "8B on 64, half for rollout": ("gsm8k-8-gpus.yaml", 64, apart(64)),
        "8B on 512, half for rollout": ("gsm8k-8-gpus.yaml", 512, apart(512)),
        "70B on 32": ("gsm8k-70b.yaml", 32, []),
    }
    columns = []
    for file, gpus, overrides in jobs.values():
        layout = Layout(workload_of(recipe(folder, file, *overrides)[1]), Hardware(gpus, 80 * GB))
        pause, writing = checkpoint_seconds(layout)
        columns.append(
            step_seconds(layout) | {"a checkpoint's pause": pause, "its writing, in the background": writing}
        )
    parts = [part for part in columns[0] if any(column[part] for column in columns)]
    return _table([["seconds", *jobs], *([part, *(f"{column[part]:,.1f}" for column in columns)] for part in parts)])


def page():
    """Returns the manual's page with the tables of today."""
    text = PAGE.read_text()
    with tempfile.TemporaryDirectory() as folder:
        for name, table in {"recipes": _recipes_table(folder), "times": _times_table(folder)}.items():
            mark = f"<!-- The {name} come from the planner, by `make docs`. -->\n"
            text = re.sub(rf"(?<={mark})(\n(\|.*\n)+)?", f"\n{table}\n", text, count=1)
    return text


if __name__ == "__main__":
    PAGE.write_text(page())
