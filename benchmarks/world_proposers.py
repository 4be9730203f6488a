"""RL with each proposer against more supervised training: `make world`, then `python -m benchmarks.world_proposers`.

Every run starts from that example's supervised model. Finished runs are kept, so it resumes.
"""

import argparse
import json
from pathlib import Path
from statistics import fmean

import numpy as np

import rlsys
from rlsys.cluster.connection import connect
from rlsys.runs.folder import RunFolder
from rlsys.runs.logs import EVAL_SAMPLES, METRICS

START, EXAMPLE, FOLDER = Path("runs/world-start"), Path("runs/world"), Path("runs/world-proposers")
# Each proposer's better learning rate of those that were tried on episodes of another seed.
RATES = {"sample": 1e-3, "beam": 3e-4, "grouped_beam": 3e-4}
MEASURES = {"object_iou": 3, "psnr": 2, "repeated_frames": 2, "sampled/object_iou": 3, "sampled/repeated_frames": 2}
PICTURE = Path(__file__).parents[1] / "docs/world.png"


def configure(recipe, model, folder, *overrides):
    return rlsys.load_config(
        recipe, [f"model.path={model}", f"data.train={START}/episodes", f"run.dir={folder}", *overrides]
    )


def evaluated(name, model, controls=False):
    """Returns a model's held-out metrics. All models sample with the same random numbers."""
    if not (saved := FOLDER / f"{name}.json").exists():
        given = (f"data.eval={START}/episodes", f"eval.controls={controls}", "eval.samples=1")
        saved.write_text(json.dumps(rlsys.evaluate(configure("world", model, FOLDER / f"{name}-eval", *given))))
    return json.loads(saved.read_text())


def trained(name, seed, recipe, *overrides):
    """Returns the held-out metrics after a run from the supervised model."""
    folder = FOLDER / f"{name}-{seed}"
    model = rlsys.train(configure(recipe, START / "sft/model", folder, f"run.seed={seed}", *overrides)).model_dir
    return evaluated(folder.name, model)


def step_seconds(run):
    return [row["time/step"] for row in RunFolder(run).logs.read(METRICS) if "time/step" in row]


def row(name, results, prefix="eval"):
    cells = []
    for measure, digits in MEASURES.items():
        values = [result[f"{prefix}/{measure}"] for result in results if f"{prefix}/{measure}" in result]
        spread = f" ({min(values):.{digits}f} to {max(values):.{digits}f})" if len(values) > 1 else ""
        cells.append(f"{fmean(values):.{digits}f}{spread}" if values else "")
    return f"| {name} | {' | '.join(cells)} |"


def draw(run):
    """Of the held-out episodes that have GIFs, the two whose reward has gained most, and the one that has lost most."""
    import matplotlib.pyplot as plt
    from PIL import Image, ImageSequence

    first, *_, last = sorted(path for path in (run / "pictures").iterdir() if path.name.count("-") == 1)
    samples = RunFolder(run).logs.read(EVAL_SAMPLES)
    old, new = ([row["reward"] for row in samples if row["step"] == ends["step"]] for ends in (samples[0], samples[-1]))
    gains = {number: new[number - 1] - old[number - 1] for number in range(1, len(list(last.iterdir())) + 1)}
    worst, *_, second, best = sorted(gains, key=gains.get)
    figure, axes = plt.subplots(3, 1, figsize=(12, 9), layout="constrained")
    for number, axis in zip((best, second, worst), axes, strict=True):
        axis.set_title(f"episode {number} of the first {len(gains)}: reward {gains[number]:+.2f}", fontsize=11)
        before, after = (
            [
                np.array(frame.convert("RGB"))[16:]
                for frame in ImageSequence.Iterator(Image.open(folder / f"{number:03}.gif"))
            ]
            for folder in (first, last)
        )
        size = len(before[0])
        strips = [
            [frame[:, :size] for frame in before],
            *([frame[:, -size:] for frame in frames] for frames in (before, after)),
        ]
        axis.imshow(np.concatenate([np.concatenate(strip, 1) for strip in strips]))
        axis.set_yticks((np.arange(3) + 0.5) * size, ["real", "supervised", "post-trained"])
        axis.set_xticks((np.arange(len(before)) + 0.5) * size, ["seen", "seen", *range(1, len(before) - 1)])
    figure.savefig(PICTURE, dpi=70, bbox_inches="tight")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    arguments = parser.parse_args()
    FOLDER.mkdir(exist_ok=True)
    steps = round(sum(step_seconds(EXAMPLE)) / fmean(step_seconds(START / "sft")))
    more = (f"run.steps={steps}", "optimizer.lr=1e-3")
    with connect(None):
        results = {
            f"{steps} more supervised steps": [trained("sft", seed, "world-sft", *more) for seed in arguments.seeds]
        }
        for proposer, rate in RATES.items():
            overrides = (f"rollout.proposer={proposer}", f"optimizer.lr={rate}")
            results[proposer] = [trained(proposer, seed, "world", *overrides) for seed in arguments.seeds]
        start = evaluated("start", START / "sft/model", controls=True)
    print(f"| | {' | '.join(MEASURES)} |\n|---{'|---' * len(MEASURES)}|")
    for control in ("last_frame", "shuffled_actions", "codec"):
        print(row(control, [start], f"control/{control}"))
    print(row("supervised start", [start]))
    for name, of_seeds in results.items():
        print(row(name, of_seeds))
    draw(EXAMPLE)


if __name__ == "__main__":
    main()
