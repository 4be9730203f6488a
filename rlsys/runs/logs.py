"""The JSONL logs of a run, which a resume cuts back to its checkpoint."""

import json
import math
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from rlsys.errors import InputError

METRICS = "metrics.jsonl"
SAMPLES = "samples.jsonl"
EVAL_SAMPLES = "eval_samples.jsonl"
SEARCHES = "searches.jsonl"
EXAMPLES = "examples.jsonl"
EVENTS = "events.jsonl"  # never cut back, as it tells of the resumes too
LOGS = (METRICS, SAMPLES, EVAL_SAMPLES, SEARCHES, EXAMPLES)


class Logs:
    def __init__(self, run_dir: Path) -> None:
        self._folder = run_dir

    def append(self, log: str, rows: Iterable[Mapping[str, Any]]) -> None:
        with (self._folder / log).open("a", encoding="utf-8") as stream:
            stream.writelines(json.dumps({key: _finite(value) for key, value in row.items()}) + "\n" for row in rows)

    def read(self, log: str) -> list[dict[str, Any]]:
        """The whole rows; a kill may have left half of one at the end."""
        path = self._folder / log
        try:
            return [json.loads(line) for line in path.read_bytes().split(b"\n")[:-1]] if path.exists() else []
        except ValueError as error:
            raise InputError(f"run.dir: {path} has a line that is not JSON: {error}") from None

    def flush(self) -> dict[str, int]:
        """Puts the logs on disk, and returns their sizes."""
        sizes = {}
        for log in LOGS:
            with (self._folder / log).open("ab") as stream:
                os.fsync(stream.fileno())
                sizes[log] = stream.tell()
        return sizes

    def cut_to(self, sizes: Mapping[str, int]) -> None:
        found = self.flush()
        for log, size in sizes.items():
            if found[log] < size:
                raise InputError(f"run.dir: {self._folder / log} is shorter than at the checkpoint; restore it")
        for log in LOGS:
            os.truncate(self._folder / log, sizes.get(log, 0))


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity."""
    return None if isinstance(value, float) and not math.isfinite(value) else value
