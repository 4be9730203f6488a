"""The report: one HTML file with no script, which fetches nothing."""

from collections.abc import Mapping, Sequence
from itertools import groupby
from pathlib import Path
from statistics import fmean
from typing import Any

import jinja2

from rlsys.errors import printable
from rlsys.files import write_text
from rlsys.reporting import charts
from rlsys.reporting.warnings import warnings_of
from rlsys.runs.folder import RunFolder
from rlsys.runs.logs import EVENTS, EXAMPLES, METRICS

_FIRST = ["reward/mean", "eval/reward", "eval/loss", "loss/total", "reference/divergence", "grad_norm"]
_FIRST += ["rollout/length", "reward/tied_groups", "time/step"]
_PHASES = ("rollout", "reward", "reference", "learn", "publish", "wait", "step", "eval")


def write_report(folders: Sequence[RunFolder], file: Path) -> None:
    names = [folder.path.resolve().name for folder in folders]
    if len(set(names)) < len(names):
        names = [str(folder.path) for folder in folders]
    metrics = [folder.logs.read(METRICS) for folder in folders]
    keys = sorted({key for rows in metrics for row in rows for key in row} - {"step", *_FIRST})
    runs = [
        {
            "name": name,
            "steps": rows[-1]["step"] if rows else 0,
            "warnings": list(warnings_of(rows).values()),
            "phases": _phases(rows),
            "examples": [(at, list(own)) for at, own in groupby(folder.logs.read(EXAMPLES), lambda row: row["step"])],
            "events": folder.logs.read(EVENTS)[-200:],
            "config": folder.config_file.read_text(encoding="utf-8") if folder.config_file.exists() else "",
        }
        for name, folder, rows in zip(names, folders, metrics, strict=True)
    ]
    first, others = ([made for key in own if (made := charts.chart(key, metrics))] for own in (_FIRST, keys))
    templates = jinja2.Environment(autoescape=True, finalize=_visible, trim_blocks=True, lstrip_blocks=True)
    template = templates.from_string(Path(__file__).with_name("page.html").read_text(encoding="utf-8"))
    write_text(file, template.render(runs=runs, first=first, others=others, box=charts))


def _phases(rows: Sequence[Mapping[str, Any]]) -> dict[str, float]:
    seconds = {phase: [row[key] for row in rows if (key := f"time/{phase}") in row] for phase in _PHASES}
    return {phase: fmean(own) for phase, own in seconds.items() if own}


def _visible(value: Any) -> Any:
    """Control characters, such as those that turn the direction of writing, are written out."""
    return "\n".join(map(printable, value.split("\n"))) if type(value) is str else value
