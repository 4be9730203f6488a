"""`rlsys submit`."""

import os
import shlex
import tempfile
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path

from rlsys.cluster.submit import entry
from rlsys.cluster.submit.bundle import pack_job
from rlsys.cluster.submit.dependencies import Dependencies, find_dependencies
from rlsys.cluster.submit.jobs import JobService
from rlsys.cluster.submit.shipment import Shipment, find_shipment
from rlsys.cluster.submit.views import JobView, current_views, submitted_views
from rlsys.config.algorithm import REFERENCE_KEY
from rlsys.config.schema import Config
from rlsys.config.secrets import find_secrets, hiding_secrets, texts_to_hide
from rlsys.errors import InputError
from rlsys.reporting.terminal import Terminal
from rlsys.runs.folder import RunFolder
from rlsys.runs.identity import Identity, Parent, require_same_run, settings_as_given
from rlsys.runs.migration import with_stored_defaults
from rlsys.utils.model_files import is_model_local
from rlsys.utils.signals import Stopped
from rlsys.utils.waiting import in_thread


@dataclass(frozen=True)
class Options:
    """The options of `rlsys submit`."""

    address: str | None
    detach: bool
    shared: Sequence[str]  # folders of which nothing is shipped
    env: Sequence[str]  # names of variables that the job gets
    pip: Sequence[str]


def submit(configs: Sequence[Config], sweep: Path | None, options: Options) -> int:
    """Trains each config as a job of Ray's job service, and prints their logs. Several are those of a `sweep`.

    Nothing is submitted unless all pass the checks. Returns the worst exit status, or with `detach` 0 at once.
    """
    terminal = Terminal()
    if unset := [name for name in options.env if name not in os.environ]:
        raise InputError(f"--env: takes a variable's name, and {unset[0].partition('=')[0]} is not set here")
    dependencies = find_dependencies(options.pip)
    service = JobService(options.address)
    shared = [Path(os.path.abspath(path)) for path in options.shared]  # noqa: PTH100
    jobs: dict[str, str] = {}  # by the run's name
    with hiding_secrets(text for config in configs for text in texts_to_hide(config)):
        earlier = current_views(submitted_views(service, service.jobs()))
        shipments: list[tuple[Config, Shipment]] = []
        for config in configs:
            last_job = earlier.get(Path(config.run.dir))
            if last_job and not last_job.had_ended:
                if not sweep:
                    raise InputError(f"run.dir: another run is writing to {last_job.path}: the job {last_job.job}")
                terminal.say(f"{config.run.shown_name} is running already, as the job {last_job.job}")
                jobs[config.run.shown_name] = last_job.job
                continue
            shipment = find_shipment(config, shared)
            identity = _validate(config, shipment, bool(options.pip), None if shipments else terminal)
            _check_folder(config, identity, last_job)
            shipments.append((config, shipment))
        listing = [line for _, shipment in shipments for line in shipment.listing]
        listing += [f"Shipping for --pip: {file}" for file in dependencies.archives.values()]
        for line in dict.fromkeys(["Shipping the config, and this copy of rlsys", *listing] if shipments else []):
            terminal.say(line)
        for config, shipment in shipments:
            jobs[config.run.shown_name] = job = _send(service, config, shipment, dependencies, sweep, options)
            terminal.say(f"Submitted the job {job}")
    target = str(sweep) if sweep else next(iter(jobs.values()))
    if options.detach:
        _tell_commands(terminal, service, target, is_sweep=bool(sweep))
        return 0
    try:
        return _follow(service, jobs, terminal)
    except KeyboardInterrupt:
        _tell_commands(terminal, service, target, is_sweep=bool(sweep))
        raise Stopped(2, "The jobs go on." if sweep else "The job goes on.") from None


def _send(
    service: JobService,
    config: Config,
    shipment: Shipment,
    dependencies: Dependencies,
    sweep: Path | None,
    options: Options,
) -> str:
    with tempfile.TemporaryDirectory(prefix="rlsys-") as folder:
        inputs = pack_job(Path(folder), config, shipment)
        dependencies.pack(Path(folder))
        return service.submit(
            Path(folder),
            ["train", entry.CONFIG],
            config.run.shown_name,
            environment=find_secrets(config) | {name: os.environ[name] for name in options.env},
            inputs=inputs,
            run_dir=config.run.dir,
            sweep=str(sweep) if sweep else None,
            pip=dependencies.requirements,
        )


def _follow(service: JobService, jobs: dict[str, str], terminal: Terminal) -> int:
    """Prints the logs of the `jobs`, which are by name, until all have ended. Returns the worst exit status."""

    def follow(name: str) -> Future[int]:
        start = f"{name.rpartition('/')[2]} | " if len(jobs) > 1 else ""
        return in_thread(lambda: service.follow(jobs[name], lambda line: terminal.say(start + line)))

    return max(outcome.result() for outcome in [follow(name) for name in jobs])


def _validate(config: Config, shipment: Shipment, has_dependencies: bool, terminal: Terminal | None) -> Identity | None:
    """Checks all that this machine can check without fetching a model. Raises InputError.

    Returns the job's identity, if all its inputs are here. It tells the `terminal` what it found.
    """
    from rlsys.rewards.function import load_rewards
    from rlsys.training.overview import describe
    from rlsys.training.plan import make_plan

    absent = [key for key, path in shipment.left.items() if not Path(path).exists()]
    models = {"model.path": config.model.path, REFERENCE_KEY: config.algorithm.reference.model}
    absent += [key for key, path in models.items() if path and not is_model_local(path, config.model.revisions)]
    try:
        if not absent:
            plan = make_plan(config)
            if terminal:
                terminal.facts(describe(plan, {}, None))
            return plan.identity
        if not any(key.startswith("rewards") for key in absent):
            load_rewards(config)
    except InputError as error:
        if not (has_dependencies and isinstance(error.__cause__, ImportError)):
            raise
        absent = [f"The module {error.__cause__.name}"]
    if terminal:
        terminal.say(f"{absent[0]} is not on this machine, so the cluster checks the prompts and the model.")
    return None


def _check_folder(config: Config, identity: Identity | None, last_job: JobView | None) -> None:
    """Raises InputError if the job would be refused its folder, as far as this machine or the cluster shows that."""
    folder = RunFolder(config.run.dir)
    folder.require_idle()
    if folder.record():
        stored = folder.identity_to_match(config)
        folder.require_ahead(config.run.steps, max(folder.checkpoints.steps(), default=0))
    elif last_job and (record := last_job.record()):
        parent = Parent.of(record["identity"])
        stored = record["identity"] if last_job.status().step > (parent.step if parent else 0) else {}
        identity = None  # the plan takes some of it from the run's record, which it did not see
    else:
        folder.require_empty()
        return
    require_same_run(folder.path, stored, identity or settings_as_given(with_stored_defaults(config, stored)))


def _tell_commands(terminal: Terminal, service: JobService, target: str, *, is_sweep: bool) -> None:
    where = f"--address {shlex.quote(service.url)} {shlex.quote(target)}"
    commands = [f"rlsys status {where}", f"rlsys stop {where}", f"rlsys fetch {where} FOLDER"]
    if not is_sweep:
        commands += [f"rlsys scale {where} --rollout N", f"ray job logs --follow {where}", f"ray job stop {where}"]
    for command in commands:
        terminal.say(f"  {command}")
