"""What the commands do, as functions. The heavy libraries are imported once a config has been read."""

import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext, redirect_stderr, redirect_stdout
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rlsys.cluster.local.embedded import embedded_ray, is_embedded
from rlsys.config.loading import load_config, load_saved, reload_config
from rlsys.config.schema import Config
from rlsys.config.secrets import hiding_secrets, texts_to_hide
from rlsys.errors import InputError
from rlsys.runs.folder import RunFolder
from rlsys.utils.imports import importing
from rlsys.utils.model_files import model_fingerprints
from rlsys.utils.redaction import RedactedStream
from rlsys.utils.signals import StopRequest

if TYPE_CHECKING:
    from rlsys.training.plan import Plan

ConfigSource = Config | str | os.PathLike[str] | Mapping[str, Any]


@dataclass(frozen=True)
class TrainResult:
    """What `train` returns: the run folder, the folder of the trained model, and the metrics."""

    run_dir: Path
    model_dir: Path
    metrics: list[dict[str, Any]]  # the rows of metrics.jsonl


def check(config: ConfigSource) -> None:
    """Validates config, model, data and run folder, prints the plan, and tries each reward. Starts no Ray.

    `config` is as for `train`. Raises InputError, which names the key, for what is wrong with the job.

        rlsys.check("job.yaml")
    """
    with _planned(config, needs_ray=False) as plan:
        from rlsys.training import run

        run.check(plan)


def train(config: ConfigSource) -> TrainResult:
    """Trains, or resumes, the run in `run.dir`, and returns its folders and metrics.

    `config` is a YAML file, a shipped recipe's name, a mapping, or what `load_config` returns. Raises InputError for a
    bad job and RunError for a failed one. After Ctrl-C or SIGTERM it saves and raises KeyboardInterrupt.

        result = rlsys.train(rlsys.load_config("job.yaml", ["run.steps=20"]))
        model = AutoModelForCausalLM.from_pretrained(result.model_dir)
    """
    return train_until(StopRequest(), config)


def train_until(stop: StopRequest, config: ConfigSource) -> TrainResult:
    """Works as `train`. From `stop`, a caller with more to train learns of a signal that came too late to matter."""
    with _planned(config, needs_ray=True) as plan:
        from rlsys.training import run

        folder = RunFolder(plan.config.run.dir)
        return TrainResult(folder.path, folder.model, run.train(plan, stop))


def evaluate(config: ConfigSource, *, step: int | None = None) -> dict[str, Any]:
    """Scores `data.eval`, and returns `step` and the `eval/` metrics.

    For a world model it adds the `control/` metrics. Predicted videos and drawn images are saved in `run.dir`.

    It uses the checkpoint of `step` in `run.dir`, where 0 is `model.path` itself. By default that is the newest
    checkpoint if the folder holds a run that started from `model.path`, and otherwise 0.

        before = rlsys.evaluate("job.yaml", step=0)
        after = rlsys.evaluate("job.yaml")
        print(after["eval/reward"] - before["eval/reward"])
    """
    with _planned(config, needs_ray=True, trains=False) as plan:
        from rlsys.training import run

        return run.evaluate(plan, step)


def export(
    run_dir: str | os.PathLike[str],
    destination: str | os.PathLike[str],
    *,
    step: int | None = None,
    merge: bool = False,
) -> None:
    """Writes the checkpoint of `step`, by default the newest, as a new folder that `from_pretrained` loads.

    A LoRA run gives its adapter, or with `merge` a whole model.

        rlsys.export("runs/demo", "models/demo", step=40)
    """
    from rlsys.learner.storage import export_model
    from rlsys.reporting.terminal import Terminal

    folder = RunFolder.existing(run_dir)
    if Path(destination).exists():
        raise InputError(f"{destination} exists; export to a new folder")
    for parent in Path(destination).parents:
        if parent.is_file():
            raise InputError(f"{parent} is a file, so {destination} cannot be made")
    checkpoint = folder.checkpoints.open(step)
    config = load_saved(folder.config_file)
    folder.require_starting_model(config, model_fingerprints(config.model.folder(), "model.path"))
    export_model(config, checkpoint.path, Path(destination), merge=merge)
    Terminal().say(f"Step {checkpoint.step} is in {destination}")
    if config.algorithm.reference.beta:
        Terminal().say(
            f"A job that starts from there takes it as its reference too. With run.from={folder.path}, a new run keeps "
            "this one's reference and optimiser."
        )


@contextmanager
def _planned(source: ConfigSource, *, needs_ray: bool, trains: bool = True) -> Iterator["Plan"]:
    """Loads the config, and yields its plan. Within the block, its secrets are hidden in all that is printed."""
    config = reload_config(source) if isinstance(source, Config) else load_config(source)
    if not trains and not RunFolder(config.run.dir).record():
        config.run.from_ = config.run.from_step = None  # no run starts here, so `model.path` is what is evaluated
    # An embedded Ray starts on other cores, while this one imports.
    start_ray = needs_ray and is_embedded(config.cluster.address)
    with (
        hiding_secrets(texts_to_hide(config)),
        redirect_stdout(RedactedStream(sys.stdout)),
        redirect_stderr(RedactedStream(sys.stderr)),
        embedded_ray() if start_ray else nullcontext(),
    ):
        with importing():
            import_module("rlsys.training.run")
        from rlsys.training.plan import make_plan

        yield make_plan(config)
