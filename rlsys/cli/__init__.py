"""The `rlsys` command. Each subcommand imports what it needs when it runs, so that `--help` is quick."""

import argparse
import io
import json
import shlex
import signal
import sys
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING

import rlsys
from rlsys.cli.kinds import add_commands, keep_deepspeed_quiet
from rlsys.cli.samples import add_sample_commands
from rlsys.errors import InputError, RunError
from rlsys.examples import copy_recipe, listing, open_keys
from rlsys.utils.signals import Stopped
from rlsys.utils.text import printable

if TYPE_CHECKING:
    from rlsys.config.schema import Config
    from rlsys.config.sweeps import Sweep

_SCALABLE_ROLES = ("rollout", "reference", "reward", "environment")


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command in `argv`, by default this process's arguments, and returns its exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a model writes what it likes, in any locale
    parser = _parser()
    # argparse would not take overrides that follow an option.
    arguments, unparsed = parser.parse_known_args(argv)
    if unparsed:
        if "overrides" not in arguments or any(word.startswith("-") for word in unparsed):
            parser.error(f"unrecognized arguments: {' '.join(unparsed)}")
        arguments.overrides = arguments.overrides + unparsed
    try:
        return arguments.handler(arguments) or 0
    except (InputError, RunError, OSError) as error:
        print("error:", "\n".join(map(printable, str(error).split("\n"))), file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    except KeyboardInterrupt as stop:
        print(str(stop) or "Stopped.", file=sys.stderr)
        return 128 + (stop.number if isinstance(stop, Stopped) else signal.SIGINT)


def _train(arguments: argparse.Namespace) -> None:
    if arguments.sweep:
        from rlsys.cli.sweep import train_sweep

        train_sweep(_sweep(arguments, rlsys.load_config))
    else:
        rlsys.train(rlsys.load_config(arguments.config, _overrides(arguments)))


def _check(arguments: argparse.Namespace) -> None:
    hardware = {"gpus": arguments.gpus, "host_gb": arguments.host_gb}
    if arguments.sweep and any(value is not None for value in hardware.values()):
        for config in _sweep(arguments, rlsys.load_config).configs:
            print(printable(config.run.shown_name))
            rlsys.check(config, **hardware)
    elif arguments.sweep:
        from rlsys.cli.sweep import check_sweep

        check_sweep(_sweep(arguments, rlsys.load_config))
    else:
        rlsys.check(rlsys.load_config(arguments.config, _overrides(arguments)), **hardware)


def _overrides(arguments: argparse.Namespace) -> list[str]:
    """Returns the command's overrides, with the one that `--name` stands for."""
    from rlsys.config.secrets import escaped

    if arguments.name is None:
        return arguments.overrides
    return [*arguments.overrides, f"run.name={json.dumps(escaped(arguments.name), ensure_ascii=False)}"]


def _sweep(arguments: argparse.Namespace, load: Callable[[str, Sequence[str]], "Config"]) -> "Sweep":
    from rlsys.config.sweeps import load_sweep
    from rlsys.runs.folder import RunFolder

    sweep = load_sweep(lambda chosen: load(arguments.config, [*_overrides(arguments), *chosen]), arguments.sweep)
    RunFolder(sweep.folder).require_no_run()
    return sweep


def _eval(arguments: argparse.Namespace) -> None:
    with redirect_stdout(sys.stderr):
        metrics = rlsys.evaluate(rlsys.load_config(arguments.config, arguments.overrides), step=arguments.step)
    print(json.dumps(metrics))


def _submit(arguments: argparse.Namespace) -> int:
    from rlsys.cli.submit import Options, submit
    from rlsys.config.loading import load_for_cluster

    options = Options(arguments.address, arguments.detach, arguments.shared, arguments.env, arguments.pip)
    if arguments.sweep:
        sweep = _sweep(arguments, load_for_cluster)
        return submit(sweep.configs, sweep.folder, options)
    return submit([load_for_cluster(arguments.config, _overrides(arguments))], None, options)


def _status(arguments: argparse.Namespace) -> None:
    from rlsys.cli.jobs import status

    status(arguments.job, arguments.address)


def _scale(arguments: argparse.Namespace) -> None:
    from rlsys.cli.jobs import scale

    counts = {role: getattr(arguments, role) for role in _SCALABLE_ROLES if getattr(arguments, role) is not None}
    scale(arguments.job, counts, arguments.address)


def _stop(arguments: argparse.Namespace) -> None:
    from rlsys.cli.jobs import stop

    stop(arguments.job, arguments.address)


def _fetch(arguments: argparse.Namespace) -> None:
    from rlsys.cli.jobs import fetch
    from rlsys.runs.fetching import MODELS

    models = [model for model in MODELS if getattr(arguments, model)]
    fetch(arguments.job, Path(arguments.folder), models, arguments.address)


def _doctor(arguments: argparse.Namespace) -> int:
    from rlsys.doctor.command import doctor

    return doctor(arguments.address, arguments.shared, arguments.timeout)


def _export(arguments: argparse.Namespace) -> None:
    keep_deepspeed_quiet()
    rlsys.export(
        arguments.run_dir,
        arguments.destination,
        step=arguments.step,
        merge=arguments.merge,
        precision=arguments.precision,
    )


def _report(arguments: argparse.Namespace) -> None:
    from rlsys.reporting.comparison import show_comparison
    from rlsys.reporting.page import write_report
    from rlsys.runs.folder import REPORT, RunFolder

    paths = arguments.run_dirs
    folders = [folder for path in paths for folder in RunFolder.at_or_in(path) or [RunFolder.existing(path)]]
    default = Path(paths[0], REPORT) if len(paths) == 1 else REPORT
    file = Path(arguments.output or default)
    if file.suffix.lower() not in (".html", ".htm") or not file.parent.is_dir():
        raise InputError(f"--output: {file} must be an .html file, in a folder that exists")
    write_report(folders, file)
    if [folder.path for folder in folders] != list(map(Path, paths)):  # a sweep's folder is among them
        show_comparison(folders)
    print(printable(str(file)))


def _recipes(arguments: argparse.Namespace) -> None:
    if not arguments.name:
        print(listing())
        return
    folder = Path(arguments.folder or arguments.name)
    copy_recipe(arguments.name, folder)
    print("Copied.")
    if keys := open_keys(arguments.name):
        print(f"In place of each ???, set {', '.join(keys)}.")
    print(printable(f"Train it with: rlsys train {shlex.quote(str(folder / 'recipe.yaml'))}"))


def _seconds(text: str) -> float:
    seconds = float(text)
    if not 0 < seconds <= 86400:
        raise argparse.ArgumentTypeError("must be above 0, and at most 86400")
    return seconds


def _add_job_commands(add: Callable[..., argparse.ArgumentParser], submit: argparse.ArgumentParser) -> None:
    """Adds the commands that name a job, and gives them and `submit` the dashboard's address."""
    status = add("status", _status, "show the progress of a run, or of all on a cluster, and what each waits for")
    scale = add("scale", _scale, "change the numbers of workers of a running job")
    stop = add("stop", _stop, "have a running job save and stop")
    fetch = add("fetch", _fetch, "copy a run's report and metrics, and if asked its model, to this machine")
    meaning = "a job's id or name, or the folder of a run or a sweep"
    status.add_argument("job", metavar="JOB", nargs="?", help=f"{meaning} (default: all)")
    for command in (scale, stop, fetch):
        command.add_argument("job", metavar="JOB", help=meaning)
    for command in (submit, status, scale, stop, fetch):
        command.add_argument(
            "--address",
            metavar="URL",
            help="the dashboard's (default: RAY_API_SERVER_ADDRESS, or http://127.0.0.1:8265)",
        )
    for role in _SCALABLE_ROLES:
        scale.add_argument(f"--{role}", type=int, metavar="N")
    fetch.add_argument("folder", metavar="FOLDER", help="a new one, or that of an earlier fetch")
    fetch.add_argument("--model", action="store_true", help="also the model with which the run finished")
    fetch.add_argument("--best", action="store_true", help="also the model of its best evaluation")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="rlsys", description=(rlsys.__doc__ or "").partition("\n")[0])
    parser.add_argument("--version", action="version", version=f"rlsys {rlsys.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)

    def add(name: str, handler: Callable[[argparse.Namespace], int | None], purpose: str) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=purpose, description=purpose)
        command.set_defaults(handler=handler)
        return command

    train = add("train", _train, "train, or resume the run in run.dir")
    check = add("check", _check, "validate config and data, print the plan and try the rewards, without starting Ray")
    evaluate = add("eval", _eval, "score data.eval, and print the metrics as JSON")
    submit = add("submit", _submit, "train on a Ray cluster, through its job service")
    for command in (train, check, evaluate, submit):
        command.add_argument("config", metavar="CONFIG", help="a YAML file, or a shipped recipe such as quickstart")
        command.add_argument("overrides", metavar="key=value", nargs="*", default=[], help="such as run.steps=20")
    for command in (train, check, submit):
        command.add_argument("--name", help="the run's, in Ray's dashboard (default: that of its folder)")
        command.add_argument(
            "--sweep", metavar="KEY=A,B", action="append", default=[], help="a run for each value; may be repeated"
        )
    check.add_argument("--gpus", metavar="NxGB", help="plan the memory for this hardware instead, as 8x80")
    check.add_argument("--host-gb", type=float, metavar="GB", help="with --gpus, the main memory of a node")
    evaluate.add_argument(
        "--step", type=int, help="the checkpoint in run.dir (default: the newest, if any); 0 is model.path itself"
    )
    submit.add_argument("--detach", action="store_true", help="print the job's id, and do not follow its log")
    for flag, metavar, explanation in (
        ("--shared", "FOLDER", "the nodes have this folder, so nothing in it is shipped"),
        ("--env", "NAME", "hand this environment variable to the job"),
        ("--pip", "REQUIREMENT", "install this for the job: a library, a wheel, or a requirements file"),
    ):
        submit.add_argument(flag, metavar=metavar, action="append", default=[], help=explanation)

    _add_job_commands(add, submit)
    add_sample_commands(add)

    doctor = add(
        "doctor", _doctor, "check that this machine or a cluster can train, and print a remedy for each failure"
    )
    doctor.add_argument("--address", help="a Ray head's host:port, or the dashboard's URL (default: this machine)")
    doctor.add_argument("--shared", metavar="FOLDER", help="a folder that all nodes share; a cluster needs one")
    doctor.add_argument(
        "--timeout", type=_seconds, default=300.0, metavar="SECONDS", help="for each check (default: %(default)g)"
    )

    export = add("export", _export, "write a checkpoint as a Hugging Face model folder")
    export.add_argument("run_dir", metavar="RUN_DIR")
    export.add_argument("destination", metavar="NEW_FOLDER")
    export.add_argument("--step", type=int, help="the checkpoint (default: the newest)")
    export.add_argument("--merge", action="store_true", help="a LoRA run's whole model, in place of its adapter")
    export.add_argument("--precision", choices=("fp32", "bf16"), default="fp32", help="of the weights (default: fp32)")

    report = add("report", _report, "write one HTML page of the curves and samples of one or more runs, or a sweep")
    report.add_argument("run_dirs", metavar="RUN_DIR", nargs="+")
    report.add_argument("-o", "--output", metavar="FILE", help="default: report.html, for one RUN_DIR in that folder")

    recipes = add("recipes", _recipes, "list the shipped recipes, or copy one out as a starting point")
    recipes.add_argument("name", metavar="NAME", nargs="?")
    recipes.add_argument("folder", metavar="NEW_FOLDER", nargs="?", help="default: NAME")

    add_commands(commands.add_parser)
    return parser
