"""A small lab's day on one head with 2 CPUs, as docs/sharing.md tells it."""

import json
import os
import re
import signal
import time
import zipfile

import pytest
import yaml

from rlsys.cli import main
from rlsys.runs.folder import RunFolder
from tests import nodes, tiny
from tests.browser import browser_page
from tests.end_to_end import read_log
from tests.nodes import until

pytestmark = pytest.mark.ray
REWARD = """
import time
from pathlib import Path

def gated(completions, answer, gate, trainer_state):
    while trainer_state.global_step >= 3 and Path(gate).exists():
        time.sleep(0.05)
    return [text.count(wanted) / 3 for text, wanted in zip(completions, answer)]
"""
NEEDS_A_LIBRARY = """
import lab_judge

def score(completions):
    return [lab_judge.SCORE] * len(completions)
"""


@pytest.fixture
def cluster():
    with nodes.cluster(head_cpus=2) as started:
        yield started
        for job in json.loads(started.get("/api/jobs/")):
            if job["status"] == "RUNNING" and job["driver_info"]:
                os.kill(int(job["driver_info"]["pid"]), signal.SIGKILL)


def write_wheel(folder):
    info = "lab_judge-1.dist-info"
    with zipfile.ZipFile(folder / "lab_judge-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("lab_judge.py", "SCORE = 0.625")
        wheel.writestr(f"{info}/METADATA", "Metadata-Version: 2.1\nName: lab-judge\nVersion: 1\n")
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr(f"{info}/RECORD", "")
    return wheel.filename


def test_jobs_queue_stall_stop_scale_fork_and_are_compared(cluster, model, tmp_path, capsys, monkeypatch):
    shared, laptop, gate = tmp_path / "shared", tmp_path / "laptop", tmp_path / "gate"
    laptop.mkdir()
    gate.touch()
    monkeypatch.chdir(laptop)
    monkeypatch.setenv("RAY_API_SERVER_ADDRESS", cluster.url)
    # The commands run in this process, to which the shared folder looks as it does on a laptop that lacks it.
    for method, nothing in {"record": None, "is_running": False, "require_empty": None}.items():

        def hidden(self, nothing=nothing, seen=getattr(RunFolder, method)):  # noqa: B008
            return nothing if self.path.is_relative_to(shared) else seen(self)

        monkeypatch.setattr(RunFolder, method, hidden)
    job = {
        "run": {"steps": 5},
        "model": {"path": str(model())},
        "data": {"train": tiny.write_rows(laptop / "rows.jsonl", tiny.task_rows()), "prompts_per_step": 2},
        "rewards": [{"fn": "reward.py:gated", "args": {"gate": str(gate)}}],
        "rollout": {"group_size": 4, "max_new_tokens": 6},
        "algorithm": {"name": "rec"},
        "cluster": {"learner": {"cpus": 0.9}, "rollout": {"cpus": 0.9}, "reward": {"workers": 1}},
    }
    (laptop / "job.yaml").write_text(yaml.safe_dump(job))
    (laptop / "reward.py").write_text(REWARD)
    (laptop / "judged.py").write_text(NEEDS_A_LIBRARY)
    (laptop / "requirements.txt").write_text(f"--no-index\n{write_wheel(laptop)}\n")

    def rlsys(*arguments, status=0):
        ended = main(list(map(str, arguments)))
        said = "".join(capsys.readouterr())
        assert ended == status, said
        return said

    def submit(folder, *arguments):
        said = rlsys("submit", "job.yaml", f"run.dir={shared / folder}", "--detach", *arguments)
        return re.search(r"Submitted the job (\S+)", said)[1]

    def status_until(pattern, *name):
        def shown():
            said = " ".join(rlsys("status", *name).split())
            assert "failed" not in said and "killed" not in said, said
            return re.search(pattern, said)

        return until(shown)

    def jobs():
        return {job["submission_id"]: job for job in json.loads(cluster.get("/api/jobs/"))}

    def actors():
        return {row["name"] for row in cluster.actors().values()}

    # Three jobs, of which the cluster holds one. The first stalls in its reward.
    assert "The cluster has no runs." in rlsys("status")
    first = submit("a", "--name", "Ada's $(run)", "run.steps=2000")
    assert f"another run is writing to {shared}/a: the job {first}" in rlsys(
        "submit", "job.yaml", f"run.dir={shared}/a", "--detach", status=2
    )
    status_until("learner 1", first)
    second = submit("b")
    status_until("b queued", shared / "b")
    third = submit("c", "rewards=[{fn: 'judged.py:score'}]", "--pip", "requirements.txt")
    status_until(
        r"c: waiting \d+ s for 1.8 CPU, and the cluster has 0.199 CPU free; in use by Ada's \$\(run\); behind b"
    )
    stall = r"step 4/2000: waiting \d+ s for reward 0, prompt row-\d+ \(the reward gated\)"
    status_until(rf"Ada's \$\(run\) stalled 3/2000 \S+ - .* learner 1, rollout 1, reward 1 {first} .* {stall}")
    slow = [row["message"] for row in read_log(shared / "a", "events") if row["event"] == "slow"][-1]
    assert re.fullmatch(stall, slow)
    assert actors() == {f"Ada's $(run): {role} 0" for role in ("learner", "rollout", "reward")}

    with browser_page(
        viewport={"width": 1500, "height": 900}, extra_http_headers={"Authorization": f"Bearer {cluster.token}"}
    ) as page:
        page.context.add_cookies([{"name": "ray-authentication-token", "value": cluster.token, "url": cluster.url}])
        page.goto(f"{cluster.url}/#/jobs")
        for name, submitted in {"Ada's $(run)": first, "b": second, "c": third}.items():
            assert page.get_by_role("row").filter(has_text=submitted).get_by_role("cell").nth(1).inner_text() == name
        page.get_by_role("link", name=jobs()[first]["job_id"]).click()
        page.get_by_label("Keyword").fill("slow")
        page.get_by_text(slow.partition(": ")[2]).wait_for()
        page.get_by_text("Task Table").click()
        page.get_by_role("combobox", name="State").first.fill("RUNNING")
        page.get_by_role("row").filter(has_text="step 4: RewardActor.score").filter(has_text="RUNNING").wait_for()
        page.goto(f"{cluster.url}/#/actors")
        page.get_by_role("cell", name="Ada's $(run): reward 0").wait_for()

    # The stalled job stops within its stated time, and loses no finished step. The next gets all that it needs.
    asked = time.time()
    assert re.search(r"stopped +3/2000", rlsys("stop", shared / "a"))
    assert jobs()[first]["status"] == "STOPPED" and jobs()[first]["end_time"] / 1000 - asked < 60
    assert [path.name for path in (shared / "a/checkpoints").iterdir()] == ["step-000003"]
    assert f"the job {first} is stopped" in rlsys("scale", first, "--reward", 2, status=2)
    status_until("b (running|stalled) 3/5 .* c queued")
    assert "asks for 3.6 CPUs" in rlsys("scale", second, "--rollout", 3, status=2)
    rlsys("scale", second, "--reward", 2)
    status_until("reward 2 ", "b")
    assert actors() == {f"b: {worker}" for worker in ("learner 0", "rollout 0", "reward 0", "reward 1")}
    assert "has no model/ yet" in rlsys("fetch", second, "b", "--model", status=2)
    gate.unlink()
    status_until("c finished 5/5 0.625", third)
    rlsys("fetch", second, "b", "--model")
    for file in ("metrics.jsonl", "model/model.safetensors", "model/tokenizer.json"):
        assert (laptop / "b" / file).read_bytes() == (shared / "b" / file).read_bytes()
    assert "reward/mean" in (laptop / "b/report.html").read_text()
    assert jobs().keys() == {first, second, third}

    # A change is refused before any job starts, and the way out leads to a sweep from the stopped run.
    refusal = rlsys("submit", "job.yaml", f"run.dir={shared}/a", "rollout.max_new_tokens=8", "--detach", status=2)
    assert "rollout.max_new_tokens was 6 and is now 8" in refusal and f"run.from={shared}/a" in refusal
    monkeypatch.undo()
    monkeypatch.chdir(laptop)
    sweep = (f"run={{dir: {shared}/sweep, from: {shared}/a}}", "cluster={learner: {cpus: auto}, rollout: {cpus: auto}}")
    log = rlsys("submit", "job.yaml", *sweep, "--sweep", "rollout.max_new_tokens=8,12", "--address", cluster.url)
    assert re.search(r"^rollout.max_new_tokens=12 \| step +5/5 ", log, re.M) and "behind sweep/" in log
    rlsys("fetch", shared / "sweep", "sweep", "--address", cluster.url)
    table = [line.split()[:3] for line in rlsys("report", "sweep").splitlines()[:3]]
    assert table[0][0] == "rollout.max_new_tokens" and sorted(table[1:]) == [["12", "1", "5"], ["8", "1", "5"]]
    assert [row["step"] for row in read_log(laptop / "sweep/rollout.max_new_tokens=8")] == [4, 5]
