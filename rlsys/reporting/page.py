"""The report: one HTML file with no script, which fetches nothing."""

from collections.abc import Mapping, Sequence
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from statistics import fmean
from typing import Any

import jinja2

from rlsys.reporting import charts
from rlsys.reporting.comparison import Run, Variant, compare, read_runs
from rlsys.reporting.headroom import headroom
from rlsys.reporting.terminal import ON_TRAINING_ROWS
from rlsys.reporting.warnings import warnings_of
from rlsys.runs.folder import RunFolder
from rlsys.runs.identity import Parent
from rlsys.runs.logs import EVENTS, EXAMPLES
from rlsys.runs.migration import eval_is_trained
from rlsys.utils.files import write_text
from rlsys.utils.text import printable

_FIRST = ["reward/mean", "eval/reward", "eval/unscored", "eval/loss", "loss/total", "reference/divergence"]
_FIRST += ["eval/sampled/reward", "eval/repeated_frames", "eval/sampled/repeated_frames"]
_FIRST += ["grad_norm", "rollout/length", "reward/tied_groups", "time/step"]
# Charts that come first in a run where their first metric is ever above 0.
_FIRST_IF_ANY = (["rollout/failed"], ["policy/staleness_max", "policy/staleness", "time/wait", "time/rollout_idle"])
_PHASES = {phase: phase for phase in ("rollout", "reward", "reference", "learn", "publish")}  # with their labels
_PHASES |= {"wait": "learner waits", "wait_for_slow": "of that, for a slow group", "rollout_idle": "rollout waits"}
_PHASES |= {"step": "step", "eval": "eval"}


def write_report(folders: Sequence[RunFolder], file: Path) -> None:
    """Writes one HTML report to `file`, with the runs in `folders` on shared charts, and seeds as one curve."""
    runs = read_runs(folders)
    comparison = compare(runs) if len(runs) > 1 else None
    variants = comparison.variants if comparison else [Variant(runs[0].name, runs)]
    sections = [_section(run, index) for index, variant in enumerate(variants) for run in variant.runs]
    changes = _changes(sections)
    rows = [[run.rows for run in variant.runs] for variant in variants]
    shown = (keys for keys in _FIRST_IF_ANY if any(row.get(keys[0]) for run in runs for row in run.rows))
    first = [*_FIRST, *(key for keys in shown for key in keys)]
    keys = sorted(
        {key for run in runs for row in run.rows for key in row if not key.startswith("control/")} - {"step", *first}
    )
    context = {
        "runs": sections,
        "variants": [
            {
                "name": variant.name,
                "steps": min(run.step for run in variant.runs),
                "seeds": len(variant.runs),
                "pass_of": _pass_of(variant.runs[0]),
                "phases": _phases([row for run in variant.runs for row in run.rows]),
            }
            for variant in variants
        ],
        "comparison": comparison,
        "first": [chart for key in first if (chart := charts.chart(key, rows, changes))],
        "others": [chart for key in keys if (chart := charts.chart(key, rows, changes))],
        "changes": changes,
    }
    write_text(file, _render("page.html", **context, on_training_rows=ON_TRAINING_ROWS))


def curves_html(rows: Sequence[Mapping[str, Any]], caption: str) -> str:
    """Returns the main charts of a run's `rows` of metrics, as a piece of HTML that sets no style outside itself."""
    shown = [chart for key in _FIRST if key != "eval/unscored" and (chart := charts.chart(key, [[rows]], []))]
    return _render("curves.html", charts=shown, caption=caption)


def _render(file_name: str, **context: Any) -> str:
    templates = jinja2.Environment(autoescape=True, finalize=_visible, trim_blocks=True, lstrip_blocks=True)
    template = templates.from_string(Path(__file__).with_name(file_name).read_text(encoding="utf-8"))
    return template.render(**context, box=charts)


def _section(run: Run, variant: int) -> dict[str, Any]:
    """Returns what the page shows of one run alone."""
    examples = groupby(run.folder.logs.read(EXAMPLES), itemgetter("step"))
    warnings = warnings_of(
        run.rows, preset=run.identity.get("algorithm.name"), advantage=run.identity.get("algorithm.advantage")
    )
    return {
        "name": run.name,
        "variant": variant,
        "parent": Parent.of(run.identity),
        "warnings": list(warnings.values()),
        "headroom": headroom(run.folder.evaluations(run.rows)),
        "eval_is_trained": eval_is_trained(run.identity, run.config.get("data", {})),
        "examples": [(step, list(groups)) for step, groups in examples],
        "events": run.folder.logs.read(EVENTS),
        "config": run.config_text,
    }


def _changes(sections: Sequence[Mapping[str, Any]]) -> list[charts.Change]:
    """Returns the `changed` events of each run, numbered, with those of one step as one change."""
    messages: dict[tuple[int, str, int | None], list[str]] = {}
    for run in sections:
        for row in run["events"]:
            if row["event"] == "changed":
                messages.setdefault((run["variant"], run["name"], row.get("step")), []).append(row["message"])
    return [
        charts.Change(variant, name, f"change {number}", step, messages[variant, name, step])
        for number, (variant, name, step) in enumerate(messages, 1)
    ]


def _pass_of(run: Run) -> str | None:
    """Returns the reward that a run's pass@k is of. Before there was such a key, that was the weighted sum."""
    return run.config["eval"].get("pass_of", "the total reward") if "eval" in run.config else None


def _phases(rows: Sequence[Mapping[str, Any]]) -> dict[str, float]:
    seconds = {phase: [row[key] for row in rows if (key := f"time/{phase}") in row] for phase in _PHASES}
    return {_PHASES[phase]: fmean(times) for phase, times in seconds.items() if times}


def _visible(value: Any) -> Any:
    """Returns text with its control characters escaped, such as those that reverse the direction of writing."""
    return "\n".join(map(printable, value.split("\n"))) if type(value) is str else value
