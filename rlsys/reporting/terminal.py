"""What a person sees. Nothing here reads markup, so users' and models' text stays text."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from itertools import dropwhile, islice
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn, TimeRemainingColumn
from rich.table import Table
from rich.text import Text

from rlsys.runs.logs import EVENTS, Logs
from rlsys.trajectory import Prompt
from rlsys.utils.text import printable

_SHOWN = {"reward/mean": "reward", "loss/total": "loss", "reference/divergence": "divergence", "grad_norm": "grad norm"}
_PHASES = ("rollout", "reward", "reference", "learn", "publish")
_SAMPLED_SHOWN = ("sampled/reward", "sampled/repeated_frames")  # in a step's line
_QUIET_AT_ZERO = ("eval/unscored/", "eval/sampled/unscored", "eval/failed", "eval/sampled/failed")
_SAMPLES = 5
ON_TRAINING_ROWS = "evaluated on the training rows"


class Terminal:
    """Prints a run's messages, progress and results."""

    def __init__(self, *, held_out: bool = True, pass_of: str | None = None, may_redraw: bool = True) -> None:
        """`held_out` is false where the evaluation is of the training rows. `pass_of` names the reward of pass@k.

        Unless it `may_redraw`, it shows no progress bar, which would write over a debugger's prompt.
        """
        self._may_redraw = may_redraw
        self._evaluation_title = "held out" if held_out else ON_TRAINING_ROWS
        self._pass_of = pass_of
        self._console = Console(markup=False, highlight=False, emoji=False, force_jupyter=False)
        self._progress: Progress | None = None
        self._total: int | None = None  # the run's steps

    def say(self, text: str) -> None:
        """Prints one line, with its control characters escaped."""
        self._console.print(printable(text), soft_wrap=True)

    def facts(self, facts: Mapping[str, str]) -> None:
        """Prints names and their values in two aligned columns."""
        self.table(list(facts.items()))

    def table(self, rows: Sequence[Sequence[str]]) -> None:
        """Prints rows of cells in aligned columns. It never wraps or cuts one, so that programs can read it too."""
        cells = [[printable(cell) for cell in row] for row in rows]
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        for row in cells:
            self.say("  ".join(map(str.ljust, row, widths)).rstrip())

    @contextmanager
    def progress(self, done: int, total: int, label: str = "training") -> Iterator[None]:
        """Shows a progress bar if the output is a terminal. The line for each step is printed either way."""
        self._total = total
        self._progress = Progress(
            label,
            BarColumn(),
            MofNCompleteColumn(),
            TimeElapsedColumn(),
            TimeRemainingColumn(),
            console=self._console,
            transient=True,
            disable=not (self._console.is_terminal and self._may_redraw),
            refresh_per_second=1,
            speed_estimate_period=math.inf,
        )
        self._task = self._progress.add_task("", completed=done, total=total)
        self._progress.start()
        try:
            yield
        finally:
            self._progress.stop()

    def say_of_step(self, step: int, text: str) -> None:
        """Prints one line about a step."""
        total = f"/{self._total}" if self._total else ""
        self.say(f"step {step:>4}{total}  {text}")

    def step(self, row: Mapping[str, Any], seconds_left: float | None = None, *, brief: bool = False) -> None:
        """Prints a row of metrics. With `brief`, it prints only the step's warnings and evaluation."""
        say = partial(self.say_of_step, row["step"])
        if "time/step" in row and not brief:
            shown = "  ".join(f"{label} {number(row[key]):<9}" for key, label in _SHOWN.items() if key in row)
            phases = ", ".join(f"{phase} {row[f'time/{phase}']:.1f}" for phase in _PHASES if f"time/{phase}" in row)
            failed = f"  {row['rollout/failed']:.0%} failed" if row.get("rollout/failed") else ""
            left = "" if seconds_left is None else f"  {duration(seconds_left)} left"
            say(f"{datetime.now():%H:%M:%S}  {shown}{failed}  {row['time/step']:.1f} s ({phases}){left}")
        if row.get("skipped_updates"):
            say("warning: the gradient was not finite, so the update was skipped")
        left_out = any(row.get(key) for key in ("reward/unscored", "rollout/truncated", "rollout/failed"))
        if left_out and not row["policy/steps"]:
            say("warning: no trajectory gave a gradient; all were unscored, left out or tied")
        if names := [name for name in _eval_names([row]) if name in _SAMPLED_SHOWN or not name.startswith("sampled/")]:
            shown = "  ".join(f"{self._label(name)} {number(row[f'eval/{name}'])}" for name in names)
            say(f"{self._evaluation_title}: {shown}")
        self.advance(row["step"])

    def advance(self, done: int) -> None:
        """Moves the progress bar, if there is one."""
        if self._progress is not None:
            self._progress.update(self._task, completed=done)

    def results(self, rows: Sequence[Mapping[str, Any]], samples: Iterable[Any], prompts: Sequence[Prompt]) -> None:
        """Shows the metrics and a few answers, side by side for the evaluated `rows`. It reads `samples` once."""
        steps = [row["step"] for row in rows]
        titles = [f"step {step}" for step in steps]
        if len(steps) == 2:
            titles = [f"before ({titles[0]})", f"after ({titles[1]})"]
        controls = list(dict.fromkeys(key.split("/")[1] for key in rows[-1] if key.startswith("control/")))
        measures = Table(self._evaluation_title, *titles, *(name.replace("_", " ") for name in controls))
        measures.columns[0].overflow = "fold"  # a metric's name is never cut
        for name in _eval_names(rows):
            values = [row.get(f"eval/{name}") for row in rows]
            values += [rows[-1].get(f"control/{control}/{name}") for control in controls]
            measures.add_row(_cell(self._label(name)), *map(number, values))
        self._console.print(measures)

        wanted = {(step, prompt.source, prompt.id) for step in steps for prompt in prompts[:_SAMPLES]}
        completions: dict[tuple[int, str | None, str | int], str] = {}
        for sample in samples:
            key = (sample["step"], sample.get("source"), sample["prompt_id"])
            if key in wanted and "failure" not in sample:
                completions.setdefault(key, sample["completion"])
        answers = Table("prompt", *titles)
        for prompt in prompts[:_SAMPLES]:
            if all((step, prompt.source, prompt.id) in completions for step in steps):
                answers.add_row(
                    _cell(prompt.text), *(_cell(completions[step, prompt.source, prompt.id]) for step in steps)
                )
        if answers.row_count:
            self._console.print(answers)

    def _label(self, name: str) -> str:
        return f"{name} of {self._pass_of}" if name.startswith("pass@") and self._pass_of else name


def _eval_names(rows: Sequence[Mapping[str, Any]]) -> list[str]:
    """Returns the last row's `eval/` metrics without that prefix."""
    return [
        key.removeprefix("eval/")
        for key in rows[-1]
        if key.startswith("eval/") and (not key.startswith(_QUIET_AT_ZERO) or any(row.get(key) for row in rows))
    ]


def duration(seconds: float) -> str:
    """Returns a span of time in its two largest units, as "3 h 20 min"."""
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    parts = dropwhile(lambda part: not part[0], ((days, "d"), (hours, "h"), (minutes, "min"), (seconds, "s")))
    return " ".join(f"{count} {unit}" for count, unit in islice(parts, 2)) or "0 s"


def number(value: float | None) -> str:
    """Returns a metric's value to three digits, or a dash for none."""
    if isinstance(value, int):
        return str(value)  # a count, which is never rounded
    return "-" if value is None else f"{value:.3g}"


def _cell(text: str) -> Text:
    return Text(printable(text if len(text) <= 200 else f"{text[:98]} … {text[-98:]}"))


@dataclass(frozen=True)
class Events:
    """A function that prints an event, such as a restart, and appends it to events.jsonl if there are `logs`."""

    terminal: Terminal
    logs: Logs | None = None

    def __call__(self, kind: str, message: str, step: int | None = None) -> None:
        """Shows and logs an event. `step` is the last one that was trained before it, where that matters."""
        self.terminal.say(message if kind in ("note", "waiting") else f"{kind}: {message}")
        if self.logs:
            row = {"time": datetime.now(UTC).isoformat(timespec="seconds"), "event": kind, "message": message}
            self.logs.append(EVENTS, [row if step is None else row | {"step": step}])
