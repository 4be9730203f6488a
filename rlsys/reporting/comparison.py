"""Comparing runs: which settings tell them apart, their scores over the seeds, and who won."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from statistics import fmean, stdev
from typing import Any

import yaml

from rlsys.config.algorithm import PRESETS
from rlsys.config.loading import default_config
from rlsys.config.secrets import public_config
from rlsys.errors import InputError
from rlsys.reporting.metrics import measured
from rlsys.reporting.terminal import Terminal, number
from rlsys.runs.best import is_lower_better
from rlsys.runs.folder import RunFolder
from rlsys.runs.logs import METRICS, Row

_SCORES = ("eval/reward", "eval/loss", "reward/mean", "loss/total")  # the first that all the runs have decides
_NO_SETTINGS = ("run.dir", "run.name", "run.seed", "cluster.address")  # they do not make a run another experiment
_SCORING = ("rewards", "eval.")  # the starts of the keys that say what a score means


class Run:
    """What a run folder says of its settings and its metrics."""

    def __init__(self, folder: RunFolder, name: str) -> None:
        self.folder = folder
        self.name = name
        self.config_text = folder.config_file.read_text(encoding="utf-8") if folder.config_file.exists() else ""
        try:
            self.config: dict[str, Any] = yaml.safe_load(self.config_text) or {}
        except yaml.YAMLError as error:
            raise InputError(f"{folder.config_file} is not YAML: {error}") from None
        self.identity = (folder.record() or {}).get("identity", {})
        beta = self.identity.get("algorithm.reference.beta", 1)
        self.rows = [measured(row, beta) for row in folder.logs.rows(METRICS)]
        self.step = self.rows[-1]["step"] if self.rows else 0

    @cached_property
    def settings(self) -> dict[str, Any]:
        """Its settings by dotted key, with the default of any that came with a later release."""
        stored = dict(_flattened(self.config))
        folder = f"{stored.get('run.dir')}/"  # each submitted run has its own copy of the files that were shipped
        within = {key: value.removeprefix(folder) for key, value in stored.items() if isinstance(value, str)}
        return (
            _defaults(stored.get("algorithm.name"))
            | stored
            | within
            | {"run.from_step": self.identity.get("run.from_step")}
        )

    def scores(self, metric: str) -> list[float | None]:
        """Returns the values of `metric` in order, without those of an earlier `data.eval`."""
        rows: Sequence[Row] = self.folder.evaluations(self.rows) if metric.startswith("eval/") else self.rows
        return [row[metric] for row in rows if metric in row]


@dataclass(frozen=True)
class Variant:
    """Runs that differ only in their seeds."""

    name: str
    runs: list[Run]


@dataclass(frozen=True)
class Comparison:
    """The variants in the order of their runs, and a table of them with the winner first."""

    variants: list[Variant]
    header: list[str]
    cells: list[list[str]]
    ranking: list[int]  # for each row of `cells`, the index of its variant
    verdict: list[str]


@dataclass(frozen=True)
class _Score:
    """A score's mean and standard deviation over the seeds that have it."""

    mean: float
    spread: float | None  # None for one seed

    @classmethod
    def of(cls, values: Sequence[float | None]) -> "_Score | None":
        numbers = [value for value in values if value is not None]
        return cls(fmean(numbers), stdev(numbers) if len(numbers) > 1 else None) if numbers else None

    def __str__(self) -> str:
        return number(self.mean) + ("" if self.spread is None else f" ± {self.spread:.2g}")


def read_runs(folders: Sequence[RunFolder]) -> list[Run]:
    """Returns the runs in `folders`, named by their folders, or by their paths where those would be alike."""
    names = [folder.path.resolve().name for folder in folders]
    if len(set(names)) < len(names):
        names = [str(folder.path) for folder in folders]
    return [Run(folder, name) for folder, name in zip(folders, names, strict=True)]


def show_comparison(folders: Sequence[RunFolder]) -> None:
    """Prints the table of these runs' settings and scores, and who won."""
    comparison = compare(read_runs(folders))
    terminal = Terminal()
    terminal.table([comparison.header, *comparison.cells])
    for line in comparison.verdict:
        terminal.say(line)


def compare(runs: Sequence[Run]) -> Comparison:
    """Groups the runs that differ only in their seeds, and ranks the groups by their mean final score."""
    keys = _differing_keys(runs)
    variants = _variants(runs, keys)
    metric = _deciding_metric(runs)
    sign = -1 if is_lower_better(metric) else 1

    def best(run: Run) -> float | None:
        return max(
            (score for score in run.scores(metric) if score is not None), key=lambda score: sign * score, default=None
        )

    finals = [_Score.of([score for run in variant.runs for score in run.scores(metric)[-1:]]) for variant in variants]
    bests = [_Score.of([best(run) for run in variant.runs]) for variant in variants]
    scored = {index: final for index, final in enumerate(finals) if final}
    ranking = sorted(scored, key=lambda index: -sign * scored[index].mean)
    verdict = _verdict(metric, [(variants[index].name, scored[index]) for index in ranking])
    ranking += [index for index in range(len(variants)) if index not in scored]

    # Where the settings do not tell the rows apart, the runs' names must.
    names = (
        ["run"]
        if len({_settings_text(variant.runs[0], keys) for variant in variants}) < len(variants) or not keys
        else []
    )
    cells = [
        [
            *([variants[index].name] if names else []),
            *(_text(variants[index].runs[0].settings.get(key)) for key in keys),
            str(len(variants[index].runs)),
            _steps(variants[index].runs),
            *(str(score or "-") for score in (finals[index], bests[index])),
        ]
        for index in ranking
    ]
    header = [*names, *keys, "seeds", "steps", f"final {metric}", f"best {metric}"]
    return Comparison(variants, header, cells, ranking, verdict + _caveats(runs, keys, metric))


def _flattened(value: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict):
        for name, item in value.items():
            yield from _flattened(item, f"{key}.{name}".removeprefix("."))
    elif key == "rewards":
        for index, item in enumerate(value):
            yield from _flattened(item, f"{key}.{index}")
    else:
        yield key, value


@cache
def _defaults(preset: str | None) -> dict[str, Any]:
    return dict(_flattened(public_config(default_config(preset)))) if preset in PRESETS else {}


def _differing_keys(runs: Sequence[Run]) -> list[str]:
    """Returns the settings in which the runs differ, without those that only follow from another of them."""

    def differs(key: str) -> bool:
        return len({_text(run.settings.get(key)) for run in runs}) > 1

    def follows(key: str) -> bool:
        if key.startswith("model.revisions."):
            return len({run.settings[key] for run in runs if key in run.settings}) == 1
        is_option = key.startswith("algorithm.") and key != "algorithm.name"
        return is_option and all(
            run.settings.get(key) == _defaults(run.settings.get("algorithm.name")).get(key) for run in runs
        )

    keys = dict.fromkeys(key for run in runs for key in run.settings)
    return [key for key in keys if key not in _NO_SETTINGS and differs(key) and not follows(key)]


def _variants(runs: Sequence[Run], keys: Sequence[str]) -> list[Variant]:
    alike: dict[str, list[Run]] = {}
    for run in runs:
        alike.setdefault(_settings_text(run, keys), []).append(run)
    variants = []
    for settings, group in alike.items():
        is_seeds = len({run.settings.get("run.seed") for run in group}) == len(group) > 1
        if is_seeds:
            variants.append(Variant(settings or "all seeds", group))
        else:
            variants += [Variant(run.name, [run]) for run in group]
    return variants


def _settings_text(run: Run, keys: Sequence[str]) -> str:
    return ", ".join(f"{key}={_text(run.settings.get(key))}" for key in keys)


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)


def _deciding_metric(runs: Sequence[Run]) -> str:
    """Returns the metric of `run.keep_best` if the runs agree on one, or else the first that they all have."""
    named = {run.settings.get("run.keep_best") for run in runs}
    candidates = [*(map(str, named - {"auto", None}) if len(named) == 1 else ()), *_SCORES]
    trained = [run for run in runs if any("time/step" in row for row in run.rows)] or runs

    def runs_with(metric: str) -> int:
        return sum(any(score is not None for score in run.scores(metric)) for run in trained)

    return max(candidates, key=runs_with)


def _steps(runs: Sequence[Run]) -> str:
    reached = sorted({run.step for run in runs})
    wanted = runs[0].settings.get("run.steps")
    text = str(reached[0]) if len(reached) == 1 else f"{reached[0]} to {reached[-1]}"
    return text if wanted is None or reached == [wanted] else f"{text} of {wanted}"


def _verdict(metric: str, ranked: Sequence[tuple[str, _Score]]) -> list[str]:
    if len(ranked) < 2:
        return []
    (winner, first), (runner_up, second) = ranked[:2]
    if first.mean == second.mean:
        return [f"No winner: {winner} and {runner_up} tie, with a final {metric} of {number(first.mean)}."]
    lines = [f"{winner} has the best final {metric}: {first}, against {second} for {runner_up}."]
    if first.spread is None or second.spread is None:
        lines.append("With one seed, that may be chance.")
    elif abs(first.mean - second.mean) <= first.spread + second.spread:
        lines.append("That gap lies within the spread of the seeds, so it may be chance.")
    return lines


def _caveats(runs: Sequence[Run], keys: Sequence[str], metric: str) -> list[str]:
    """Returns the reasons for which the runs' scores are not like for like."""
    caveats = []
    short = (run for run in runs if run.step < run.settings.get("run.steps", 0))
    if unfinished := [run.name for run in short if not run.folder.is_exported(run.step)]:
        others = f" and {len(unfinished) - 1} more" if len(unfinished) > 1 else ""
        caveats.append(f"Not finished, so the latest score counts as final: {unfinished[0]}{others}.")
    scoring = [key for key in keys if key.startswith(_SCORING if metric.startswith("eval/") else "rewards")]
    data = "data.eval" if metric.startswith("eval/") else "data.train"
    if len({_text(run.identity.get(data)) for run in runs}) > 1:
        scoring.append(data)
    if scoring:
        caveats.append(f"The runs differ in {', '.join(scoring)}, so their {metric} may not measure the same thing.")
    return caveats
