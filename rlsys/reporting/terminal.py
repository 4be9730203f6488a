"""What a person sees. Nothing here reads markup, so users' and models' text stays text."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn, TimeRemainingColumn
from rich.table import Table
from rich.text import Text

from rlsys.errors import printable
from rlsys.trajectory import Prompt

_SHOWN = {"reward/mean": "reward", "loss/total": "loss", "reference/divergence": "divergence", "grad_norm": "grad norm"}
_SAMPLES = 5


class Terminal:
    def __init__(self) -> None:
        self._console = Console(markup=False, highlight=False, emoji=False)
        self._progress: Progress | None = None

    def say(self, text: str) -> None:
        self._console.print(printable(text), soft_wrap=True)

    def facts(self, facts: Mapping[str, str]) -> None:
        width = max(map(len, facts)) + 2
        for name, fact in facts.items():
            self.say(f"{name:<{width}}{fact}")

    @contextmanager
    def progress(self, done: int, total: int) -> Iterator[None]:
        """A bar on a terminal. The line for each step is printed either way."""
        columns = ("training", BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), TimeRemainingColumn())
        self._progress = Progress(
            *columns,
            console=self._console,
            transient=True,
            disable=not self._console.is_terminal,
            refresh_per_second=1,
            speed_estimate_period=math.inf,
        )
        self._task = self._progress.add_task("", completed=done, total=total)
        self._progress.start()
        try:
            yield
        finally:
            self._progress.stop()

    def step(self, row: Mapping[str, Any], *, brief: bool = False) -> None:
        """`brief` leaves out the step's own line, but no warning and no evaluation."""
        start = f"step {row['step']:>4}  "
        if row["step"] and not brief:
            shown = "  ".join(f"{label} {_number(row[key]):<9}" for key, label in _SHOWN.items() if key in row)
            self.say(f"{start}{shown}  {row['time/step']:.1f} s")
        if row.get("skipped_updates"):
            self.say(f"{start}warning: the gradient was not finite, so the update was skipped")
        if "reward/mean" in row and not row["policy/steps"] and row["reward/unscored"] + row["rollout/truncated"]:
            self.say(f"{start}warning: no trajectory gave a gradient; all were unscored, left out or tied")
        if held_out := _held_out(row):
            self.say(f"{start}held out: " + "  ".join(f"{name} {_number(value)}" for name, value in held_out.items()))
        if self._progress is not None:
            self._progress.update(self._task, completed=row["step"])

    def results(self, rows: Sequence[Mapping[str, Any]], samples: Sequence[Any], prompts: Sequence[Prompt]) -> None:
        """Held-out measures and a few answers, side by side for the evaluated `rows`."""
        steps = [row["step"] for row in rows]
        titles = [f"step {step}" for step in steps]
        if len(steps) == 2:
            titles = [f"before ({titles[0]})", f"after ({titles[1]})"]
        controls = list(dict.fromkeys(key.split("/")[1] for key in rows[-1] if key.startswith("control/")))
        measures = Table("held out", *titles, *(name.replace("_", " ") for name in controls))
        for name in _held_out(rows[-1]):
            values = [row.get(f"eval/{name}") for row in rows] + [rows[-1].get(f"control/{c}/{name}") for c in controls]
            measures.add_row(_cell(name), *map(_number, values))
        self._console.print(measures)

        said = {(sample["step"], sample["prompt_id"]): sample["completion"] for sample in reversed(samples)}
        answers = Table("prompt", *titles)
        for prompt in prompts[:_SAMPLES]:
            if not prompt.scene and all((step, prompt.id) in said for step in steps):
                answers.add_row(*map(_cell, (prompt.text, *(said[step, prompt.id] for step in steps))))
        if answers.row_count:
            self._console.print(answers)


def _held_out(row: Mapping[str, Any]) -> dict[str, Any]:
    return {key.removeprefix("eval/"): value for key, value in row.items() if key.startswith("eval/")}


def _number(value: float | None) -> str:
    return "-" if value is None else f"{value:.3g}"


def _cell(text: str) -> Text:
    return Text(printable(text if len(text) <= 200 else f"{text[:98]} … {text[-98:]}"))
