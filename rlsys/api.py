"""What the commands do, as functions. The heavy libraries are imported once a config has been read."""

import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, redirect_stderr, redirect_stdout
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypedDict, Unpack

from rlsys.cluster.local.embedded import embedded_ray, is_embedded
from rlsys.config.loading import load_saved, load_with_objects
from rlsys.config.schema import Config
from rlsys.config.secrets import hiding_secrets, texts_to_hide
from rlsys.errors import InputError
from rlsys.runs.folder import RunFolder
from rlsys.runs.mirror import Mirror
from rlsys.sizing.hardware import Hardware
from rlsys.utils.imports import importing
from rlsys.utils.model_files import model_fingerprints
from rlsys.utils.redaction import RedactedStream
from rlsys.utils.signals import StopRequest

if TYPE_CHECKING:
    from rlsys.training.plan import Plan

ConfigSource = Config | str | os.PathLike[str] | Mapping[str, Any]


class Objects(TypedDict, total=False):
    """Python objects that take the place of settings."""

    data: Any
    eval_data: Any
    rewards: Sequence[Any]  # each a function, or a mapping as in `rewards`, whose `fn` may be one
    agent: Callable[..., Any]


_KEYS_OF_OBJECTS = {"data": "data.train", "eval_data": "data.eval", "rewards": "rewards", "agent": "env.agent"}


@dataclass(frozen=True, repr=False)
class TrainResult:
    """What `train` returns: the run folder, the folder of the trained model, and the metrics."""

    run_dir: Path
    model_dir: Path
    metrics: list[dict[str, Any]]  # the rows of metrics.jsonl

    def __repr__(self) -> str:
        return (
            f"TrainResult(run_dir={self.run_dir!r}, model_dir={self.model_dir!r}, metrics=<{len(self.metrics)} rows>)"
        )

    def _repr_html_(self) -> str:
        """Returns the run's main curves, for a notebook."""
        from rlsys.reporting.page import curves_html

        return curves_html(self.metrics, f"The model is in {self.model_dir}")


def check(
    config: ConfigSource, *, gpus: str | None = None, host_gb: float | None = None, **objects: Unpack[Objects]
) -> None:
    """Validates config, model, data and run folder, prints the plan, and tries each reward. Starts no Ray.

    `config` and the `objects` are as for `train`. Raises InputError, which names the key, for a fault in the job.

        rlsys.check("job.yaml")

    With `gpus`, such as "8x80", it plans the job's memory for that hardware instead, from the model's config alone, and
    raises InputError with what to change if that does not fit. `host_gb` is a node's main memory.
    """
    if gpus is not None:
        hardware = Hardware.parse(gpus, host_gb)
        from rlsys.sizing.report import show_sizing

        show_sizing(_loaded(config, objects), hardware)
        return
    if host_gb is not None:
        raise InputError("--host-gb: does nothing without --gpus")
    with _planned(config, objects, needs_ray=False) as plan:
        from rlsys.training import run

        run.check(plan)


def train(
    config: ConfigSource, *, callbacks: Sequence[Callable[[dict[str, Any]], object]] = (), **objects: Unpack[Objects]
) -> TrainResult:
    """Trains, or resumes, the run in `run.dir`, and returns its folders and metrics.

    `config` is a YAML file, a shipped recipe's name, a mapping, or what `load_config` returns. Raises InputError for a
    bad job and RunError for a failed one. After Ctrl-C or SIGTERM it saves and raises KeyboardInterrupt.

        result = rlsys.train(rlsys.load_config("job.yaml", ["run.steps=20"]))
        model = AutoModelForCausalLM.from_pretrained(result.model_dir)

    The `objects` take the place of settings: `data` and `eval_data` are rows, as a list, a data frame or a Dataset,
    `rewards` is a list of functions, and `agent` is a function. Each of the `callbacks` gets every row of metrics, and
    finishes the run by returning True.

        rlsys.train("job.yaml", data=rows, rewards=[lambda completions: [-len(text) for text in completions]])
    """
    if not isinstance(callbacks, Sequence) or not all(map(callable, callbacks)):
        raise InputError("callbacks: must be a list of functions, each of which takes a row of metrics")
    return train_until(StopRequest(), config, callbacks, **objects)


def train_until(
    stop: StopRequest, config: ConfigSource, callbacks: Sequence[Any] = (), **objects: Unpack[Objects]
) -> TrainResult:
    """Works as `train`. From `stop`, a caller with more to train learns of a signal that came too late to matter."""
    with _planned(config, objects, needs_ray=True) as plan:
        from rlsys.training import run

        folder = RunFolder(plan.config.run.dir)
        return TrainResult(folder.path, folder.model, run.train(plan, stop, callbacks))


def evaluate(config: ConfigSource, *, step: int | None = None, **objects: Unpack[Objects]) -> dict[str, Any]:
    """Scores `data.eval`, and returns `step` and the `eval/` metrics.

    For a world model it adds the `control/` metrics. Predicted videos and drawn images are saved in `run.dir`.

    It uses the checkpoint of `step` in `run.dir`, where 0 is `model.path` itself. By default that is the newest
    checkpoint if the folder holds a run that started from `model.path`, and otherwise 0.

        before = rlsys.evaluate("job.yaml", step=0)
        after = rlsys.evaluate("job.yaml")
        print(after["eval/reward"] - before["eval/reward"])
    """
    with _planned(config, objects, needs_ray=True, trains=False) as plan:
        from rlsys.training import run

        return run.evaluate(plan, step)


def export(
    run_dir: str | os.PathLike[str],
    destination: str | os.PathLike[str],
    *,
    step: int | None = None,
    merge: bool = False,
    precision: Literal["fp32", "bf16"] = "fp32",
) -> None:
    """Writes the checkpoint of `step`, by default the newest, as a new folder that `from_pretrained` loads.

    A LoRA run gives its adapter, or with `merge` a whole model. bf16 halves the files, and rounds small updates away.

        rlsys.export("runs/demo", "models/demo", step=40)
    """
    from rlsys.learner.export import export_model
    from rlsys.reporting.terminal import Terminal

    if precision not in ("fp32", "bf16"):
        raise InputError(f"precision: must be fp32 or bf16, not {precision!r}")
    folder = RunFolder.existing(run_dir)
    if Path(destination).exists():
        raise InputError(f"{destination} exists; export to a new folder")
    for parent in Path(destination).parents:
        if parent.is_file():
            raise InputError(f"{parent} is a file, so {destination} cannot be made")
    checkpoint = folder.checkpoints.open(step)
    config = load_saved(folder.config_file)
    folder.require_starting_model(config, model_fingerprints(config.model.folder(), "model.path"))
    export_model(config, checkpoint.path, Path(destination), merge=merge, precision=precision)
    Terminal().say(f"Step {checkpoint.step} is in {destination}")
    if config.algorithm.reference.beta:
        Terminal().say(
            f"A job that starts from there takes it as its reference too. With run.from={folder.path}, a new run keeps "
            "this one's reference and optimiser."
        )


def _loaded(source: ConfigSource, objects: Mapping[str, Any]) -> Config:
    if unknown := objects.keys() - _KEYS_OF_OBJECTS.keys():
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}; the objects are {', '.join(_KEYS_OF_OBJECTS)}")
    return load_with_objects(source, {_KEYS_OF_OBJECTS[name]: value for name, value in objects.items()})


@contextmanager
def _planned(source: ConfigSource, objects: Objects, *, needs_ray: bool, trains: bool = True) -> Iterator["Plan"]:
    """Loads the config, and yields its plan. Within the block, its secrets are hidden in all that is printed."""
    config = _loaded(source, objects)
    # An embedded Ray starts on other cores, while this one imports.
    start_ray = needs_ray and is_embedded(config.cluster.address)
    with (
        hiding_secrets(texts_to_hide(config)),
        config.origin.objects.in_use(),
        redirect_stdout(RedactedStream(sys.stdout)),
        redirect_stderr(RedactedStream(sys.stderr)),
        embedded_ray() if start_ray else nullcontext(),
    ):
        if needs_ray and config.run.mirror and not RunFolder(config.run.dir).record():
            _restore_from_mirror(config)
        if not trains and not RunFolder(config.run.dir).record():
            config.run.from_ = config.run.from_step = None  # no run starts here, so `model.path` is what is evaluated
        with importing():
            import_module("rlsys.training.run")
        from rlsys.training.plan import make_plan

        yield make_plan(config)


def _restore_from_mirror(config: Config) -> None:
    from rlsys.reporting.terminal import Terminal

    if step := Mirror(config.run).restore(RunFolder(config.run.dir)):
        Terminal().say(f"Step {step} has been copied from {config.run.mirror}. A new run needs another run.mirror.")
