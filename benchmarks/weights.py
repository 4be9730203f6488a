"""What SmolLM2's weights cost to send and to save: `sync/bytes`, and a checkpoint's pause beside its whole writing."""

import json
import time
from statistics import median

import rlsys
from benchmarks.common import MODEL, apart

STEPS = 6


def measure(scratch):
    """Trains the quickstart at a rate of 1e-6. After each pause it waits for the disk, as a blocking save would."""
    from rlsys.training.saving import Saver

    begin, pauses, wholes = Saver.begin_checkpoint, [], []

    async def timed(saver, *arguments):
        began = time.perf_counter()
        await begin(saver, *arguments)
        pauses.append(time.perf_counter() - began)
        await saver.finish_checkpoint()
        wholes.append(time.perf_counter() - began)

    Saver.begin_checkpoint = timed
    overrides = [
        "model.precision=bf16",
        "model.compile=false",
        "optimizer={lr: 1e-6, warmup_steps: 0, decay: constant}",
    ]
    overrides += [
        "data={eval: null, prompts_per_step: 2}",
        f"run={{dir: {scratch}/run, steps: {STEPS}, checkpoint_every: 1}}",
    ]
    metrics = rlsys.train(rlsys.load_config("quickstart", overrides)).metrics
    return {"pauses": pauses, "wholes": wholes, "metrics": metrics}


def main():
    from rlsys.utils.model_files import locate_model, parameter_counts

    size = 2 * parameter_counts(locate_model(MODEL)).total()
    result = apart(measure)
    figures = {
        "sync/bytes, as a share of the model": [round(row["sync/bytes"] / size, 4) for row in result["metrics"]],
        "gradient's norm": [round(row["grad_norm"], 2) for row in result["metrics"]],
        "seconds to publish": [round(row["time/publish"], 2) for row in result["metrics"]],
        "a checkpoint's pause, seconds": [round(seconds, 2) for seconds in result["pauses"]],
        "until it is complete": [round(seconds, 2) for seconds in result["wholes"]],
        "pause / whole, of the medians": round(median(result["pauses"]) / median(result["wholes"]), 2),
    }
    print("\n".join(f"{name}: {json.dumps(value)}" for name, value in figures.items()))


if __name__ == "__main__":
    main()
