"""A Ray cluster of several nodes on this machine, on loopback, in a process of its own."""

import json
import os
import socket
import subprocess
import sys
import tempfile
import threading
import time
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from rlsys.cluster.local.embedded import ENVIRONMENT
from rlsys.cluster.local.head import contained

AUTH = {"RAY_AUTH_MODE": "token"}
# As RAY_TMPDIR, a folder that cannot be made.
NO_RAY = "/dev/null/a test that starts Ray needs pytest.mark.ray"


class Nodes:
    def __init__(self, process, folder, head_cpus):
        self._process = process
        self.folder = folder  # with Ray's files, and the temporary files and HOME of its jobs
        self.address, self.url, self.token, self.logs = self._ask("head", head_cpus)

    def add(self, name, **options):
        """The node has 100 of a resource of that name."""
        self._ask("add", name, options)

    def kill(self, name):
        self._ask("kill", name)

    def get(self, url):
        url = url if "://" in url else self.url + url
        request = urllib.request.Request(url, headers={"Authorization": f"Bearer {self.token}"})
        return urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=60).read().decode()

    def actors(self):
        """The dashboard's rows of rlsys's living actors, by name."""
        answer = json.loads(self.get("/api/v0/actors?detail=1&limit=1000"))["data"]["result"]["result"]
        return {row["repr_name"]: row for row in answer if row["state"] == "ALIVE" and row["repr_name"]}

    def metrics(self):
        """All that Prometheus would scrape."""
        targets = [target for group in json.loads(self.get("/api/prometheus/sd")) for target in group["targets"]]
        return "\n".join(self.get(f"http://{target}/metrics") for target in targets)

    def packages(self):
        """By name, what the head holds of uploads."""
        return self._ask("packages")

    def _ask(self, *request):
        print(json.dumps(request), file=self._process.stdin, flush=True)
        return json.loads(self._process.stdout.readline())


@contextmanager
def cluster(env=None, node_types=None, autoscaler=2, head_cpus=0):
    """With a head, and no other node yet.

    With `node_types`, as in a cluster launcher's file, that version of Ray's autoscaler adds such nodes.
    """
    assert os.environ.get("RAY_TMPDIR") != NO_RAY, NO_RAY
    # Cards that no machine has, for nodes that claim some.
    env = os.environ | ENVIRONMENT | AUTH | {"CUDA_VISIBLE_DEVICES": "90,91"} | (env or {})
    env |= {"RAY_metrics_report_interval_ms": "3000", "RAY_health_check_period_ms": "1000"}
    # The paths of Ray's sockets have a limit.
    with tempfile.TemporaryDirectory(prefix="ray", dir="/tmp") as short, socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))  # a head that `ray.init` did not start reports even that it will not report
        env["RAY_USAGE_STATS_REPORT_URL"] = f"http://127.0.0.1:{deaf.getsockname()[1]}"
        options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "cwd": short}
        env |= {"RAY_TMPDIR": short, "TMPDIR": short}
        if node_types:
            env |= _autoscaler_environment(node_types, autoscaler)
        process = subprocess.Popen([sys.executable, "-P", __file__], env=env, **options)
        try:
            yield Nodes(process, Path(short), head_cpus)
        finally:
            process.communicate()


def _autoscaler_environment(node_types, version):
    from ray.autoscaler._private.fake_multi_node.node_provider import FAKE_HEAD_NODE_ID, FAKE_HEAD_NODE_TYPE

    head = {FAKE_HEAD_NODE_TYPE: {"resources": {"CPU": 0}, "max_workers": 0}}
    return {
        "NODE_TYPES": json.dumps({name: {"node_config": {}} | spec for name, spec in (head | node_types).items()}),
        "RAY_enable_autoscaler_v2": str(int(version == 2)),
        "AUTOSCALER_UPDATE_INTERVAL_S": "1",
        "AUTOSCALER_METRIC_PORT": "0",
        "RAY_FAKE_CLUSTER": "1",
        "RAY_NODE_TYPE_NAME": FAKE_HEAD_NODE_TYPE,
        **dict.fromkeys(("RAY_CLOUD_INSTANCE_ID", "RAY_OVERRIDE_NODE_ID_FOR_TESTING"), FAKE_HEAD_NODE_ID),
    }


def _autoscaler_options():
    """Returns the head's options for an autoscaler whose nodes are processes on this machine."""
    if "NODE_TYPES" not in os.environ:
        return {}
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    # As an external provider, since Ray's wheel lacks the file with this one's defaults.
    module = "ray.autoscaler._private.fake_multi_node.node_provider.FakeMultiNodeProvider"
    provider = {"type": "external", "module": module, "gcs_address": f"127.0.0.1:{port}", "launch_multiple": True}
    provider |= dict.fromkeys(("use_node_id_as_ip", "disable_node_updaters", "disable_launch_config_check"), True)
    config = {
        "cluster_name": "tests",
        "provider": provider,
        "max_workers": 8,
        "upscaling_speed": 1,
        "idle_timeout_minutes": 10,
        "head_node_type": os.environ["RAY_NODE_TYPE_NAME"],
        "available_node_types": json.loads(os.environ["NODE_TYPES"]),
        **{name: {} for name in ("auth", "file_mounts")},
        **{name: [] for name in ("cluster_synced_files", "setup_commands", "initialization_commands")},
        **{f"{node}_{phase}_commands": [] for node in ("head", "worker") for phase in ("setup", "start_ray")},
    }
    (file := Path("autoscaler.json").absolute()).write_text(json.dumps(config))
    return {"autoscaling_config": str(file), "gcs_server_port": port}


def pretend_gpus(monkeypatch):
    """Lets a job that this process drives run on a node that claims GPUs. CPUs then do the work."""

    async def accept(launcher, worker):
        pass

    monkeypatch.setattr("rlsys.cluster.launching.Launcher.require_gpu", accept)


def actor_process(ancestor, role):
    """The one process of that role's actor, below the process with the id `ancestor`."""
    below = psutil.Process(ancestor).children(recursive=True)
    titles = {}
    for process in below:
        with suppress(psutil.NoSuchProcess):
            titles[process] = " ".join(process.cmdline())
    (found,) = (process for process, title in titles.items() if f"{role}Actor" in title)
    return found


def running_children():
    """This process's children, with their command lines. Those of earlier tests may end at any moment."""
    processes = psutil.process_iter(["ppid", "status", "cmdline"], ad_value=[])
    return {
        process: " ".join(process.info["cmdline"])
        for process in processes
        if process.info["ppid"] == os.getpid() and process.info["status"] != psutil.STATUS_ZOMBIE
    }


def has_ended(pid):
    """Whether a process is gone, or is a zombie that its parent has yet to reap."""
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def until(condition, seconds=500):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.25)
    return value


def _serve():
    from ray.cluster_utils import Cluster

    answers, nodes, small = os.fdopen(os.dup(1), "w"), {}, {"object_store_memory": 300 << 20, "num_gpus": 0}
    os.dup2(2, 1)
    ray = Cluster(shutdown_at_exit=False)
    for command, *arguments in map(json.loads, sys.stdin):
        answer = None
        if command == "head":
            head = ray.add_node(
                num_cpus=arguments[0], dashboard_host="127.0.0.1", dashboard_port=0, **small | _autoscaler_options()
            )
            token = os.environ.get("RAY_AUTH_TOKEN") or Path(os.environ["RAY_AUTH_TOKEN_PATH"]).read_text().strip()
            answer = ray.address, f"http://{head.webui_url}", token, head.get_logs_dir_path()
        elif command == "add":
            name, options = arguments
            # As on a machine of its own. In a shared folder, it would unpack an upload anew under a running driver.
            apart = {"dashboard_agent_listen_port": 0, "runtime_env_dir_name": f"runtime_resources_{name}"}
            nodes[name] = ray.add_node(**small | apart | {"num_cpus": 1, "resources": {name: 100}} | options)
        elif command == "packages":
            store = head.get_gcs_client()
            names = store.internal_kv_keys(b"gcs://", None)
            answer = {name.decode(): store.internal_kv_get(name, None).decode("latin-1") for name in names}
        else:
            ray.remove_node(nodes.pop(arguments[0]), allow_graceful=False)
        print(json.dumps(answer), file=answers, flush=True)


def _reap_orphans():
    """This process adopts them in place of init. `ray job stop` would wait for a job's zombie, such as W&B's."""
    while True:
        time.sleep(0.5)
        for child in psutil.Process().children():
            with suppress(psutil.NoSuchProcess, ChildProcessError):
                if child.status() == psutil.STATUS_ZOMBIE:
                    os.waitpid(child.pid, os.WNOHANG)


if __name__ == "__main__":
    threading.Thread(target=_reap_orphans, daemon=True).start()
    with contained():
        _serve()
    os._exit(0)
