"""A head and two nodes that are separate hosts in all but their kernel. `make test-hosts` runs it, as root.

Each has a network namespace, an address, a host name and a /tmp of its own. They share the folders of the run and the
model, and the installed packages. This process has a namespace too, with the bridge and no route to anything else.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

import psutil
import pytest
import torch
import yaml
from safetensors.torch import load_file

from rlsys.data.order import PromptOrder
from tests import tiny
from tests.conftest import TASKS
from tests.end_to_end import read_log
from tests.nodes import until

pytestmark = pytest.mark.ray

ADDRESSES = {"head": "10.77.0.1", "alder": "10.77.0.2", "birch": "10.77.0.3"}
BIN = Path(sys.executable).parent
# As on Debian and Ubuntu, a host's own name stands for a loopback address.
_BOOT = """
set -e
hostname "$1"
printf '127.0.0.1 localhost\\n127.0.1.1 %s\\n' "$1" > "$2/hosts"
mount --bind "$2/hosts" /etc/hosts
mount --make-rprivate /
mount --bind "$2/tmp" /tmp
mount -t tmpfs tmpfs /dev/shm
mount -t tmpfs tmpfs "$3"
ip link set lo up
echo ready
exec cat
"""


def ip(*arguments):
    subprocess.run(["ip", *map(str, arguments)], check=True)


class Host:
    def __init__(self, name, pid):
        self.name = name
        self.pid = pid

    def command(self, *words):
        enter = ["nsenter", f"--target={self.pid}", "--net", "--uts", "--mount", "--pid", "--wd=/"]
        return [*enter, "env", "-i", *(f"{name}={value}" for name, value in ENVIRONMENT.items()), *map(str, words)]

    def run(self, *words):
        done = subprocess.run(self.command(*words), stdin=subprocess.DEVNULL, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def start_ray(self, *options):
        sizes = ["--object-store-memory=300000000", "--num-gpus=0", "--disable-usage-stats"]
        command = self.command("ray", "start", f"--node-ip-address={ADDRESSES[self.name]}", *sizes, *options)
        subprocess.run(command, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL, check=True)

    def set_link(self, state):
        ip("link", "set", f"to-{self.name}", state)


ENVIRONMENT = {
    "PATH": f"{BIN}:{os.defpath}:/usr/sbin:/sbin",
    "HOME": "/tmp/home",
    "HF_HUB_OFFLINE": "1",
    "PYTHONUNBUFFERED": "1",
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": "a-token-for-the-three-hosts",
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9",
    "RAY_health_check_period_ms": "1000",
    "RAY_health_check_timeout_ms": "3000",
}


@contextmanager
def host(name, private, hidden):
    """All its processes end with the first, which is the init of its namespace. It does not see `hidden`."""
    (private / "tmp/home").mkdir(parents=True)
    (private / "tmp/home/ray_bootstrap_config.yaml").write_text("{}")  # so that Ray asks no cloud which it is
    namespaces = ["unshare", "--net", "--uts", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"]
    command = [*namespaces, "sh", "-c", _BOOT, "boot", name, private, hidden]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout.readline() == "ready\n"
        started = Host(name, psutil.Process(process.pid).children()[0].pid)
        ip("link", "add", f"to-{name}", "type", "veth", "peer", "name", "eth0", "netns", started.pid)
        ip("link", "set", f"to-{name}", "master", "switch", "up")
        started.run("ip", "address", "add", f"{ADDRESSES[name]}/24", "dev", "eth0")
        started.run("ip", "link", "set", "eth0", "up")
        yield started


@pytest.fixture
def root():
    """A folder outside /tmp, with `shared` and a private folder for each host."""
    assert set(psutil.net_if_addrs()) <= {"lo"}, "run this in a network namespace of its own: make test-hosts"
    folder = Path(tempfile.mkdtemp(dir="/var/tmp"))
    (folder / "shared").mkdir()
    yield folder
    shutil.rmtree(folder)


@pytest.fixture
def hosts(root):
    ip("link", "add", "switch", "up", "type", "bridge")
    with ExitStack() as stack:
        yield {name: stack.enter_context(host(name, root / "private" / name, root / "private")) for name in ADDRESSES}


def test_two_ranks_on_two_hosts_finish_after_one_host_has_been_cut_off(root, hosts):
    head, alder, birch = hosts.values()
    head.start_ray("--head", "--num-cpus=0")
    for node in (alder, birch):
        node.start_ray(f"--address={ADDRESSES['head']}:6379", "--num-cpus=2", '--resources={"seat": 1}')
    assert [node.run("hostname") for node in hosts.values()] == [f"{name}\n" for name in hosts]

    # The data and the reward are on the head alone. A model is never shipped.
    work = root / "private/head/tmp/work"
    work.mkdir()
    model = tiny.write_model(root / "shared/model")
    tiny.write_rows(work / "rows.jsonl", tiny.task_rows())
    shutil.copy(TASKS, work / "tasks.py")
    steps = 40
    run = root / "shared/run"
    job = {
        "run": {"dir": str(run), "steps": steps, "checkpoint_every": 4},
        "model": {"path": str(model)},
        "data": {"train": "rows.jsonl", "prompts_per_step": 4},
        "rewards": [{"fn": "tasks.py:echo"}],
        "rollout": {"group_size": 4, "max_new_tokens": 6},
        "optimizer": {"lr": 0.01, "eps": 1e-3},
        "cluster": {"learner": {"workers": 2, "zero_stage": 3, "resources": {"seat": 1}}, "reward": {"workers": 1}},
    }
    (work / "job.yaml").write_text(yaml.safe_dump(job))

    def events():
        return read_log(run, "events") if (run / "events.jsonl").exists() else []

    with (root / "log").open("w") as log:
        submitted = subprocess.Popen(head.command("rlsys", "submit", "/tmp/work/job.yaml"), stdout=log, stderr=log)
    until(lambda: (run / "checkpoints/step-000008").exists() or submitted.poll() is not None)
    assert submitted.poll() is None, (root / "log").read_text()
    birch.set_link("down")
    until(lambda: any("learner" in event["message"] and event["event"] == "restart" for event in events()), 180)

    # Ray never takes back a node that it has given up, so that host joins anew.
    birch.set_link("up")
    until(lambda: "raylet" not in birch.run("ps", "-e", "-o", "stat,comm").replace("Z    raylet", ""), 180)
    birch.start_ray(f"--address={ADDRESSES['head']}:6379", "--num-cpus=2", '--resources={"seat": 1}')
    assert submitted.wait(600) == 0, (root / "log").read_text()

    order = PromptOrder(12, 4, 0)
    expected = [(batch + 1, f"row-{order.index(batch, slot)}") for batch in range(steps) for slot in range(4)]
    assert [(sample["step"], sample["prompt_id"]) for sample in read_log(run, "samples")[::4]] == expected

    # The same job, undisturbed, ends with the same weights.
    calm = root / "shared/calm"
    head.run("rlsys", "submit", "/tmp/work/job.yaml", f"run.dir={calm}")
    torch.testing.assert_close(
        *(load_file(folder / "model/model.safetensors") for folder in (run, calm)), rtol=0, atol=0
    )
    print(json.dumps([event for event in events() if event["event"] != "note"], indent=1))
