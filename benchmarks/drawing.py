"""What RL adds to the drawing example: `make interleaved`, then `python -m benchmarks.drawing`.

It sets post-training under several betas beside the supervised model at several temperatures. Finished runs are kept.
"""

import json
from pathlib import Path

import rlsys
from rlsys.cluster.connection import connect

DIGITS, EXAMPLE, FOLDER = Path("runs/digits"), Path("runs/interleaved"), Path("runs/drawing")
BETAS = (0, 0.5)
TEMPERATURES = (0.5, 0.75, 1.0, 1.25, 1.5, 2.0)
MEASURES = ("bold_judged", "judged", "variety")
PICTURE = Path(__file__).parents[1] / "docs/digits.png"


def configure(folder, *overrides):
    data = (f"data.train={DIGITS}/data/draw.jsonl", f"data.eval={DIGITS}/data/draw-held-out.jsonl")
    return rlsys.load_config("interleaved", [f"model.path={DIGITS}/sft/model", *data, f"run.dir={folder}", *overrides])


def draw(grids, samples=8):
    import matplotlib.pyplot as plt

    figure, axes = plt.subplots(1, len(grids), figsize=(2.4 * len(grids), 3.3), layout="constrained")
    for axis, (name, file) in zip(axes, grids.items(), strict=True):
        grid = plt.imread(file)
        axis.imshow(grid[:, : round(len(grid) * samples / 9)])
        axis.set_title(name, fontsize=10)
        axis.set_axis_off()
    figure.savefig(PICTURE, dpi=80)


def supervised(temperature):
    """Returns the supervised model's held-out metrics at a temperature, and the file of its pictures."""
    folder = FOLDER / f"temperature-{temperature}"
    if not (saved := folder / "metrics.json").exists():
        metrics = rlsys.evaluate(configure(folder, f"eval.temperature={temperature}"))
        saved.write_text(json.dumps(metrics))
    return json.loads(saved.read_text()), next(folder.rglob("grid.png"))


def post_trained(beta):
    """Returns the same for the model that RL gives under `beta`."""
    is_example = beta == configure(EXAMPLE).algorithm.reference.beta
    run = rlsys.train(configure(EXAMPLE if is_example else FOLDER / f"beta-{beta}", f"algorithm.reference.beta={beta}"))
    return run.metrics[-1], run.run_dir / f"pictures/step-{run.metrics[-1]['step']:06}/grid.png"


def main():
    with connect(None):
        results = {f"supervised, temperature {temperature:g}": supervised(temperature) for temperature in TEMPERATURES}
        results |= {f"RL, beta {beta}": post_trained(beta) for beta in BETAS}
    print(f"| | {' | '.join(MEASURES)} |\n|---{'|---' * len(MEASURES)}|")
    for name, (row, _) in results.items():
        print(f"| {name} | " + " | ".join(f"{row[f'eval/{key}']:.3f}" for key in MEASURES) + " |")
    draw({name: grid for name, (_, grid) in results.items() if name.startswith("RL") or name.endswith("temperature 1")})


if __name__ == "__main__":
    main()
