"""From `rlsys train` to the end of its first step, on a tiny model: `python -m benchmarks.launch`."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import yaml

from tests import tiny

WARMUP, ROUNDS = 1, 5


def launch(job, run):
    start, command = time.perf_counter(), [sys.executable, "-u", "-m", "rlsys", "train", job, f"run.dir={run}"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        times = [time.perf_counter() - start for line in process.stdout if line.startswith("step ")]
    assert process.returncode == 0
    return times[0]


def main():
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        job = {
            "run": {"steps": 1},
            "model": {"path": str(tiny.write_model(folder / "model"))},
            "data": {"train": tiny.write_rows(folder / "rows.jsonl", tiny.task_rows())},
            "rewards": [{"fn": "exact_match"}],
            "rollout": {"max_new_tokens": 8},
        }
        (folder / "job.yaml").write_text(yaml.safe_dump(job))
        times = [launch(folder / "job.yaml", folder / f"run-{at}") for at in range(WARMUP + ROUNDS)][WARMUP:]
    print(f"launch to first step: {median(times):.1f} s ({min(times):.1f} to {max(times):.1f})")


if __name__ == "__main__":
    main()
