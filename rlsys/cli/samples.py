"""The commands that read a run's logged samples: `samples` and `rescore`."""

import argparse
import json
import sys
from collections.abc import Callable
from contextlib import nullcontext, redirect_stdout
from dataclasses import fields
from typing import TYPE_CHECKING

import rlsys
from rlsys.cli.kinds import keep_deepspeed_quiet

if TYPE_CHECKING:
    from rlsys.reporting.samples import Selection


def add_sample_commands(add: Callable[..., argparse.ArgumentParser]) -> None:
    """Adds both commands. `add` takes a name, a handler and a purpose, and gives the command's parser."""
    samples = add("samples", _samples, "read a run's groups in the terminal")
    samples.add_argument("run_dir", metavar="RUN_DIR")
    samples.add_argument(
        "--last", type=_count, default=10, metavar="N", help="the newest N groups; 0: all (default: 10)"
    )
    rescore = add("rescore", _rescore, "score the samples in run.dir again with the config's rewards, without a model")
    rescore.add_argument("config", metavar="CONFIG", help="the job's YAML file, or the run's config.yaml")
    rescore.add_argument(
        "overrides", metavar="key=value", nargs="*", default=[], help="such as rewards.0.fn=new.py:score"
    )
    for command in (samples, rescore):
        command.add_argument("--json", action="store_true", help="print a line of JSON for each sample")
        command.add_argument("--eval", dest="held_out", action="store_true", help="the held-out samples")
        command.add_argument("--step", type=int, metavar="N")
        command.add_argument("--source", metavar="NAME", help="of a mixture")
        command.add_argument("--prompt", dest="prompt_id", metavar="ID")
        command.add_argument("--tied", action=argparse.BooleanOptionalAction, help="groups whose rewards are all equal")
        command.add_argument("--text", help="groups with this in the prompt or in a completion, in any letter case")
        command.add_argument(
            "--at-least", type=float, metavar="REWARD", help="groups with a sample that has this or more"
        )
        command.add_argument(
            "--at-most", type=float, metavar="REWARD", help="groups with a sample that has this or less"
        )
        command.add_argument("--failed", action="store_true", help="groups in which an episode or a reward failed")
        command.add_argument("--truncated", action="store_true", help="groups with a sample that a limit ended")


def _samples(arguments: argparse.Namespace) -> None:
    from rlsys.reporting.samples import show_samples
    from rlsys.runs.folder import RunFolder

    show_samples(RunFolder.existing(arguments.run_dir), _selection(arguments), arguments.last, as_json=arguments.json)


def _rescore(arguments: argparse.Namespace) -> None:
    from rlsys.config.secrets import hiding_secrets, texts_to_hide
    from rlsys.utils.redaction import redact

    config = rlsys.load_config(arguments.config, arguments.overrides)
    keep_deepspeed_quiet()
    from rlsys.training.rescoring import rescored_rows, show_rescored

    with hiding_secrets(texts_to_hide(config)):
        with redirect_stdout(sys.stderr) if arguments.json else nullcontext():  # a reward may print
            rows = redact(list(rescored_rows(config, _selection(arguments))))
        if arguments.json:
            print("".join(json.dumps(row) + "\n" for row in rows), end="")
        else:
            show_rescored(rows)


def _selection(arguments: argparse.Namespace) -> "Selection":
    from rlsys.reporting.samples import Selection

    return Selection(**{spec.name: getattr(arguments, spec.name) for spec in fields(Selection)})


def _count(text: str) -> int:
    if (count := int(text)) < 0:
        raise argparse.ArgumentTypeError("must be 0 or more")
    return count
