"""What the commands do, as functions."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rlsys.cluster.connection import Connection, connect, is_embedded, this_machine
from rlsys.cluster.evaluation import Evaluator
from rlsys.cluster.placement import Node, Placement, check_store, place, store_bytes
from rlsys.cluster.pool import run_to_end
from rlsys.cluster.workers import Workers, cluster_nodes, start_workers
from rlsys.config import Config, load_config, reload_config
from rlsys.errors import InputError
from rlsys.learner.storage import export_model
from rlsys.loop import Loop
from rlsys.outcomes import ScoredGroup
from rlsys.plan import Plan, make_plan
from rlsys.reporting.overview import describe
from rlsys.reporting.pictures import write_pictures
from rlsys.reporting.rows import control_metrics, eval_metrics, eval_sample_rows
from rlsys.reporting.terminal import Terminal
from rlsys.runs.checkpoints import Checkpoint
from rlsys.runs.folder import RunFolder
from rlsys.runs.logs import EVAL_SAMPLES, METRICS
from rlsys.signals import Stopped, StopRequest

ConfigSource = Config | str | os.PathLike[str] | Mapping[str, Any]


@dataclass(frozen=True)
class TrainResult:
    run_dir: Path
    model_dir: Path
    metrics: list[dict[str, Any]]  # the rows of metrics.jsonl


def check(config: ConfigSource) -> None:
    """Validates config, model, data, rewards and run folder, and prints the plan. Starts no Ray and no run."""
    _show(make_plan(_config(config)), Terminal())


def train(config: ConfigSource) -> TrainResult:
    """Trains, or resumes, the run in `run.dir`. After Ctrl-C or SIGTERM it saves and raises KeyboardInterrupt."""
    plan = make_plan(_config(config))
    terminal = Terminal(searches=plan.config.rollout.proposer == "grouped_beam")
    run, folder, stop = plan.config.run, RunFolder(plan.config.run.dir), StopRequest()
    _show(plan, terminal)

    async def work(connection: Connection, placements: Mapping[str, Placement], resumed: Checkpoint | None) -> int:
        async with start_workers(plan, placements, connection) as workers:
            _tell(workers, terminal)
            stop.training = True
            with terminal.progress(resumed.step if resumed else 0, run.steps):
                return await Loop(plan, workers, folder, terminal).run(resumed, stop)

    with folder.open(plan.config, plan.identity) as resumed:
        if folder.is_exported(run.steps) and resumed and resumed.step == run.steps:
            terminal.say("This run is finished. Raise run.steps to go on, or choose another run.dir.")
        else:
            with _cluster(plan, plan.roles, terminal) as (connection, placements), stop.listening():
                step = run_to_end(work(connection, placements, resumed))
            if stop.number is not None and step < run.steps:
                raise Stopped(stop.number, f"Saved step {step}. The same command resumes.")
        metrics = folder.logs.read(METRICS)
        if evaluated := [row for row in metrics if "eval/reward" in row]:
            terminal.results([evaluated[0], evaluated[-1]], folder.logs.read(EVAL_SAMPLES), plan.held_out)
    terminal.say(f"The trained model is in {folder.model}")
    return TrainResult(folder.path, folder.model, metrics)


def evaluate(config: ConfigSource, *, step: int | None = None) -> dict[str, Any]:
    """Scores `data.eval`, and returns `step` and the `eval/` metrics.

    For a world model it adds the `control/` metrics. Predicted videos and drawn images are saved in `run.dir`.

    It uses the checkpoint of `step` in `run.dir`, where 0 is `model.path` itself. By default that is the newest
    checkpoint if the folder holds a run that started from `model.path`, and otherwise 0.
    """
    plan, terminal = make_plan(_config(config)), Terminal()
    if not plan.held_out:
        raise InputError("data.eval: is required, to have something to evaluate")
    folder = RunFolder(plan.config.run.dir)
    checkpoint = folder.trained_from(plan.identity, step)
    weights = checkpoint.path if checkpoint else None
    terminal.say(f"Evaluating {weights or plan.config.model.path}")

    async def work(connection: Connection, placements: Mapping[str, Placement]) -> tuple[list[ScoredGroup], Any]:
        async with start_workers(plan, placements, connection, weights) as workers:
            _tell(workers, terminal)
            evaluator, controlled = Evaluator(plan, workers), plan.config.is_world and plan.config.eval.controls
            groups = await evaluator.evaluate(None)
            return groups, await evaluator.controls(groups) if controlled else {}

    with _cluster(plan, ("rollout", "reward"), terminal) as (connection, placements):
        groups, controls = run_to_end(work(connection, placements))
    row = {"step": checkpoint.step if checkpoint else 0} | eval_metrics(groups) | control_metrics(controls)
    terminal.results([row], list(eval_sample_rows(groups, row["step"])), plan.held_out)
    if write_pictures(pictures := folder.pictures(row["step"], plan.identity), groups):
        terminal.say(f"Pictures are in {pictures}")
    return row


def export(run_dir: str | os.PathLike[str], destination: str | os.PathLike[str], *, step: int | None = None) -> None:
    """Writes the checkpoint of `step`, by default the newest, as a new folder that `from_pretrained` loads."""
    folder = RunFolder(Path(run_dir))
    if folder.record() is None:
        raise InputError(f"{run_dir} is not a run folder")
    if Path(destination).exists():
        raise InputError(f"{destination} exists; export to a new folder")
    checkpoint = folder.checkpoints.open(step)
    export_model(load_config(folder.config_file), checkpoint.path, Path(destination))
    Terminal().say(f"Step {checkpoint.step} is in {destination}")


def _config(source: ConfigSource) -> Config:
    return reload_config(source) if isinstance(source, Config) else load_config(source)


def _show(plan: Plan, terminal: Terminal) -> None:
    config = plan.config
    resources = {role: f"{getattr(config.cluster, role).workers} on the cluster" for role in plan.roles}
    if is_embedded(config.cluster.address):
        placements = _fit(plan, plan.roles, [this_machine()])
        resources = {role: f"{p.workers} x ({p.threads} threads, {p.gpus:g} GPUs)" for role, p in placements.items()}
    resumed = RunFolder(config.run.dir).resume_point(config, plan.identity)
    actors = {f"{role} actors": text for role, text in resources.items()}
    terminal.facts(describe(plan, actors, resumed.step if resumed else None))


@contextmanager
def _cluster(plan: Plan, roles: Sequence[str], terminal: Terminal) -> Iterator[tuple[Connection, dict[str, Placement]]]:
    config = plan.config
    with connect(config.cluster.address, store_bytes(config, plan.parameters, gpus=False)) as connection:
        placements = _fit(plan, roles, cluster_nodes())
        if connection.dashboard:
            terminal.say(f"Ray dashboard: http://{connection.dashboard} (`ray get-auth-token` prints its token)")
        yield connection, placements


def _fit(plan: Plan, roles: Sequence[str], nodes: Sequence[Node]) -> dict[str, Placement]:
    placements = place(plan.config, roles, nodes)
    if learner := placements.get("learner"):
        check_store(store_bytes(plan.config, plan.parameters, gpus=learner.gpus > 0), nodes)
    return placements


def _tell(workers: Workers, terminal: Terminal) -> None:
    if workers.separate_because:
        terminal.say(f"This model runs separate sequences, without shared prefixes: {workers.separate_because}.")
