"""A SmolLM2 with half of its layers: on-policy distillation beside supervised training for the same time.

`python -m benchmarks.distillation runs/quickstart/model` takes the quickstart's trained model as the teacher.
"""

import argparse
import json
import tempfile
from pathlib import Path
from statistics import median

import rlsys
from rlsys.cluster.connection import connect
from rlsys.examples.halving import write_half

TIMED_STEPS = 8  # of supervised training, to learn how many fit into the time


def with_completions(source, destination):
    """Writes the rows with their right answers as the supervised targets, which are as good as any teacher's."""
    rows = map(json.loads, Path(source).read_text().splitlines())
    destination.write_text("".join(json.dumps(row | {"completion": row["answer"]}) + "\n" for row in rows))
    return destination


def step_seconds(rows):
    """Returns a run's median seconds a step, which leaves out the compiling in its first."""
    return median(row["time/step"] for row in rows if "time/step" in row)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("teacher", type=Path)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, connect(None):
        scratch = Path(folder)
        write_half(arguments.teacher, scratch / "student")
        data = rlsys.load_config("quickstart").data
        inputs = [f"model.path={scratch / 'student'}", f"algorithm.reference.model={arguments.teacher}"]
        inputs += [f"data.train={data.train}", f"data.eval={data.eval}"]
        supervised = [
            "algorithm={}",
            "algorithm.name=sft",
            f"data.train={with_completions(data.train, scratch / 'train.jsonl')}",
            f"data.eval={with_completions(data.eval, scratch / 'eval.jsonl')}",
        ]

        def train(*overrides):
            run = [f"run.dir={tempfile.mkdtemp(dir=scratch)}/run", "run={eval_every: 0, keep_best: null}"]
            return rlsys.train(rlsys.load_config("distill", [*inputs, *run, *overrides])).metrics

        supervised_seconds = step_seconds(train(*supervised, f"run.steps={TIMED_STEPS}", "data.eval=null"))
        for seed in arguments.seeds:
            runs = {
                divergence: train(f"run.seed={seed}", f"algorithm.reference.divergence={divergence}")
                for divergence in ("forward_kl", "reverse_kl")
            }
            steps = round(runs["forward_kl"][-1]["step"] * step_seconds(runs["forward_kl"]) / supervised_seconds)
            runs["supervised"] = train(*supervised, f"run.seed={seed}", f"run.steps={steps}")
            for name, rows in runs.items():
                first, last = rows[0], rows[-1]
                print(
                    f"seed {seed}, {name}: {last['step']} steps in {last['step'] * step_seconds(rows):.0f} s; "
                    f"held-out exact match from {first['eval/exact_match']:.2f} to {last['eval/exact_match']:.2f}",
                    flush=True,
                )


if __name__ == "__main__":
    main()
