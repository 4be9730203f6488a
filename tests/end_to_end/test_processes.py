"""The command as a user runs it, each time with an embedded Ray of its own."""

import ipaddress
import json
import os
import re
import signal
import subprocess
import sys
import time
import urllib.request
import uuid
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import yaml

from tests import ledger, tiny
from tests.conftest import TASKS
from tests.end_to_end import read_log
from tests.nodes import actor_process

pytestmark = pytest.mark.ray
STEPS = 48


class Run:
    def __init__(self, job, run_dir, *overrides):
        self.folder, self.mark = run_dir, uuid.uuid4().hex
        self.output, self.guard_log = (job.with_name(f"{self.mark}.{kind}") for kind in ("out", "guard"))
        env = {"RUN_MARK": self.mark, "GUARD_LOG": self.guard_log, "PYTHONPATH": Path(__file__).with_name("guard")}
        command = [sys.executable, "-m", "rlsys", "train", job, f"run.dir={run_dir}", *overrides]
        with self.output.open("w") as out:
            self.driver = subprocess.Popen(
                command, env=os.environ | env, stdout=out, stderr=out, start_new_session=True
            )
        self.seen = set()

    def until(self, condition):
        while not condition():
            assert self.driver.poll() is None, self.output.read_text()
            time.sleep(0.002)
        self.seen |= set(psutil.Process(self.driver.pid).children(recursive=True))

    def until_step(self, step):
        self.until(lambda: any(int(n) >= step for n in re.findall(r"^step +(\d+)", self.output.read_text(), re.M)))

    def finish(self, patience=0):
        """The exit status, once it is clear that no process is left."""
        status, deadline = self.driver.wait(), time.monotonic() + patience
        while (left := self.left()) and time.monotonic() < deadline:
            time.sleep(0.2)
        assert not left
        assert "Traceback" not in self.output.read_text()
        return status

    def left(self):
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                ours = process in self.seen or process.environ().get("RUN_MARK") == self.mark
                found += [process] if ours and process.status() != psutil.STATUS_ZOMBIE else []
        return found


@pytest.fixture(scope="module")
def start(settings, tmp_path_factory):
    """Starts a job with stale batches in flight, a critic, several updates a batch and a reward that draws."""
    job = tmp_path_factory.mktemp("job") / "job.yaml"
    changes = {
        "run": {"steps": STEPS, "checkpoint_every": 4, "eval_every": 7},
        "data": settings["data"] | {"eval": settings["data"]["train"]},
        "rewards": [{"fn": f"{TASKS}:echo"}, {"fn": f"{TASKS}:noise", "weight": 0.1}],
        "algorithm": {"name": "ppo", "mini_batches": 2},
        "sync": {"interval": 2, "offset": 3},
    }
    job.write_text(yaml.safe_dump(settings | changes))
    runs = []
    yield lambda *args: runs.append(Run(job, *args)) or runs[-1]
    for run in runs:
        run.driver.kill()


@pytest.fixture(scope="module")
def unbroken(start, tmp_path_factory):
    run = start(tmp_path_factory.mktemp("unbroken"))
    run.until_step(2)
    run.driver.send_signal(signal.SIGSTOP)
    try:
        run.sockets = []
        for process in [psutil.Process(run.driver.pid), *run.seen]:
            with suppress(psutil.NoSuchProcess):
                run.sockets += process.net_connections("inet")
        address = re.search(r"http://127\.0\.0\.1:\d+", run.output.read_text())[0]
        run.dashboard = urllib.request.build_opener(urllib.request.ProxyHandler({})).open(address).read().decode()
    finally:
        run.driver.send_signal(signal.SIGCONT)
    assert run.finish() == 0
    return run


def test_the_embedded_ray_stays_on_loopback(unbroken):
    def is_loopback(address):
        return ipaddress.ip_address(address.ip.removeprefix("::ffff:")).is_loopback

    assert sum(socket.status == psutil.CONN_LISTEN for socket in unbroken.sockets) > 5
    assert [s for s in unbroken.sockets if not all(is_loopback(end) for end in (s.laddr, s.raddr) if end)] == []
    log = unbroken.guard_log.read_text()
    assert "dashboard.py" in log and "default_worker.py" in log
    assert "outside" not in log
    assert "Ray Dashboard" in unbroken.dashboard


def test_a_run_that_is_killed_and_stopped_ends_as_an_unbroken_one(start, unbroken, tmp_path):
    # kill -9 while a later checkpoint is being written.
    run = start(tmp_path)
    run.until_step(7)
    while not any(tmp_path.glob("checkpoints/.partial-step-*")):
        assert run.driver.poll() is None
    run.driver.kill()
    assert run.finish(patience=20) == -signal.SIGKILL

    # A terminal sends Ctrl-C to the whole process group, and `timeout` does so with SIGTERM.
    for number, step in ((signal.SIGINT, 13), (signal.SIGTERM, 21)):
        run = start(tmp_path, "run.checkpoint_every=0")
        run.until_step(step)
        os.killpg(run.driver.pid, number)
        assert run.finish() == 128 + number
        reached = read_log(tmp_path)[-1]["step"]
        assert f"Saved step {reached}." in run.output.read_text() and step <= reached < STEPS
        assert (tmp_path / f"checkpoints/step-{reached:06}").is_dir() and not (tmp_path / "model").exists()

    assert start(tmp_path).finish() == 0
    for log in ("metrics", "samples", "eval_samples"):
        assert read_log(tmp_path, log) == read_log(unbroken.folder, log)
    assert len({(folder / "model/model.safetensors").read_bytes() for folder in (tmp_path, unbroken.folder)}) == 1
    assert not list(tmp_path.rglob(".partial-*"))
    versions = {(sample["step"], sample["version"]) for sample in read_log(tmp_path, "samples")}
    assert versions == {(batch + 1, max(0, (batch - 3) // 2 * 2)) for batch in range(STEPS)}


@pytest.mark.parametrize("sync", [{"streaming": True, "offset": 2}, {"offset": 1}], ids=["streaming", "scheduled"])
def test_whatever_is_killed_each_episode_is_played_once_and_trained_once(settings, tmp_path, sync):
    steps, folder, job, hold = 16, tmp_path / "run", tmp_path / "job.yaml", tmp_path / "hold"
    rows = [{"id": row, "prompt": "e"} for row in range(4 * steps)]
    data = {
        "train": tiny.write_rows(tmp_path / "train.jsonl", rows),
        "eval": tiny.write_rows(tmp_path / "eval.jsonl", [{"id": "held out", "prompt": "f"}]),
    }
    changes = {
        "run": {"steps": steps, "checkpoint_every": 5, "eval_every": 6},
        "data": settings["data"] | data,
        "rewards": [],
        "env": {"agent": f"{ledger.__file__}:agent", "args": {"folder": str(tmp_path), "longest": 1}},
        "algorithm": {"reference": {"beta": 0}},
        "sync": sync,
    }
    job.write_text(yaml.safe_dump(settings | changes))
    trained_before = []

    def kill(step, actor=None):
        """Holds the agents meanwhile: one that has returned an instant before a kill is not in the journal yet."""
        run.until_step(step)
        hold.touch()
        time.sleep(1.5)
        trained_before.append(read_log(folder, "samples"))
        (actor_process(run.driver.pid, actor) if actor else run.driver).kill()
        if not actor:
            assert run.finish(patience=20) == -signal.SIGKILL
        hold.unlink()

    run = Run(job, folder)
    try:
        kill(1, "Rollout")
        kill(3, "Environment")
        kill(7, "Learner")
        kill(12)
        with (folder / "journal/driver.log").open("a") as log:
            log.write('1234abcd {"format_version": 1, "val')
        run = Run(job, folder)
        assert run.finish() == 0
    finally:
        run.driver.kill()
    samples = read_log(folder, "samples")
    assert sorted(sample["prompt_id"] for sample in samples) == sorted([*range(4 * steps)] * 4)
    assert ledger.logged([*samples, *read_log(folder, "eval_samples")]) == ledger.finished(tmp_path)
    assert all(before == samples[: len(before)] for before in trained_before)
    assert max(sample["step"] - 1 - sample["version"] for sample in samples) == sync["offset"]
    events = [event["event"] for event in read_log(folder, "events")]
    assert (events.count("restart"), events.count("damaged")) == (3, 1)
    assert json.loads((folder / "run.json").read_text())["exported_step"] == steps and not (folder / "journal").exists()
