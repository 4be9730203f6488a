"""Jobs on a cluster of several nodes: submitted, watched, scaled and disturbed."""

import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import transformers
import yaml
from ray._private import ray_constants

import rlsys
from rlsys.cli import main
from rlsys.cluster import launching
from rlsys.cluster.actors import Site
from rlsys.cluster.monitor import Monitor
from rlsys.cluster.workers import Workers
from rlsys.config.secrets import FORWARDED, find_secrets
from rlsys.data.order import PromptOrder
from tests import nodes, tiny
from tests.conftest import TASKS
from tests.end_to_end import planted, read_log
from tests.nodes import AUTH, until

pytestmark = pytest.mark.ray
SECRET = planted.ENVIRONMENT["JUDGE_API_KEY"]
REWARD = """
import os, random, time
from pathlib import Path
from scoring import echo

def gated(completions, answer, gate, key):
    assert key == os.environ["JUDGE_API_KEY"] and os.environ["JUDGE_MODE"] == "strict"
    run = Path(gate).with_name("run")
    while Path(gate).exists() and (run / "metrics.jsonl").read_text().count("\\n") >= int(Path(gate).read_text()):
        time.sleep(0.02)
    return [score + 0.1 * random.random() for score in echo(completions, answer)]
"""


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    log = tmp_path_factory.mktemp("guard") / "log"
    paths = (Path(__file__).with_name("guard"), Path(rlsys.__file__).parents[1])  # the nodes run this copy of rlsys
    env = {"GUARD_LOG": str(log), "PYTHONPATH": os.pathsep.join(map(str, paths))}
    with nodes.cluster(env | {"WANDB_ERROR_REPORTING": "false"}) as started:
        started.add("steady")
        started.add("spot")
        yield started
    assert "dashboard.py" in log.read_text() and "outside" not in log.read_text()


@pytest.fixture(autouse=True)
def no_job_is_left(cluster):
    yield
    for job in json.loads(cluster.get("/api/jobs/")):
        if job["submission_id"] and job["status"] == "RUNNING":
            os.kill(int(job["driver_info"]["pid"]), signal.SIGKILL)


@pytest.fixture
def judge():
    with planted.judge() as server:
        yield server


class Finished(Exception):
    """A test has seen enough of a run."""


class Job:
    """Its files lie on the user's machine, and go once they are shipped. A gate holds it at a step."""

    def __init__(self, cluster, model, folder, *overrides):
        self.cluster, self.run, self.gate, self.overrides = cluster, folder / "run", folder / "gate", overrides
        (project := folder / "laptop").mkdir(parents=True)
        self.project, self.config = (
            project,
            {
                "run": {"dir": str(self.run), "checkpoint_every": 4},
                "model": {"path": str(model(intermediate_size=1024))},  # so that the weights live in a node's store
                "data": {"train": "rows.jsonl", "prompts_per_step": 4},
                "rewards": [
                    {"fn": "reward.py:gated", "args": {"gate": str(self.gate), "key": "${oc.env:JUDGE_API_KEY}"}}
                ],
                "rollout": {"group_size": 4, "max_new_tokens": 6},
                "optimizer": {"lr": 0.003},
                "cluster": {"reward": {"workers": 1}},
            },
        )

    def submit(self, *options, status=0):
        (self.project / "job.yaml").write_text(yaml.safe_dump(self.config))
        (self.project / "reward.py").write_text(REWARD)
        (self.project / "using.py").write_text(planted.FUNCTIONS)
        (self.project / "scoring.py").write_text(TASKS.read_text())
        tiny.write_rows(self.project / "rows.jsonl", tiny.task_rows())
        arguments = ("submit", self.project / "job.yaml", "--address", self.cluster.url, "--env", "JUDGE_MODE")
        said = command(*arguments, *self.overrides, *options, status=status)
        shutil.rmtree(self.project)  # with any bytecode
        self.project.mkdir()
        if "--detach" in options:
            self.id = re.search(r"ray job stop --address \S+ (\S+)", said)[1]
        return said

    def info(self):
        return json.loads(self.cluster.get(f"/api/jobs/{self.id}"))

    def allow(self, step):
        self.gate.with_suffix(".new").write_text(str(step))
        self.gate.with_suffix(".new").replace(self.gate)

    def until(self, condition):
        def met():
            assert self.info()["status"] in ("PENDING", "RUNNING"), self.log()
            return condition()

        return until(met)

    def reach(self, step, ahead=0):
        self.allow(step + ahead)
        self.until(lambda: (file := self.run / "metrics.jsonl").exists() and file.read_text().count("\n") >= step)

    def events(self, kind):
        return [row["message"] for row in read_log(self.run, "events") if row["event"] == kind]

    def finish(self):
        self.allow(10**6)
        until(lambda: self.info()["status"] not in ("PENDING", "RUNNING"))
        return self.info()["status"]

    def log(self):
        return json.loads(self.cluster.get(f"/api/jobs/{self.id}/logs"))["logs"]


def command(*arguments, status=0, program=("-m", "rlsys"), **env):
    env = os.environ | AUTH | planted.ENVIRONMENT | planted.FORWARDED | {"JUDGE_MODE": "strict"} | env
    done = subprocess.run([sys.executable, *program, *arguments], env=env, capture_output=True, text=True)
    assert done.returncode == status and "Traceback" not in done.stdout + done.stderr, done.stdout + done.stderr
    assert not planted.found_in((done.stdout + done.stderr).encode())
    return done.stdout + done.stderr


def ray_job(cluster, verb, *arguments, status=0):
    program = (Path(sys.executable).with_name("ray"), "job", verb, "--address", cluster.url)
    return command(*arguments, program=program, status=status)


def gauges(cluster):
    found = re.findall(r"^ray_rlsys_(\w+)\{(.*)\} (\S+)$", cluster.metrics(), re.M)
    return {(name, *re.findall(r'(?:role|phase)="(\w+)"', labels)): float(value) for name, labels, value in found}


def test_a_job_is_submitted_watched_scaled_and_stopped_and_leaks_no_secret(
    cluster, model, judge, tmp_path, monkeypatch
):
    job = Job(cluster, model, tmp_path, "run={steps: 1000, eval_every: 0}", "data.eval=" + str(tmp_path / "eval.jsonl"))
    tiny.write_rows(tmp_path / "eval.jsonl", [row | {"prompt": "hh" + row["prompt"]} for row in tiny.task_rows(2)])
    job.allow(1)
    for section, values in planted.settings(judge.server_port).items():
        job.config[section] = (
            job.config[section] + values if section == "rewards" else job.config.get(section, {}) | values
        )
    said = job.submit("--detach", "--env", "ONLY_FORWARDED", "cluster.rollout.resources.spot=1")
    for key, name in (("data.train", "rows.jsonl"), ("rewards.0.fn", "scoring.py")):
        assert f"Shipping {key}: {job.project / name}" in said
    job.reach(4)  # rows, with that of step 0
    actors = cluster.actors()
    roles = {
        f"{role} 0": f"{role.title()}Actor" for role in ("learner", "rollout", "reference", "reward", "environment")
    }
    assert {name: row["class_name"] for name, row in actors.items()} == roles
    assert any(name.startswith("spot_group") for name in actors["rollout 0"]["required_resources"])
    running = "/api/v0/tasks?filter_keys=state&filter_predicates=%3D&filter_values=RUNNING"
    job.until(lambda: "RewardActor.score" in cluster.get(running))

    seen = job.until(lambda: (found := gauges(cluster)).get(("step",)) == 3 and found)
    row = json.loads((job.run / "metrics.jsonl").read_text().splitlines()[3])
    assert (seen["reward",], seen["divergence",]) == pytest.approx((row["reward/mean"], row["reference/divergence"]))
    assert seen["phase_seconds", "learn"] == pytest.approx(row["time/learn"])
    assert seen["tokens_per_second",] == pytest.approx(16 * row["rollout/length"] / row["time/step"])
    panels = json.loads((Path(__file__).parents[2] / "deploy/grafana/rlsys.json").read_text())
    exported = dict(re.findall(r"^(ray_rlsys_\w+)\{(.*)\}", cluster.metrics(), re.M))
    targets = [target for panel in panels["panels"] for target in panel["targets"]]
    assert {name for target in targets for name in re.findall(r"ray_\w+", target["expr"])} == set(exported)
    for target in targets:
        labels = re.findall(r"(\w+)=~|\{\{(\w+)\}\}", target["expr"] + target["legendFormat"])
        assert all(f'{a or b}="' in exported[re.search(r"ray_\w+", target["expr"])[0]] for a, b in labels)

    # What Ray holds while a job runs: its package, the job's record, and the actors' runtime environments.
    shown = [cluster.get(f"/api/{path}") for path in ("jobs/", "v0/actors?detail=1", "v0/runtime_envs?detail=1")]
    assert not planted.found_in("".join([*cluster.packages().values(), *shown]).encode())
    assert [name for name in cluster.packages() if "_ray_pkg_" not in name] == []

    assert "another run is writing" in job.submit(status=2)
    assert "asks for 101 spot" in command("scale", job.run, "--rollout", "101", status=2)
    command("scale", job.run, "--rollout", "2", "--reference", "2", "--address", cluster.url)
    job.until(lambda: {gauges(cluster).get(("workers", role)) for role in ("rollout", "reference")} == {2})
    job.reach(10)
    added = {cluster.actors()[name]["actor_id"] for name in ("rollout 1", "reference 1")}

    def worked():
        tasks = json.loads(cluster.get("/api/v0/tasks?limit=5000"))["data"]["result"]["result"]
        return added <= {
            task["actor_id"] for task in tasks if task["func_or_class_name"].endswith((".end_unit", ".score"))
        }

    job.until(worked)
    job.allow(30)
    command("scale", job.run, "--rollout", "1", "--reference", "1")
    job.reach(30)
    job.until(lambda: set(cluster.actors()) == set(roles))

    ray_job(cluster, "stop", "--no-wait", job.id)
    assert job.finish() == "STOPPED"
    last, order = int(re.search(r"Saved step (\d+)", job.log())[1]), PromptOrder(12, 4, 0)
    trained = [(sample["step"], sample["prompt_id"]) for sample in read_log(job.run, "samples")[::4]]
    assert trained == [(batch + 1, f"row-{order.index(batch, slot)}") for batch in range(last) for slot in range(4)]
    assert not job.events("restart") and len(job.events("scale")) == 4
    assert "no job is running" in command("scale", job.run, "--rollout", "2", status=2)
    # The saved config finds the files that were shipped, and reads its secrets from the environment.
    for name, value in planted.ENVIRONMENT.items():
        monkeypatch.setenv(name, value)
    secrets = find_secrets(rlsys.load_config(job.config))
    address = f"cluster.address={cluster.address}"
    assert "resuming from step" in command("check", job.run / "config.yaml", address, **secrets)

    tools_run = train_with_a_failing_tool(cluster, job.config, tmp_path)
    assert "the shop refused <secret>" in (tools_run / "samples.jsonl").read_text()
    assert "sent <secret> and <secret>" in (job.run / "samples.jsonl").read_text()
    assert planted.TEMPLATE_ARGUMENT in (job.run / "config.yaml").read_text()
    assert len(judge.received) == 10  # all of the URLs and headers
    for run in (job.run, tools_run):
        assert list(run.glob("wandb/offline-*/*.wandb")) and list(run.glob("tensorboard/events.*"))
    assert planted.found_below(job.run, tools_run, cluster.folder) == {}


def train_with_a_failing_tool(cluster, config, folder):
    """One step of `rlsys train`, with tools in place of the config's environment. Returns the run folder."""
    (folder / "using.py").write_text(planted.FUNCTIONS)
    changes = {
        "run": config["run"] | {"dir": str(folder / "tools-run"), "steps": 1},
        "model": {"path": str(planted.write_calling_model(folder / "caller"))},
        "data": {"train": "eval.jsonl", "as_chat": True, "prompts_per_step": 2},
        "rewards": config["rewards"][1:],
        "env": {"tools": ["using.py:look_up"], "max_turns": 2},
        "rollout": {"group_size": 16, "max_new_tokens": 8},
        "algorithm": config["algorithm"] | {"reference": {"beta": 0}},
    }
    (folder / "tools.yaml").write_text(yaml.safe_dump(config | changes))
    env = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", FORWARDED: "DB_PASS"}  # stays on loopback; the tool reads this one
    env |= {f"WANDB_{name}_DIR": str(cluster.folder / "wandb") for name in ("CACHE", "CONFIG", "DATA")}
    env |= {"WANDB_ERROR_REPORTING": "false", "TMPDIR": str(cluster.folder)}
    command("train", folder / "tools.yaml", f"cluster.address={cluster.address}", **env)
    return folder / "tools-run"


def test_a_job_that_loses_each_role_and_a_node_ends_as_an_undisturbed_one(cluster, model, tmp_path):
    settings = (
        *("run.steps=30", "sync.offset=1", "cluster.hang_timeout=25"),
        "cluster.learner={workers: 2, resources: {spot: 1}}",
        "cluster={rollout: {resources: {spot: 1}}, reference: {resources: {steady: 1}}}",
    )
    job, calm = (Job(cluster, model, tmp_path / name, *settings) for name in ("disturbed", "calm"))
    job.allow(2)
    job.submit("--detach")
    job.reach(2)
    assert re.search(r"^step +30/30 ", calm.submit(), re.M)  # two jobs on one cluster
    job.until(lambda: len(cluster.actors()) == 5)

    blows = [(name, signal.SIGKILL) for name in ("rollout 0", "reference 0", "reward 0", "learner 1")]
    for number, (name, blow) in enumerate([*blows, ("reference 0", signal.SIGSTOP)], 1):
        pid = cluster.actors()[name]["pid"]
        job.reach(4 * number + 1, ahead=2)
        os.kill(pid, blow)
        job.reach(4 * number + 5)
        assert len(job.events("restart")) == number and job.events("restart")[-1].startswith(name)
    assert "did not return within 25 s (cluster.hang_timeout)" in job.events("restart")[-1]
    job.until(lambda: gauges(cluster).get(("restarts", "reference")) == 2)

    cluster.kill("spot")
    job.allow(30)
    job.until(lambda: any("1 spot, and the cluster has" in text for text in job.events("waiting")))
    assert '"spot"' in cluster.get("/api/cluster_status") and "{'CPU': 0.001, 'spot': 1.0}" in demands(cluster)
    cluster.add("spot")
    assert job.finish() == "SUCCEEDED", job.log()
    for log in ("metrics", "samples"):
        assert read_log(job.run, log) == read_log(calm.run, log)
    assert len({(own.run / "model/model.safetensors").read_bytes() for own in (job, calm)}) == 1
    assert not list(job.run.rglob(".partial-*"))


def demands(cluster):
    """As the autoscaler reports them."""
    return json.loads(cluster.get("/api/cluster_status?format=1"))["data"]["clusterStatus"]


def test_what_cannot_be_submitted_is_refused_at_once(cluster, model, tmp_path, capsys):
    job = Job(cluster, model, tmp_path)
    assert "run.dir: runs/mine is relative" in job.submit("run.dir=runs/mine", status=2)
    assert "data.train: no file /nowhere/rows.jsonl" in job.submit("data.train=/nowhere/rows.jsonl", status=2)
    quickstart = ("submit", "quickstart", f"run.dir={job.run}", "--address")
    assert "refused the token" in command(*quickstart, cluster.url, status=2, RAY_AUTH_TOKEN="0" * 64)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        for address in (f"http://me:{SECRET}@127.0.0.1:{closed.getsockname()[1]}", cluster.address):
            assert main([*quickstart, address]) == 2
            assert "no Ray job service answers at http://127.0.0.1" in (said := capsys.readouterr().err)
            assert SECRET not in said
    assert not job.run.exists()


def test_rays_own_submit_works_too(cluster, settings, tmp_path):
    (folder := tmp_path / "project").mkdir()
    (folder / "tasks.py").write_text(TASKS.read_text())
    plain = {"rewards": [{"fn": "tasks.py:echo"}], "algorithm": {"name": "rec"}, "run": {"steps": 2}}
    (folder / "job.yaml").write_text(yaml.safe_dump(settings | plain))
    train = ("--working-dir", folder, "--", Path(sys.executable).with_name("rlsys"), "train", "job.yaml")
    assert "a relative folder lies in Ray's copy" in ray_job(cluster, "submit", *train, status=1)
    ray_job(cluster, "submit", *train, f"run.dir={tmp_path}/run")
    assert len(read_log(tmp_path / "run")) == 2


@pytest.fixture
def gpu_node(cluster, monkeypatch):
    """Adds a node that claims two GPUs. Gives the override with which this process drives a job on the cluster."""
    monkeypatch.setattr(ray_constants, "ENABLE_RAY_CLUSTER", False)  # the driver stays on loopback
    cluster.add("gpus", num_gpus=2)
    yield f"cluster.address={cluster.address}"
    cluster.kill("gpus")

    def is_gone():
        listed = json.loads(cluster.get("/api/v0/nodes"))["data"]["result"]["result"]
        return not any(node["state"] == "ALIVE" and "GPU" in node["resources_total"] for node in listed)

    until(is_gone)  # or the next job would count its GPUs


def tasks_of_last_job(cluster):
    """Ray's records of the calls to actors, which workers report every second."""
    tasks = json.loads(cluster.get("/api/v0/tasks?detail=1&limit=10000"))["data"]["result"]["result"]
    last_job = max(job["job_id"] or "" for job in json.loads(cluster.get("/api/jobs/")))
    calls = [task for task in tasks if task["job_id"] == last_job and task["type"] == "ACTOR_TASK"]
    return [task | {"name": task["func_or_class_name"]} for task in calls]  # its name has the step too


@pytest.mark.parametrize("role", ["learner", "reward_model"])
def test_a_job_whose_gpus_torch_cannot_use_stops_before_it_loads_a_model(cluster, gpu_node, configure, tmp_path, role):
    judge = tiny.write_model(tmp_path / "judge")
    transformers.AutoModelForSequenceClassification.from_pretrained(judge, num_labels=1).save_pretrained(judge)
    others = [f"cluster.{other}.gpus=0" for other in ("learner", "rollout", "reward_model") if other != role]
    rewards = f"rewards=[{{fn: reward_model, model: {judge}}}]"
    with pytest.raises(rlsys.InputError, match=rf"cluster\.{role}\.gpus: .* cannot use: .*`rlsys doctor`"):
        rlsys.train(configure(gpu_node, rewards, "algorithm.reference.beta=0", *others))
    actor = {"learner": "LearnerActor", "reward_model": "RewardActor"}[role]

    def calls():
        tasks = tasks_of_last_job(cluster)
        checked = {task["actor_id"] for task in tasks if task["name"] == f"{actor}.require_gpu"}
        return {task["name"] for task in tasks if task["actor_id"] in checked}

    assert until(calls, 30) == {f"{actor}.enter", f"{actor}.require_gpu"}


def test_nothing_else_runs_on_a_gpu_while_a_rollout_worker_starts_there(cluster, gpu_node, configure, monkeypatch):
    """All roles have a fraction of one GPU, and one of two rollout workers is replaced while the job trains."""
    nodes.pretend_gpus(monkeypatch)
    step, ready, starts = Monitor.step, Monitor.ready, []

    def kill_after_step_1(self, row):
        step(self, row)
        if row["step"] == 1:
            os.kill(cluster.actors()["rollout 1"]["pid"], signal.SIGKILL)
        if starts.count(2) == 2:
            raise Finished

    def note_ready(self, role, workers, wanted):
        ready(self, role, workers, wanted)
        if role == "rollout":
            starts.append(workers)

    monkeypatch.setattr(Monitor, "step", kill_after_step_1)
    monkeypatch.setattr(Monitor, "ready", note_ready)
    fractions = "cluster={learner: {gpus: 0.4}, rollout: {workers: 2, gpus: 0.2}, reference: {gpus: 0.2}}"
    with pytest.raises(Finished):
        rlsys.train(configure(gpu_node, fractions, "run={steps: 100000, checkpoint_every: 0}"))

    on_gpu = [task for task in tasks_of_last_job(cluster) if task["start_time_ms"] and task["end_time_ms"]]
    on_gpu = [task for task in on_gpu if not re.search(r"^Reward|__ray|\.enter$", task["name"])]
    rollout_starts = [task for task in on_gpu if task["name"] == "RolloutActor.start"]
    assert len(rollout_starts) >= 2 and {"LearnerActor.start", "LearnerActor.train"} <= {
        task["name"] for task in on_gpu
    }
    for start in rollout_starts:
        # The driver notes a call's end, a moment after it has had the answer.
        began, ended = start["start_time_ms"] + 100, start["end_time_ms"] - 100
        meanwhile = [task["name"] for task in on_gpu if task["start_time_ms"] < ended and task["end_time_ms"] > began]
        assert meanwhile == ["RolloutActor.start"]


def test_colocated_roles_get_the_learners_gpus_and_pass_the_lease(cluster, gpu_node, configure, monkeypatch):
    nodes.pretend_gpus(monkeypatch)
    place, sleep, sites, slept = launching.Launcher.place, Workers._sleep, {}, []

    async def noted_place(self, worker):
        sites[worker.name] = await place(self, worker)
        return sites[worker.name]

    monkeypatch.setattr(launching.Launcher, "place", noted_place)
    monkeypatch.setattr(Workers, "_sleep", lambda self, role: slept.append(role) or sleep(self, role))
    result = rlsys.train(configure(gpu_node, "cluster={learner: {workers: 2}, rollout: {workers: 2}}", "run.steps=3"))
    learners = [sites["learner 0"], sites["learner 1"]]
    assert {Site(learners[0].node, gpu) for gpu in ("90", "91")} == set(learners)
    assert [sites[name] for name in ("rollout 0", "rollout 1", "reference 0")] == [*learners, learners[0]]
    assert slept[-9:] == ["learner", "rollout", "reference"] * 3
    assert all(row["policy/logprob_gap"] < 1e-4 and row["grad_norm"] for row in result.metrics)
