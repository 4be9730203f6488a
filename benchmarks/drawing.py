"""What RL adds to the drawing example: `make interleaved`, then `python -m benchmarks.drawing`.

It sets post-training under several betas beside the supervised model at two temperatures. Finished runs are kept.
"""

import json
from pathlib import Path

import rlsys
from rlsys.cluster.connection import connect

DIGITS, FOLDER = Path("runs/digits"), Path("runs/drawing")
BETAS = (0, 0.1, 5)
PICTURE = Path(__file__).parents[1] / "docs/digits.png"


def configure(folder, *overrides):
    rows = DIGITS / "data/draw.jsonl"
    given = [f"model.path={DIGITS}/sft/model", f"data.train={rows}", f"data.eval={rows}", f"run.dir={folder}"]
    return rlsys.load_config("interleaved", [*given, *overrides])


def draw(grids, samples=8):
    import matplotlib.pyplot as plt

    figure, axes = plt.subplots(1, len(grids), figsize=(2.4 * len(grids), 3.3), layout="constrained")
    for axis, (name, file) in zip(axes, grids.items(), strict=True):
        grid = plt.imread(file)
        axis.imshow(grid[:, : round(len(grid) * samples / 10)])
        axis.set_title(name, fontsize=10)
        axis.set_axis_off()
    figure.savefig(PICTURE, dpi=80)


def main():
    results, grids = {}, {}
    with connect(None):
        trained = {}
        for beta in BETAS:
            folder = "runs/interleaved" if beta == 0.1 else FOLDER / f"beta-{beta}"
            trained[f"RL, beta {beta}"] = rlsys.train(configure(folder, f"algorithm.reference.beta={beta}"))
        if not (saved := FOLDER / "cooler.json").exists():
            saved.write_text(json.dumps(rlsys.evaluate(configure(FOLDER / "cooler", "eval.temperature=0.5"))))
    first = trained["RL, beta 0.1"]
    results["supervised"], grids["supervised"] = first.metrics[0], first.run_dir / "pictures/step-000000/grid.png"
    name = "supervised, temperature 0.5"
    results[name], grids[name] = json.loads(saved.read_text()), next((FOLDER / "cooler").rglob("grid.png"))
    for name, run in trained.items():
        results[name], grids[name] = (
            run.metrics[-1],
            run.run_dir / f"pictures/step-{run.metrics[-1]['step']:06}/grid.png",
        )
    print("| | reward | judged right | variety |\n|---|---|---|---|")
    for name, row in results.items():
        print(
            f"| {name} | " + " | ".join(f"{row[f'eval/{key}']:.3f}" for key in ("reward", "judged", "variety")) + " |"
        )
    draw(grids)


if __name__ == "__main__":
    main()
