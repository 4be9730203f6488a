"""Ten times each size of a job: `python -m benchmarks.scaling`.

Prompts, samples, prompt length, turns, horizon and run length are whole jobs through Ray, on a Llama of 4 layers of
width 128, which is small enough for any overhead to show. The `compiled-` cases repeat those of one step at the least
width that compiles. Rows of data and steps in a report need no worker.
"""

import argparse
import json
import random
import resource

import numpy as np
import transformers

import rlsys
from benchmarks import common, observing
from benchmarks.common import SAMPLES, apart
from rlsys.kinds.world import memory
from rlsys.model.compiling import MIN_WIDTH
from rlsys.reporting.page import write_report
from rlsys.runs.folder import RunFolder
from rlsys.runs.logs import METRICS
from rlsys.runs.logs import SAMPLES as SAMPLE_LOG
from rlsys.training.plan import make_plan
from rlsys.trajectory import Scene
from tests import tiny, worlds

NARROW = 128
SHAPE = {"intermediate_size": 512, "num_hidden_layers": 4, "head_dim": 32, "spread": 0.02}
SHAPE |= {"max_position_embeddings": 4096}
NEW_TOKENS, WARMUP, RECENT = 16, 2, 6
SMALL = {"prompts": 8, "samples": SAMPLES, "tokens": 128, "steps": 7}
TURN_TOKENS, REPLY = 8, "efgh efg"


def text_job(scratch, prompts, samples, tokens, steps, width=NARROW):
    rng, model = random.Random(0), tiny.write_model(scratch / "model", hidden_size=width, **SHAPE)
    rows = [{"prompt": "".join(rng.choices("efgh :?", k=tokens - 1))} for _ in range(160)]
    config = {
        "model": {"path": str(model)},
        "data": {"train": tiny.write_rows(scratch / "rows.jsonl", rows), "prompts_per_step": prompts},
        "rollout": {"group_size": samples, "max_new_tokens": NEW_TOKENS, "min_new_tokens": NEW_TOKENS},
    }
    needed = common.text_operations(
        transformers.AutoConfig.from_pretrained(model), prompts, tokens, NEW_TOKENS, samples
    )
    return measured(scratch, config, steps, needed)


class Tool:
    def step(self, text):
        return rlsys.Reply(REPLY, random.random())


def episode_job(scratch, turns, width=NARROW):
    model, prompts = tiny.write_model(scratch / "model", hidden_size=width, **SHAPE), 2
    config = {
        "model": {"path": str(model)},
        "data": {"train": tiny.write_rows(scratch / "rows.jsonl", tiny.task_rows()), "prompts_per_step": prompts},
        "rollout": {"group_size": SAMPLES, "max_new_tokens": TURN_TOKENS, "min_new_tokens": TURN_TOKENS},
        "env": {"fn": f"{__file__}:Tool", "max_turns": turns},
    }
    length = turns * (TURN_TOKENS + len(REPLY))
    needed = common.text_operations(transformers.AutoConfig.from_pretrained(model), prompts, 4, length)
    return measured(scratch, config, 5, needed)


def reading_data(scratch, rows):
    """All that comes before the workers' start."""
    rng, model = random.Random(0), tiny.write_model(scratch / "model")
    with (scratch / "rows.jsonl").open("w") as file:
        for _ in range(rows):
            print(json.dumps({"prompt": "".join(rng.choices("efgh :?", k=40)), "answer": "e"}), file=file)
    settings = {"model": {"path": str(model)}, "data": {"train": file.name}, "rewards": [{"fn": "exact_match"}]}
    return measured_call(make_plan, rlsys.load_config(settings, [f"run.dir={scratch / 'run'}"]))


def writing_report(scratch, steps):
    """Of a real run's first step, with its samples, repeated with noise."""
    text_job(scratch, prompts=1, samples=SAMPLES, tokens=16, steps=WARMUP + 1)
    folder, rng = RunFolder(scratch / "run"), random.Random(0)

    def with_noise(row):
        return {key: rng.random() if isinstance(value, float) else value for key, value in row.items()}

    for name in (METRICS, SAMPLE_LOG):
        first = [row for row in folder.logs.read(name) if row["step"] == 1]
        for step in range(WARMUP + 2, steps + 1):
            folder.logs.append(name, [with_noise(row) | {"step": step} for row in first])
    return measured_call(write_report, [folder], scratch / "report.html")


def measured_call(function, *arguments):
    _, seconds = common.timed(function, *arguments)
    return {"seconds": seconds, "memory": 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss}


def world_job(scratch, horizon, width=NARROW):
    model, size = worlds.write_model(scratch / "model", hidden_size=width, **SHAPE), 16
    episodes = worlds.write_episodes(scratch / "episodes", change=lambda at, own: own.update(worlds.episode(at, 102)))
    layout = {"frame_codes": worlds.CODES, "context_codes": worlds.CODES, "action_bins": worlds.BINS}
    layout["codec_args"] = {"context": [16, 16], "frame": [4, 4]}
    config = {
        "model": {"path": str(model), "kind": "world"},
        "world": {"codec": worlds.CODEC, "horizon": horizon, "recent": RECENT, "cache": str(scratch), **layout},
        "data": {"train": str(episodes), "prompts_per_step": 1},
        "rollout": {"proposer": "grouped_beam", "group_size": 4, "diversity_penalty": 20.0},
    }
    rng = np.random.default_rng(0)
    scene = Scene(np.zeros(256, int), np.zeros(size, int), np.zeros((horizon + 1, 2), int))
    codes = rng.integers(1 << 30, size=(4, horizon, size))  # no two videos alike
    sequences = [s.tokens for video in memory.videos(scene, codes, codes * 0.0, RECENT) for s in video.segments]
    needed = common.operations(transformers.AutoConfig.from_pretrained(model), sequences, codes.size)
    return measured(scratch, config, 5, needed)


def measured(scratch, config, steps, needed):
    rows = observing.train(config | {"run": {"dir": str(scratch / "run"), "steps": steps}}, scratch)[WARMUP - 1 :]
    step = common.medians([{key: row[key] for key in ("seconds", "driver")} for row in rows])
    total = sum(row["seconds"] for row in rows)
    return step | {"operations": needed, "memory": rows[-1]["memory"], "total": total}


def report(what, small, large):
    forms = {"operations": (1e-9, "GFLOP a pass"), "seconds": (1, "s"), "memory": (1e-6, "MB"), "driver": (1e3, "ms")}
    print(what)
    for key in (key for key in forms if key in small):
        scale, unit = forms[key]
        ratio = large[key] / small[key]
        print(f"  {key}: {scale * small[key]:.4g} to {scale * large[key]:.4g} {unit}, {ratio:.1f} times", flush=True)


def whole_run(scratch, steps):
    run = text_job(scratch, prompts=1, samples=SAMPLES, tokens=16, steps=WARMUP + steps)
    return run | {"seconds": run["total"], "operations": steps * run["operations"]}


# By name: the job, its usual sizes, and the one of them that grows.
CASES = {
    "prompts": (text_job, SMALL, "prompts"),
    "samples": (text_job, SMALL, "samples"),
    "prompt-length": (text_job, SMALL, "tokens"),
    "turns": (episode_job, {"turns": 8}, "turns"),
    "horizon": (world_job, {"horizon": 10}, "horizon"),
    "run-length": (whole_run, {"steps": 50}, "steps"),
    "rows": (reading_data, {"rows": 100_000}, "rows"),
    "report": (writing_report, {"steps": 2000}, "steps"),
}
CASES |= {
    f"compiled-{name}": (job, usual | {"width": MIN_WIDTH}, key)
    for name, (job, usual, key) in CASES.items()
    if job in (text_job, episode_job, world_job)
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", nargs="+", choices=CASES, default=list(CASES))
    for name in parser.parse_args().sizes:
        job, usual, key = CASES[name]
        larger = usual | {key: 10 * usual[key]}
        report(f"{name}: {usual[key]} to {larger[key]}", apart(job, **usual), apart(job, **larger))


if __name__ == "__main__":
    main()
