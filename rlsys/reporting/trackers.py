"""Copies of the metrics for TensorBoard and Weights & Biases."""

import hashlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

from rlsys.config import Config
from rlsys.config.secrets import find_secrets, without_secrets
from rlsys.errors import InputError
from rlsys.extras import import_extra

Track = Callable[[Mapping[str, Any]], None]  # takes a row of metrics.jsonl


def check_trackers(config: Config) -> None:
    for name in ("tensorboard", "wandb"):
        if getattr(config.run, name):
            import_extra(name, name)


@contextmanager
def trackers(config: Config, started: str) -> Iterator[list[Track]]:
    """`started` tells this run from an earlier one in the same folder."""
    with ExitStack() as stack:
        wanted = [(_tensorboard, config.run.tensorboard), (_wandb, config.run.wandb)]
        yield [stack.enter_context(tracker(config, started)) for tracker, on in wanted if on]


@contextmanager
def _tensorboard(config: Config, _: str) -> Iterator[Track]:
    from torch.utils.tensorboard import SummaryWriter

    with ExitStack() as stack:
        writer, last = None, 0

        def track(row: Mapping[str, Any]) -> None:
            nonlocal writer, last
            if writer is None or row["step"] <= last:  # what a resume or a setback repeats is purged
                stack.close()
                folder = str(Path(config.run.dir, "tensorboard"))
                writer = stack.enter_context(SummaryWriter(folder, purge_step=row["step"], flush_secs=10))
            last = row["step"]
            for key, value in row.items():
                if key != "step" and value is not None:
                    writer.add_scalar(key, value, last)

        yield track


@contextmanager
def _wandb(config: Config, started: str) -> Iterator[Track]:
    wandb, folder = import_extra("wandb", "wandb"), Path(config.run.dir)
    options = {"name": folder.name, "dir": str(folder), "resume": "allow"}
    options |= {"id": hashlib.sha256(f"{folder}{started}".encode()).hexdigest()[:16]}
    # It would otherwise store the command line, on which there may be secrets.
    settings = {"x_disable_meta": True, "console": "off", **config.run.wandb.get("settings", {})}
    try:
        shown = without_secrets(asdict(config), find_secrets(config))
        run = wandb.init(**{**options, "config": shown, **config.run.wandb, "settings": settings})
    except Exception as error:
        raise InputError(f"run.wandb: {type(error).__name__}: {error}") from None
    with run:
        run.define_metric("*", step_metric="step")  # its own step could not go back
        yield lambda row: run.log({key: value for key, value in row.items() if value is not None})
