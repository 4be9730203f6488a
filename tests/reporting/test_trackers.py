"""Real TensorBoard, MLflow and offline W&B: what they get, and that their failures are only events."""

import time
from contextlib import suppress

import psutil
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from rlsys import InputError
from rlsys.reporting import trackers as module
from rlsys.reporting.recorder import Recorder
from rlsys.reporting.terminal import Terminal
from rlsys.reporting.trackers import check_trackers, trackers
from rlsys.runs.folder import RunFolder
from tests.nodes import running_children, until

BOTH = "run={tensorboard: true, wandb: {mode: offline}}"


@pytest.fixture(autouse=True)
def run_dir(tmp_path, monkeypatch):
    for name in ("CONFIG", "CACHE", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / "home"))
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    (tmp_path / "run").mkdir()
    return tmp_path / "run"


class Events(list):
    def __call__(self, kind, message):
        assert kind == "tracker"
        self.append(message)


def send(tracks, step, reward=0.5):
    for track in tracks:
        track({"step": step, "reward/mean": reward, "grad_norm": None})


def in_tensorboard(run_dir):
    scalars = EventAccumulator(str(run_dir / "tensorboard")).Reload().Scalars("reward/mean")
    return [(scalar.step, scalar.value) for scalar in scalars]


def processes():
    """Those of this test's trackers, with all that they have started."""
    found = [child for child, command in running_children().items() if "tracker_process.py" in command]
    return found + [descendant for child in found for descendant in child.children(recursive=True)]


def test_trackers_get_the_metrics_and_no_secret(configure, run_dir):
    events = Events()
    with trackers(configure(BOTH, "rewards.0.args.api_key=not-for-wandb"), "now", events) as tracks:
        for step, reward in ((1, 0.5), (2, 0.0), (3, 0.0), (2, 0.25)):  # with a restart from a checkpoint
            send(tracks, step, reward)
    assert in_tensorboard(run_dir) == [(1, 0.5), (2, 0.25)] and not events
    stored = b"".join(file.read_bytes() for file in (run_dir / "wandb").rglob("*") if file.is_file())
    assert b"reward/mean" in stored and b"0.25" in stored and b"group_size" in stored and b"not-for-wandb" not in stored


def test_mlflow_gets_one_run_through_a_resume_and_no_secret(configure, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    monkeypatch.chdir(tmp_path)
    from mlflow import MlflowClient

    config = configure(
        "run.mlflow={experiment: demo, tags: {team: 7}}",
        "rewards.0.args.api_key=not-for-mlflow",
    )
    check_trackers(config)
    events = Events()
    for step in (1, 2):
        with trackers(config, "now", events) as (track,):
            track({"step": step, "reward/mean": step / 4, "eval/pass@4": 1, "grad_norm": None})
    client = MlflowClient(f"sqlite:///{tmp_path}/mlflow.db")
    (run,) = client.search_runs([client.get_experiment_by_name("demo").experiment_id])
    history = client.get_metric_history(run.info.run_id, "reward/mean")
    assert [(metric.step, metric.value) for metric in history] == [(1, 0.25), (2, 0.5)] and not events
    assert (run.info.status, run.info.run_name, run.data.tags["team"]) == ("FINISHED", "run", "7")
    assert run.data.metrics["eval/pass_at_4"] == 1 and run.data.params["rollout.group_size"] == "4"
    assert "not-for-mlflow" not in str(run.data.params)


def test_a_resume_replaces_the_steps_that_it_repeats(configure, run_dir):
    for rows in ([(1, 0.5), (2, 0.0), (3, 0.0)], [(2, 0.25)]):
        with trackers(configure("run.tensorboard=true"), "now", Events()) as tracks:
            for row in rows:
                send(tracks, *row)
        time.sleep(1 - time.time() % 1)  # TensorBoard orders its files by the second
    assert in_tensorboard(run_dir) == [(1, 0.5), (2, 0.25)]


def test_ray_job_stop_ends_only_wandb(configure, run_dir):
    events = Events()
    with trackers(configure(BOTH), "now", events) as tracks:
        send(tracks, 1)
        until(lambda: any(run_dir.rglob("*.wandb")) and any(run_dir.rglob("*tfevents*")))
        signalled = processes()
        (core,) = (process for process in signalled if process.name() == "wandb-core")
        for process in signalled:
            with suppress(psutil.NoSuchProcess):  # a helper of W&B's ends with its parent
                process.terminate()
        with suppress(psutil.NoSuchProcess):
            core.kill()  # as Ray does a little later
        send(tracks, 2)
    assert in_tensorboard(run_dir) == [(1, 0.5), (2, 0.5)]
    assert [event.split()[:2] for event in events] == [["run.wandb", "failed,"]] and not processes()


def test_a_failure_at_the_start_is_told_once_while_training_goes_on(configure, run_dir):
    (run_dir / "tensorboard").write_text("a file in the way")
    events = Events()
    with trackers(configure("run.tensorboard=true"), "now", events) as tracks:
        until(lambda: send(tracks, 1) or events)
        send(tracks, 2)
    assert len(events) == 1 and "FileExistsError" in events[0]


def test_a_process_that_cannot_start_is_an_event(configure, monkeypatch):
    monkeypatch.setattr(module.sys, "executable", "/no/such/python")
    events = Events()
    with trackers(configure("run.tensorboard=true"), "now", events) as tracks:
        send(tracks, 1)
    assert len(events) == 1 and "could not start" in events[0]


def test_a_tracker_that_hangs_holds_up_no_step(configure, monkeypatch):
    monkeypatch.setattr(module, "PATIENCE", 1)
    events = Events()
    with trackers(configure("run.tensorboard=true"), "now", events) as tracks:
        (process,) = until(processes)
        process.suspend()
        for step in range(5000):  # more than a pipe holds
            send(tracks, step)
    assert len(events) == 1 and "did not answer within 1 s" in events[0] and not process.is_running()


def test_a_client_that_hangs_is_told_during_the_run(configure, monkeypatch, tmp_path):
    (tmp_path / "wandb.py").write_text("import time\ndef init(**options): time.sleep(60)")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setattr(module, "PATIENCE", 1)
    events = Events()
    with trackers(configure("run.wandb.mode=offline"), "now", events) as tracks:
        until(lambda: send(tracks, 1) or events)
    assert len(events) == 1 and "did not answer within 1 s" in events[0]


def test_wrong_settings_are_refused_before_the_run(configure):
    check_trackers(configure("run.wandb={mode: offline, project: demo, tags: [a], settings: {silent: true}}"))
    for wrong in ("{projcet: demo}", "{mode: ofline}", "{project: a/b}", "{settings: {nothing: 1}}", "{settings: 1}"):
        with pytest.raises(InputError, match=r"run\.wandb: "):
            check_trackers(configure(f"run.wandb={wrong}"))


def test_a_row_reaches_the_log_and_the_trackers(configure, run_dir):
    sent = []
    folder = RunFolder(run_dir)
    Recorder(configure(), folder, Terminal(), [sent.append]).step({"step": 0})
    assert folder.logs.read("metrics.jsonl") == [{"step": 0}]
    assert sent == [{"step": 0}]
