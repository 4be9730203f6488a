"""The program in which one tracker's client runs, so that its errors, hangs and exit hooks never reach training.

Its arguments are the tracker's name and the seconds that one call of the client may take. It reads lines of JSON:
the client's options, then rows of metrics.jsonl, and last the exit code to record for the run. If the client fails,
it prints the cause and exits with status 1. If the client hangs, SIGALRM ends it.
"""

import json
import os
import re
import signal
import sys
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import psutil


class TensorBoard:
    """Writes rows of metrics to a TensorBoard event file."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        from tensorboard.summary.writer.event_file_writer import EventFileWriter

        self._writer = EventFileWriter(options["dir"])
        self._last_step: int | None = None

    def log(self, row: Mapping[str, Any]) -> None:
        """Writes one row of metrics."""
        from tensorboard.compat.proto.event_pb2 import Event, SessionLog

        step = row["step"]
        if self._last_step is None or step <= self._last_step:
            # TensorBoard then purges what it has from this step on, which a resume or a restart repeats.
            self._writer.add_event(Event(step=step, session_log=SessionLog(status=SessionLog.START)))
        self._last_step = step
        event = Event(step=step, wall_time=time.time())
        for key, value in row.items():
            if key != "step":
                event.summary.value.add(tag=key, simple_value=value)
        self._writer.add_event(event)
        self._writer.flush()

    def finish(self, exit_code: int) -> None:
        """Closes the event file, which has no place for the exit code."""
        self._writer.close()


class WandB:
    """Sends rows of metrics to Weights & Biases. `options` are the arguments of `wandb.init`."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        import wandb

        self._run = wandb.init(**options)
        self._run.define_metric("*", step_metric="step")  # W&B's step could not go back

    def log(self, row: Mapping[str, Any]) -> None:
        """Sends one row of metrics."""
        self._run.log(dict(row))

    def finish(self, exit_code: int) -> None:
        """Ends the W&B run, as failed unless `exit_code` is 0."""
        self._run.finish(exit_code)


class MLflow:
    """Sends rows of metrics to MLflow. A resumed run goes on in the same run there."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        os.chdir(options["folder"])  # the user's, where a relative address starts
        from mlflow import MlflowClient
        from mlflow.entities import Param

        self._client = client = MlflowClient(options.get("tracking_uri"))
        experiment = client.get_experiment_by_name(name := str(options["experiment"]))
        experiment_id = experiment.experiment_id if experiment else client.create_experiment(name)
        if earlier := client.search_runs([experiment_id], f"tags.`rlsys.id` = '{options['id']}'"):
            self._run = earlier[0].info.run_id
            client.update_run(self._run, "RUNNING")
            return
        tags = {key: str(value) for key, value in options.get("tags", {}).items()} | {"rlsys.id": options["id"]}
        self._run = client.create_run(experiment_id, tags=tags, run_name=options["name"]).info.run_id
        settings = options["settings"].items()
        client.log_batch(self._run, params=[Param(self._key(key), str(value)[:500]) for key, value in settings])

    def log(self, row: Mapping[str, Any]) -> None:
        """Sends one row of metrics."""
        from mlflow.entities import Metric

        now = int(1000 * time.time())
        metrics = [Metric(self._key(key), value, now, row["step"]) for key, value in row.items() if key != "step"]
        self._client.log_batch(self._run, metrics)

    def finish(self, exit_code: int) -> None:
        """Ends the MLflow run, as failed unless `exit_code` is 0."""
        self._client.set_terminated(self._run, "FAILED" if exit_code else "FINISHED")

    @staticmethod
    def _key(name: str) -> str:
        """Returns a name in the characters that MLflow allows."""
        return re.sub(r"[^\w./ -]", "_", name.replace("@", "_at_").replace("[", ".").replace("]", ""))


def serve(name: str, timeout: int) -> None:
    """Passes the lines of standard input to the tracker `name`, and gives each call `timeout` seconds."""
    options = json.loads(sys.stdin.readline())
    signal.alarm(timeout)
    client: Any = {"tensorboard": TensorBoard, "wandb": WandB, "mlflow": MLflow}[name](options)
    while True:
        signal.alarm(0)  # a training step may take any time
        line = sys.stdin.readline()
        signal.alarm(timeout)
        message = json.loads(line) if line.endswith("\n") else 1  # a driver that was killed has failed
        if isinstance(message, int):
            client.finish(message)
            return
        client.log({key: value for key, value in message.items() if value is not None})


def _end_children() -> None:
    """Ends and collects W&B's own processes. `ray job stop` waits for every process of a job, even a zombie."""
    children = psutil.Process().children(recursive=True)
    for child in children:
        with suppress(psutil.NoSuchProcess):
            child.terminate()
    psutil.wait_procs(children, timeout=5)


if __name__ == "__main__":
    # `ray job stop` signals every process of a job, while the driver still has its last step to send.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    try:
        serve(sys.argv[1], int(sys.argv[2]))
    except Exception as error:
        print(f"{type(error).__name__}: {error}", flush=True)
        _end_children()
        os._exit(1)  # a failed client's exit hooks would only fail again, with a traceback
