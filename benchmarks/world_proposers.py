"""The three proposers on the world-model example: `make world`, then `python -m benchmarks.world_proposers`.

Every run starts from that example's supervised model, and has its recipe. Finished runs are kept, so it resumes.
"""

import argparse
import json
from pathlib import Path
from statistics import fmean

import numpy as np

import rlsys
from rlsys.cluster.connection import connect

START, EXAMPLE, FOLDER = Path("runs/world-start"), Path("runs/world"), Path("runs/world-proposers")
PROPOSERS = ("sample", "beam", "grouped_beam")
MEASURES = ("reward", "object_iou", "psnr", "ssim")
PICTURE = Path(__file__).parents[1] / "docs/world.png"


def configure(folder, *overrides):
    given = [f"model.path={START}/sft/model", f"data.train={START}/episodes", f"data.eval={START}/episodes"]
    return rlsys.load_config("world", [*given, f"run.dir={folder}", "run.eval_every=0", *overrides])


def row(name, results, prefix="eval"):
    cells = []
    for measure in MEASURES:
        values, digits = [result[f"{prefix}/{measure}"] for result in results], 2 if measure == "psnr" else 3
        spread = f" ({min(values):.{digits}f} to {max(values):.{digits}f})" if len(values) > 1 else ""
        cells.append(f"{fmean(values):.{digits}f}{spread if measure in MEASURES[:2] else ''}")
    return f"| {name} | {' | '.join(cells)} |"


def draw(run, episodes=3):
    """The first held-out episodes, from the GIFs of a run's first and last evaluation."""
    import matplotlib.pyplot as plt
    from PIL import Image, ImageSequence

    first, *_, last = sorted(path for path in (run / "pictures").iterdir() if path.name.count("-") == 1)
    figure, axes = plt.subplots(episodes, 1, figsize=(8, 2.9 * episodes), layout="constrained")
    for number, axis in enumerate(axes, 1):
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
            *([frame[:, -size:] for frame in own] for own in (before, after)),
        ]
        axis.imshow(np.concatenate([np.concatenate(strip, 1) for strip in strips]))
        axis.set_yticks((np.arange(3) + 0.5) * size, ["real", "supervised", "post-trained"])
        axis.set_xticks((np.arange(len(before)) + 0.5) * size, ["seen", "seen", *range(1, len(before) - 1)])
    figure.savefig(PICTURE, dpi=70, bbox_inches="tight")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    arguments = parser.parse_args()
    results = {}
    with connect(None):
        for name in PROPOSERS:
            for seed in arguments.seeds:
                overrides = (f"rollout.proposer={name}", f"run.seed={seed}")
                folder = EXAMPLE if (name, seed) == ("grouped_beam", 0) else FOLDER / f"{name}-{seed}"
                metrics = rlsys.train(configure(folder, *overrides)).metrics
                results.setdefault(name, []).append(metrics[-1])
        if not (saved := FOLDER / "start.json").exists():
            saved.write_text(json.dumps(rlsys.evaluate(configure(FOLDER / "start"))))
    start = json.loads(saved.read_text())
    print(f"| | {' | '.join(MEASURES)} |\n|---{'|---' * len(MEASURES)}|")
    for control in ("background", "last_frame", "shuffled_actions"):
        print(row(control, [start], f"control/{control}"))
    print("\n".join([row("supervised start", [start]), *(row(name, own) for name, own in results.items())]))
    draw(EXAMPLE)


if __name__ == "__main__":
    main()
