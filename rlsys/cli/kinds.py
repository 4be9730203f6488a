"""The commands that the kinds of policy bring, such as `rlsys world codec`."""

import argparse
import os
from collections.abc import Callable
from pathlib import Path
from pkgutil import resolve_name

from rlsys.kinds import kind_classes
from rlsys.kinds.commands import SEED


def add_commands(add_parser: Callable[..., argparse.ArgumentParser]) -> None:
    """Adds a parser for each kind that has commands, through a subparsers action's `add_parser`."""
    for kind_name, kind in kind_classes().items():
        if not kind.commands:
            continue
        purpose = f"prepare a model of the kind {kind_name}: {', '.join(kind.commands)}"
        steps = add_parser(kind_name, help=purpose, description=purpose).add_subparsers(dest="step", required=True)
        for name, command in kind.commands.items():
            parser = steps.add_parser(name, help=command.purpose, description=command.purpose)
            for argument, convert in command.arguments.items():
                parser.add_argument(argument, metavar=argument.upper(), type=convert)
            parser.set_defaults(handler=_run_command)
            parser.add_argument("destination", metavar="NEW_FOLDER", type=Path)
            for flag, option in {**command.options, **({"seed": SEED} if command.is_seeded else {})}.items():
                explanation = option.help if option.default is None else f"{option.help} (default: %(default)s)"
                parser.add_argument(f"--{flag}", type=option.parse, default=option.default, help=explanation)


def keep_deepspeed_quiet() -> None:
    """For a command that saves a model and trains nothing: transformers imports DeepSpeed, which warns of no GPU."""
    os.environ.setdefault("DS_ACCELERATOR", "cpu")


def _run_command(arguments: argparse.Namespace) -> None:
    keep_deepspeed_quiet()
    options = dict(vars(arguments))
    del options["handler"]
    kind = kind_classes()[options.pop("command")]
    command = kind.commands[options.pop("step")]
    resolve_name(command.function)(**options)
