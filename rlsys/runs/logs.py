"""The JSONL logs of a run, which a resume cuts back to its checkpoint."""

import json
import math
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from rlsys.errors import InputError
from rlsys.utils.redaction import redact

METRICS = "metrics.jsonl"
SAMPLES = "samples.jsonl"
EVAL_SAMPLES = "eval_samples.jsonl"
SEARCHES = "searches.jsonl"
EXAMPLES = "examples.jsonl"
EVENTS = "events.jsonl"  # never cut back, as it tells of the resumes too
LOGS = (METRICS, SAMPLES, EVAL_SAMPLES, SEARCHES, EXAMPLES)

Row = Mapping[str, Any]


class Logs:
    """The JSONL logs in a run folder. The argument `log` is a file name, such as METRICS."""

    def __init__(self, run_dir: Path) -> None:
        self._folder = run_dir

    def append(self, log: str, rows: Iterable[Mapping[str, Any]]) -> None:
        """Appends rows to a log, with secrets hidden and with null for NaN and infinity."""
        with (self._folder / log).open("a", encoding="utf-8") as stream:
            for row in rows:
                stream.write(json.dumps(redact({key: _finite(value) for key, value in row.items()})) + "\n")

    def read(self, log: str) -> list[dict[str, Any]]:
        """Returns the complete rows of a log as a list."""
        return list(self.rows(log))

    def rows(self, log: str) -> Iterator[dict[str, Any]]:
        """Yields the complete rows of a log; a kill may have left half of one at the end."""
        path = self._folder / log
        if not path.exists():
            return
        with path.open("rb") as lines:
            try:
                yield from (json.loads(line) for line in lines if line.endswith(b"\n"))
            except ValueError as error:
                raise InputError(f"run.dir: {path} has a line that is not JSON: {error}") from None

    def flush(self) -> dict[str, int]:
        """Syncs the logs to disk, and returns their sizes in bytes."""
        sizes = {}
        for log in LOGS:
            with (self._folder / log).open("ab") as stream:
                os.fsync(stream.fileno())
                sizes[log] = stream.tell()
        return sizes

    def require(self, sizes: Mapping[str, int]) -> None:
        """Raises InputError unless each log has at least the bytes that a checkpoint counts on."""
        for log, size in sizes.items():
            file = self._folder / log
            if (file.stat().st_size if file.exists() else 0) < size:
                raise InputError(f"run.dir: {file} is shorter than at the checkpoint; restore it")

    def cut_to(self, sizes: Mapping[str, int]) -> None:
        """Truncates each log to its size in `sizes`, or to nothing if it has none there."""
        self.require(sizes)
        self.flush()
        for log in LOGS:
            os.truncate(self._folder / log, sizes.get(log, 0))


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity."""
    return None if isinstance(value, float) and not math.isfinite(value) else value
