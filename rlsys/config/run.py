"""The `run` section."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from rlsys.config.options import option


@dataclass
class EarlyStopConfig:
    """`run.early_stop`: when the run finishes before `run.steps`."""

    metric: str | None = option(None, "The metric that decides, as `eval/reward`.", may_change=True)
    target: float | None = option(None, "Finish once the metric is this good.", may_change=True)
    patience: int | None = option(
        None, "Finish once this many of its values in a row have not beaten the best.", at_least=1, may_change=True
    )
    lower_is_better: bool | None = option(
        None, "null: for a loss, an error, a divergence, or a share of failures.", may_change=True
    )


@dataclass
class RunConfig:
    """`run`: the run's folder and length, and how often it evaluates, saves and logs."""

    dir: str = option("runs/default", "The run folder. The same command again resumes it.", may_change=True)
    name: str | None = option(
        None, "The run's name in Ray's dashboard and in `rlsys status`. null: that of its folder.", may_change=True
    )
    from_: str | None = option(
        None, "The folder of a run from whose checkpoint this new run goes on, with other settings.", may_change=True
    )
    from_step: int | None = option(None, "The step of that checkpoint. null: the newest.", at_least=1)
    steps: int = option(100, "Training steps. Each trains one batch.", at_least=1, may_change=True)
    seed: int = option(0, "Seeds the order of the prompts and all sampling.", at_least=0)
    eval_every: int = option(
        10, "Steps between evaluations; 0 evaluates only the first and the last.", at_least=0, may_change=True
    )
    checkpoint_every: int = option(
        10, "Steps between checkpoints; 0 saves only at the end or when stopped.", at_least=0, may_change=True
    )
    keep_checkpoints: int = option(
        2,
        "How many of the newest checkpoints are kept, beside those at which the run finished.",
        at_least=1,
        may_change=True,
    )
    mirror: str | None = option(
        None, "An fsspec address, as `s3://bucket/run`, that gets each checkpoint, to resume from.", may_change=True
    )
    mirror_options: dict[str, Any] = option(
        dict, "Arguments of its file system, such as `endpoint_url`.", may_change=True
    )
    keep_best: str | None = option(
        "auto",
        "The `eval/` metric whose best model is kept in `best/`. `auto`: `eval/reward`, or without a weighted "
        "reward `eval/loss`. null keeps none.",
        may_change=True,
    )
    export_precision: Literal["fp32", "bf16"] = option(
        "fp32", "The type of `model/` and `best/`. bf16 halves them, and rounds small updates away.", may_change=True
    )
    max_logged_samples: int = option(
        256, "Most rows written to each log of training samples or searches for a step.", at_least=0, may_change=True
    )
    print_every: int = option(1, "Steps between lines on the terminal.", at_least=1, may_change=True)
    tensorboard: bool = option(False, "Write the metrics for TensorBoard, into `tensorboard/`.", may_change=True)
    wandb: dict[str, Any] = option(
        dict, "Arguments of `wandb.init`, as `project: demo`, to log there.", may_change=True
    )
    mlflow: dict[str, Any] = option(
        dict, "`experiment`, and if wanted `tracking_uri` and `tags`, to log to MLflow.", may_change=True
    )
    early_stop: EarlyStopConfig = field(default_factory=EarlyStopConfig)

    @property
    def shown_name(self) -> str:
        """`name`, or else the name of the run's folder."""
        return self.name or Path(self.dir).name

    def due(self, step: int, every: int) -> bool:
        """Returns whether `step` is the last one, or a multiple of `every` where that is above 0."""
        return step == self.steps or (every > 0 and step % every == 0)

    def shows_examples(self, step: int) -> bool:
        """Returns whether `step` shows examples. The first and the last do, and up to ten between them."""
        return step == 1 or self.due(step, -(-self.steps // 10))
