"""A SmolLM2 with half of its layers: on-policy distillation beside supervised training for the same time."""

import json
import sys
import tempfile
from pathlib import Path
from statistics import median

import rlsys
from benchmarks.common import MODEL
from rlsys.cluster.connection import connect
from rlsys.examples import halving

SHOWN = ("eval/exact_match", "eval/loss")


def seconds(rows):
    return sum(row.get("time/step", 0) for row in rows)


def main(overrides):
    """Supervised training is on the teacher's greedy replies, whose making is not counted against it."""
    with tempfile.TemporaryDirectory() as scratch:
        halving.main(start := Path(scratch, "start"))
        data = f"data={{train: {start}/train.jsonl, eval: {start}/eval.jsonl}}"

        def config(recipe, name, model, *more):
            return rlsys.load_config(recipe, [data, f"model.path={model}", f"run.dir={scratch}/{name}", *more])

        with connect(None):
            whole = rlsys.evaluate(config("distill", "none", MODEL))
            warmed = rlsys.train(config("distill-sft", "warm", start / "student"))
            distilled = rlsys.train(config("distill", "distill", warmed.model_dir, *overrides)).metrics
            budget = seconds(warmed.metrics) + seconds(distilled)
            steps = round(budget / median(row["time/step"] for row in warmed.metrics[1:]))
            trained = rlsys.train(config("distill-sft", "sft", start / "student", f"run.steps={steps}")).metrics
    results = {"the whole model": whole, "half": warmed.metrics[0], "after the first stage": warmed.metrics[-1]}
    results |= {"then distilled": distilled[-1], "supervised alone": trained[-1]}
    for name, row in results.items():
        print(name, json.dumps({key: row.get(key) for key in ("step", *SHOWN)}))
    print(f"seconds of training: {budget:.0f} with distillation, {seconds(trained):.0f} supervised")


if __name__ == "__main__":
    main(sys.argv[1:])
