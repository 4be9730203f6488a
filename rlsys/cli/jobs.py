"""`rlsys status`, `scale`, `stop` and `fetch`. Each takes a job's id or folder, and perhaps a dashboard's address."""

import os
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from rlsys.cluster.submit.views import find_runs
from rlsys.config.sweeps import is_run_of_a_sweep
from rlsys.errors import InputError
from rlsys.reporting.page import write_report
from rlsys.reporting.terminal import Terminal, duration, number
from rlsys.runs.fetching import MODELS, fetch_run, step_of
from rlsys.runs.folder import REPORT, RunFolder
from rlsys.runs.status import RunStatus
from rlsys.runs.view import RunView


def status(name: str | None, address: str | None) -> None:
    """Prints the state of the runs that `name` means, or without one of all that the cluster has."""
    runs = find_runs(name, address)
    if runs:
        _show(runs)
    else:
        Terminal().say("The cluster has no runs.")


def scale(name: str, counts: Mapping[str, int], address: str | None) -> None:
    """Asks a running job for `counts` workers, by role."""
    if not counts:
        raise InputError("name a number of workers, as in --rollout 4")
    if too_few := [role for role, count in counts.items() if count < 1]:
        raise InputError(f"--{too_few[0]}: must be at least 1")
    run, *others = _running(name, address)
    if others:
        raise InputError(f"{name} has {len(others) + 1} running jobs; name one, as {run.job or run.path}")
    if run.status().state == "starting":
        Terminal().say("The job is still starting, and answers once it has joined its cluster.")
    run.ask({"scale": dict(counts)})
    wanted = ", ".join(f"{role} {count}" for role, count in counts.items())
    Terminal().say(f"Workers: {wanted}. New ones join when they are ready, and those that go finish their work first.")


def stop(name: str, address: str | None) -> None:
    """Stops a job, or all those of a sweep, and waits until they have ended."""
    runs = _running(name, address)
    for run in reversed(runs):  # those that wait go first, or they would start
        run.stop()
    Terminal().say("Stopping. A job first finishes its step and saves, unless it is stalled.")
    while not all(run.status().has_ended for run in runs):
        time.sleep(1)
    _show(runs)


def fetch(name: str, destination: Path, models: Sequence[str], address: str | None) -> None:
    """Copies a run, or those of a sweep, to `destination`, with the `models` among `model` and `best`."""
    runs = find_runs(name, address)
    terminal = Terminal()
    if _is_folder_of(name, runs):
        RunFolder(destination).require_no_run()
        begun = [run for run in runs if run.record()]
        if not begun:
            raise InputError(f"there is nothing to fetch of {name}: none of its runs has started")
        for run in runs:
            if run not in begun:
                terminal.say(f"Left out, as it has not started: {run.path.name}")
        copies = [fetch_run(run, destination / run.path.name, models) for run in begun]
    else:
        copies = [fetch_run(runs[0], destination, models)]
    write_report(copies, destination / REPORT)
    for copy in copies:
        for model in (model for model in MODELS if (copy.path / model).exists()):
            terminal.say(f"The model of step {step_of(model, copy.record() or {})} is in {copy.path / model}")
    terminal.say(f"The metrics are in {destination}, and the report in {destination / REPORT}")


def _running(name: str, address: str | None) -> list[RunView]:
    """Returns those runs of `name` whose jobs have not ended. Raises InputError if there are none."""
    runs = find_runs(name, address)
    if _is_folder_of(name, runs) and not all(is_run_of_a_sweep(run.path) for run in runs):
        raise InputError(f"{name} holds runs that are of no sweep, and may be other people's; name one of them")
    if len(runs) == 1:
        runs[0].require_running()
    elif not (runs := [run for run in runs if not run.status().has_ended]):
        raise InputError(f"no job is running in {name}")
    return runs


def _is_folder_of(name: str, runs: Sequence[RunView]) -> bool:
    """Returns whether `name` is the folder that holds the `runs`, as against one run or its job."""
    return str(runs[0].path.parent) == os.path.abspath(name)  # noqa: PTH100 (as `find_runs` reads it)


def _show(runs: Sequence[RunView]) -> None:
    """Prints a row for each run, those that have not ended last, and then what each waits for or failed of."""
    statuses = sorted(((run.status(), run) for run in runs), key=lambda pair: not pair[0].has_ended)
    header = ["run", "state", "step", "reward", "eval reward", "time left", "workers", "job", "folder"]
    terminal = Terminal()
    terminal.table([header, *([*_cells(status), run.job or "-", str(run.path)] for status, run in statuses)])
    for status, _ in statuses:
        for line in _lines(status):
            terminal.say(f"{status.name}: {line}")


def _lines(status: RunStatus) -> Iterator[str]:
    if status.episodes:
        yield f"{status.episodes:,} episodes in flight"
    if status.groups:
        running, finished = status.groups
        slow = "" if status.awaited_prompt is None else f"; the learner waits for prompt {status.awaited_prompt}"
        yield f"{running:,} groups running, and {finished:,} finished{slow}"
    if status.idle and status.staleness and (status.staleness[1] or not status.has_ended):
        learner, rollout = status.idle
        mean, most = status.staleness
        yield (
            f"the learner waited for rollout in {learner:.0%} of step {status.step}, and rollout for the learner in "
            f"{rollout:.0%}" + (f"; its tokens were {mean:.1f} versions old, and at most {most}" if most else "")
        )
    if status.detail:
        yield status.detail


def _cells(status: RunStatus) -> list[str]:
    workers = (
        f"{role} {ready}" + ("" if ready == wanted else f" of {wanted}")
        for role, (ready, wanted) in status.workers.items()
    )
    return [
        status.name,
        status.state,
        f"{status.step}/{status.steps}" if status.steps else "-",
        number(status.reward),
        number(status.eval_reward),
        "-" if status.seconds_left is None else duration(status.seconds_left),
        ", ".join(workers) or "-",
    ]
