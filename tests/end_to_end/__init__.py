"""Whole runs, on real Ray and DeepSpeed."""

import json
from pathlib import Path


def read_log(run_dir, name="metrics"):
    """Without the timings, which no two runs share."""
    rows = map(json.loads, Path(run_dir, f"{name}.jsonl").read_text().splitlines())
    return [{key: value for key, value in row.items() if not key.startswith("time/")} for row in rows]
