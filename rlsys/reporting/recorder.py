"""Where the rows of a training run go: its logs, the terminal, the trackers and the report."""

import subprocess
import sys
import time
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, Self

from rlsys.config.schema import Config
from rlsys.reporting.metrics import measured
from rlsys.reporting.page import write_report
from rlsys.reporting.pictures import write_pictures
from rlsys.reporting.rows import eval_sample_rows, example_row, sample_rows, search_rows
from rlsys.reporting.terminal import Terminal
from rlsys.reporting.trackers import Track
from rlsys.reporting.warnings import WINDOW, warnings_of
from rlsys.runs import logs
from rlsys.runs.folder import RunFolder
from rlsys.trajectory import EXAMPLES, Advantages, Batch, GroupRecord

REPORT_SECONDS = 60.0
_REPORT_STEPS = 10_000  # beyond these, the pause grows with the logs
_WARN_AGAIN = 100  # steps


class Recorder:
    """Records a run's steps. As a context manager, it writes the final report on exit."""

    def __init__(self, config: Config, folder: RunFolder, terminal: Terminal, trackers: Sequence[Track]) -> None:
        self._run = config.run
        self._folder = folder
        self._terminal = terminal
        self._trackers = trackers
        self._kind = config.kind
        self._algorithm = config.algorithm
        self._recent = deque[Mapping[str, Any]](maxlen=WINDOW)
        self._warned: dict[str, int] = {}  # by metric, the step of its last warning
        self._next_report = 0.0
        self._report_process: subprocess.Popen[bytes] | None = None

    def batch(self, step: int, batch: Batch, advantages: Advantages) -> None:
        """Logs a trained batch's samples and searches, and at some steps a few whole groups for the report."""
        self._log(logs.SAMPLES, sample_rows(batch, step, advantages))
        self._log(logs.SEARCHES, search_rows(batch, step))
        if self._run.shows_examples(step):
            examples = (
                example_row(self._kind, step, group)
                for group in batch.groups[:EXAMPLES]
                if not self._algorithm.supervised
            )
            self._log(logs.EXAMPLES, examples)

    def evaluation(self, step: int, groups: Sequence[GroupRecord]) -> None:
        """Logs an evaluation's samples, and writes its pictures."""
        write_pictures(self._kind, self._folder.pictures(step), groups)
        self._folder.logs.append(logs.EVAL_SAMPLES, eval_sample_rows(groups, step))

    def step(self, row: Mapping[str, Any], seconds_left: float | None = None) -> None:
        """Writes a row of metrics to its log, the terminal and the trackers."""
        step = row["step"]
        self._folder.logs.append(logs.METRICS, [row])
        row = measured(row, self._algorithm.reference.beta)
        self._terminal.step(row, seconds_left, brief=not self._run.due(step, self._run.print_every))
        for track in self._trackers:
            track(row)
        self._recent.append(row)
        if step >= min(WINDOW, self._run.steps):
            self._warn(step)
        if step and time.monotonic() >= self._next_report:
            self._start_report(step)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        if self._report_process:
            self._report_process.wait()
        if failure is None:
            write_report([self._folder], self._folder.report)

    def _warn(self, step: int) -> None:
        warnings = warnings_of(self._recent, preset=self._algorithm.name, advantage=self._algorithm.advantage)
        for key, warning in warnings.items():
            if step >= self._warned.get(key, -_WARN_AGAIN) + _WARN_AGAIN:
                self._warned[key] = step
                self._terminal.say_of_step(step, f"warning: {warning}")

    def _start_report(self, step: int) -> None:
        """Rewrites the report in another process, since reading the logs takes more time and memory as they grow."""
        if self._report_process and self._report_process.poll() is None:
            return
        command = [sys.executable, "-m", "rlsys", "report", str(self._folder.path)]
        home = Path(__file__).parents[2]  # so that it runs this copy of rlsys
        self._report_process = subprocess.Popen(command, cwd=home, stdout=subprocess.DEVNULL, start_new_session=True)
        self._next_report = time.monotonic() + REPORT_SECONDS * max(1, step / _REPORT_STEPS)

    def _log(self, log: str, rows: Iterable[Mapping[str, Any]]) -> None:
        self._folder.logs.append(log, islice(rows, self._run.max_logged_samples))
