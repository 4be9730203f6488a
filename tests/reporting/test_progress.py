"""What a job says while it waits, on a clock that the test sets, and what the commands make of a run's folder."""

import json
import re
from types import SimpleNamespace

import pytest

from rlsys.cli import main
from rlsys.reporting import progress as reporting
from rlsys.reporting.progress import Progress
from rlsys.reporting.terminal import Terminal, duration
from rlsys.runs.folder import RunFolder
from rlsys.runs.status import RunStatus
from rlsys.utils import signals
from rlsys.utils.signals import StopRequest
from tests.runs.test_folder import opened, save


@pytest.fixture
def job(configure, monkeypatch):
    """A job that has trained 33 steps of 2 s. `go(seconds)` lets time pass, a second at a time."""
    job = SimpleNamespace(now=0.0, events=[], stop=StopRequest(), config=configure("run.steps=2000"))
    for module in (reporting, signals):
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: job.now))
    job.progress = Progress(job.config.run, lambda *event: job.events.append(event), job.stop)
    job.status = lambda: RunStatus.of(RunFolder(job.config.run.dir))

    def go(seconds):
        for _ in range(seconds):
            job.now += 1
            job.progress.look()

    job.go = go
    job.stop.training = True
    with opened(job.config):
        for step in range(1, 34):
            with job.progress.phase("step", step):
                go(2)
            job.progress.step({"step": step, "reward/mean": 0.5, "time/step": 2})
        yield job


def test_a_step_that_takes_far_longer_than_usual_says_what_it_waits_for(job):
    with job.progress.phase("step", 34), job.progress.waiting_for("reward 0, prompt q17"):
        job.go(29)
        status = job.status()
        assert (status.state, status.step, status.seconds_left, status.detail) == ("running", 33, 2 * 1967, "")
        job.go(100)
        assert job.events == [("slow", f"step 34/2000: waiting {s} s for reward 0, prompt q17") for s in (30, 60, 120)]
        assert job.status().state == "stalled" and job.status().detail.endswith("s for reward 0, prompt q17")
    with job.progress.phase("step", 35):
        job.go(1)
        assert job.status().state == "running"
        job.go(30)
    assert job.events[-1][1].startswith("step 35/2000: waiting 30 s")  # one slow step has not become the usual


def test_a_stop_gives_up_only_what_is_stalled(job):
    job.progress.resume(33, [{"step": 30, "time/eval": 100}])
    with job.progress.phase("step", 34):
        job.go(500)
        assert job.progress.is_worth_waiting()
        job.stop.ask()
        job.go(9)
        assert job.progress.is_worth_waiting() and job.status().state == "stopping"
        job.go(1)
        assert not job.progress.is_worth_waiting()
    for phase, seconds in {"eval": 309, "step": 39}.items():
        with job.progress.phase(phase, 34):
            job.go(seconds)
            assert job.progress.is_worth_waiting()
            job.go(1)
            assert not job.progress.is_worth_waiting()
    with job.progress.phase("save", 34):
        job.go(1000)
        assert job.progress.is_worth_waiting()


def test_a_step_line_has_the_time_the_total_the_time_left_and_the_phases(capsys):
    terminal = Terminal()
    with terminal.progress(0, 2000):
        terminal.step({"step": 34, "grad_norm": 1.5, "time/step": 3.25, "time/rollout": 1, "time/learn": 2}, 6390)
    line = r"step 34/2000 \d\d:\d\d:\d\d grad norm 1.5 3.2 s \(rollout 1.0, learn 2.0\) 1 h 46 min left"
    assert re.fullmatch(line, " ".join(capsys.readouterr().out.split()))
    assert list(map(duration, (0.2, 59, 3600, 90061))) == ["0 s", "59 s", "1 h 0 min", "1 d 1 h"]


def test_status_tells_a_failure_from_a_kill(configure, capsys):
    config = configure('run.name="[red]mine"')

    def told():
        assert main(["status", config.run.dir]) == 0
        return " ".join(capsys.readouterr().out.split()).partition("folder ")[2]

    with opened(config), pytest.raises(OSError), Progress(config.run, print, StopRequest()):
        running = (RunFolder(config.run.dir).path / "status.json").read_text()
        assert told().startswith("[red]mine starting 0/100")
        raise OSError("the disk is \x1b[2Jfull\nand more")
    assert told().startswith("[red]mine failed") and told().endswith(r"[red]mine: the disk is \x1b[2Jfull")
    (RunFolder(config.run.dir).path / "status.json").write_text(running)
    assert told().startswith("[red]mine killed")
    assert main(["stop", config.run.dir]) == 2 and "no job is running" in capsys.readouterr().err
    assert main(["stop", f"{config.run.dir}/.."]) == 2 and "may be other people's" in capsys.readouterr().err


def test_fetch_overwrites_only_its_own_copy(configure, tmp_path, capsys):
    with opened(config := configure()):
        save(run := RunFolder(config.run.dir), 1)
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/metrics.jsonl").write_text("mine")
    for arguments, cause in [
        ([tmp_path / "mine"], "neither empty nor an earlier fetch"),
        ([run.path], "neither empty nor an earlier fetch"),
        ([tmp_path / "copy", "--model"], "has no model/ yet"),
    ]:
        assert main(["fetch", *map(str, [run.path, *arguments])]) == 2 and cause in capsys.readouterr().err
    assert not (tmp_path / "copy").exists() and (tmp_path / "mine/metrics.jsonl").read_text() == "mine"
    for step in (2, 3):
        save(run, step)
        assert main(["fetch", str(run.path), str(tmp_path / "copy")]) == 0
        assert json.loads((tmp_path / "copy/metrics.jsonl").read_text().splitlines()[-1])["step"] == step
        assert f"step {step}" in (tmp_path / "copy/report.html").read_text()
    run.best.mkdir()
    for step, options in ((2, ["--best"]), (3, [])):  # a model that the copy has is kept as its record says
        (run.best / "model.safetensors").write_text(str(step))
        run.mark_best("eval/reward", step, 1.0)
        assert main(["fetch", str(run.path), str(tmp_path / "copy"), *options]) == 0
        assert (tmp_path / "copy/best/model.safetensors").read_text() == str(step)
