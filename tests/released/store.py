"""Writes a small run of each kind, as this rlsys stores it: `python -m tests.released.store NAME`.

Run it when a format gets a new version. The folders that are there already must never change.
"""

import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

import rlsys
from rlsys.cli import main
from rlsys.cluster.connection import connect
from tests import seeing, tiny, worlds

HOME = "/stored"  # stands for the folder's own path in its files
_WITH_PATHS = ("adapter_config.json", "config.json", "status.json", "world.json")
KINDS = ("text", "lora", "vision_language", "world", "interleaved")


def move(folder, old, new):
    for file in folder.rglob("*"):
        if file.suffix in (".yaml", ".html") or file.name in _WITH_PATHS:
            file.write_text(file.read_text().replace(str(old), str(new)))


def prepare(inputs):
    """Returns each kind's settings."""
    text, rows = (
        tiny.write_model(inputs / "text", hidden_size=16),
        tiny.write_rows(inputs / "rows.jsonl", tiny.task_rows()),
    )
    episodes, codec = worlds.write_episodes(inputs / "episodes", 3, 2), "--patch 4 --channels 4 --updates 150"
    (inputs / "images").mkdir()
    for at, pixels in enumerate(np.random.default_rng(0).integers(256, size=(4, 8, 8, 3), dtype=np.uint8)):
        Image.fromarray(pixels).save(inputs / f"images/{at}.png")
    for command in (
        f"world codec {episodes} {inputs}/fsq --levels 4,3 {codec}",
        f"world model {inputs}/fsq {inputs}/world --layers 1 --width 16 --heads 2 --action-bins 2",
        f"interleaved codec {inputs}/images {inputs}/bsq --size 8 --bits 3 {codec}",
        f"interleaved model {text} {inputs}/bsq {inputs}/interleaved",
    ):
        assert main(command.split()) == 0
    told = f"instruction_encoder: {worlds.write_t5(inputs / 't5')}, instruction_layers: [0], instruction_width: 8"
    drawn = tiny.write_rows(inputs / "drawn.jsonl", [{"prompt": "a<image>"}, {"prompt": "b<image>"}])
    shown = tiny.write_rows(
        inputs / "shown.jsonl", [{"prompt": "<image>a", "image": f"images/{n}.png"} for n in range(2)]
    )

    def job(model, data, *more):
        return [f"model.path={model}", f"data={{train: {data}, eval: {data}}}", *more]

    short = "rollout.max_new_tokens=8"
    return {
        "text": job(text, rows, short, "algorithm.name=ppo", "sync.offset=1"),
        "lora": job(text, rows, short, "lora.rank=2"),
        "vision_language": job(seeing.write_model(inputs / "seeing", "idefics3"), shown, short),
        "world": job(
            *(inputs / "world", episodes, f"world={{horizon: 2, cache: {inputs}/cache, {told}}}"),
            *("rewards=[{fn: neg_mae}]", "rollout={proposer: grouped_beam, diversity_penalty: 5}"),
        ),
        "interleaved": job(inputs / "interleaved", drawn, short),
    }


def store(name):
    common = {
        "run": {"steps": 2, "eval_every": 0},
        "data": {"prompts_per_step": 2},
        "rewards": [{"fn": "length"}, {"fn": "regex", "args": {"pattern": "[a-d]$"}}],
        "rollout": {"group_size": 4},
        "optimizer": {"lr": 0.02, "eps": 1e-3},
        "cluster": {"reward": {"workers": 1}},
    }
    with tempfile.TemporaryDirectory() as scratch, connect(None):
        folder, following = Path(scratch, name), {}
        (folder / "inputs").mkdir(parents=True)
        for kind, settings in prepare(folder / "inputs").items():
            rlsys.train(rlsys.load_config(common, [*settings, f"run.dir={folder / kind}"]))
            copy = shutil.copytree(folder / kind, Path(scratch, kind))
            rows = rlsys.train(rlsys.load_config(copy / "config.yaml", [f"run.dir={copy}", "run.steps=4"])).metrics
            following[kind] = [
                {key: row[key] for key in ("reward/mean", "grad_norm", "policy/logprob")} for row in rows[3:]
            ]
            (folder / kind / ".lock").unlink(missing_ok=True)
        (folder / "following.json").write_text(json.dumps(following, indent=2) + "\n")
        shutil.rmtree(folder / "inputs/cache")
        move(folder, folder, HOME)
        shutil.copytree(folder, Path(__file__).parent / name)


if __name__ == "__main__":
    os.environ.update(CUDA_VISIBLE_DEVICES="", DS_ACCELERATOR="cpu")
    store(sys.argv[1])
