"""The `rlsys` command."""

import argparse
import io
import json
import signal
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout

import rlsys
from rlsys.errors import InputError, RunError, printable
from rlsys.preparation.commands import KINDS, add_commands, run_command
from rlsys.signals import Stopped


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a model writes what it likes, in any locale
    parser = _parser()
    # argparse would not take overrides that follow an option.
    arguments, rest = parser.parse_known_args(argv)
    if rest and ("overrides" not in arguments or any(item.startswith("-") for item in rest)):
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    try:
        _dispatch(arguments, rest)
    except (InputError, RunError, OSError) as error:
        print("error:", "\n".join(map(printable, str(error).split("\n"))), file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    except KeyboardInterrupt as stop:
        print(str(stop) or "Stopped.", file=sys.stderr)
        return 128 + (stop.number if isinstance(stop, Stopped) else signal.SIGINT)
    return 0


def _dispatch(arguments: argparse.Namespace, more_overrides: list[str]) -> None:
    if arguments.command in KINDS:
        run_command(arguments)
        return
    if arguments.command == "export":
        rlsys.export(arguments.run_dir, arguments.destination, step=arguments.step)
        return
    config = rlsys.load_config(arguments.config, arguments.overrides + more_overrides)
    if arguments.command == "train":
        rlsys.train(config)
    elif arguments.command == "check":
        rlsys.check(config)
    else:
        with redirect_stdout(sys.stderr):
            metrics = rlsys.evaluate(config, step=arguments.step)
        print(json.dumps(metrics))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="rlsys", description=rlsys.__doc__)
    parser.add_argument("--version", action="version", version=f"rlsys {rlsys.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, purpose in {
        "train": "train, or resume the run in run.dir",
        "check": "validate config, data and rewards, and print the plan, without starting Ray",
        "eval": "score data.eval, and print the metrics as JSON",
    }.items():
        command = commands.add_parser(name, help=purpose, description=purpose)
        command.add_argument("config", metavar="CONFIG", help="a YAML file, or a shipped recipe such as quickstart")
        command.add_argument("overrides", metavar="key=value", nargs="*", default=[], help="such as run.steps=20")
    commands.choices["eval"].add_argument(
        "--step", type=int, help="the checkpoint in run.dir (default: the newest, if any); 0 is model.path itself"
    )
    purpose = "write a checkpoint as a Hugging Face model folder"
    export = commands.add_parser("export", help=purpose, description=purpose)
    export.add_argument("run_dir", metavar="RUN_DIR")
    export.add_argument("destination", metavar="NEW_FOLDER")
    export.add_argument("--step", type=int, help="the checkpoint (default: the newest)")
    add_commands(commands.add_parser)
    return parser
