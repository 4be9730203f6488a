"""The deployment files, against the schemas and linters that pip installs, Ray's launcher, and local processes."""

import json
import os
import re
import shlex
import signal
import subprocess
import sys
import tomllib
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import kubernetes_validate
import pytest
import ray
import yaml
from ray.autoscaler._private.auth_token import AUTH_TOKEN_REMOTE_PATH
from ray.autoscaler._private.command_runner import DockerCommandRunner
from ray.autoscaler.v2.instance_manager.config import AutoscalingConfig

ROOT = Path(__file__).parents[2]


def load(name):
    return yaml.safe_load((ROOT / name).read_text())


@pytest.mark.parametrize("name", ["cluster", "job"])
def test_kuberays_pods_are_valid_and_have_room_for_the_object_store(name):
    spec = load(f"deploy/kuberay/{name}.yaml")["spec"]
    spec = spec.get("rayClusterSpec", spec)
    assert spec["rayVersion"] == ray.__version__ and spec["authOptions"] == {"mode": "token"}
    assert spec["headGroupSpec"]["serviceType"] == "ClusterIP"
    kubernetes_validate.validate(claim := load("deploy/kuberay/storage.yaml"), "1.34", strict=True)
    for group in (spec["headGroupSpec"], *spec["workerGroupSpecs"]):
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "pod"}, **group["template"]}
        kubernetes_validate.validate(pod, "1.34", strict=True)
        (shared, shm), (container,) = pod["spec"]["volumes"], pod["spec"]["containers"]
        assert shared["persistentVolumeClaim"]["claimName"] == claim["metadata"]["name"]
        room, memory = shm["emptyDir"]["sizeLimit"], container["resources"]["limits"]["memory"]
        assert int(room.removesuffix("Gi")) > 0.3 * int(memory.removesuffix("Gi"))


def instructions(target):
    """The Dockerfile's instructions for a target, from those of the stages that it builds on."""
    text = re.sub(r"^#.*\n|\\\n", "", (ROOT / "docker/Dockerfile").read_text(), flags=re.MULTILINE)
    stage = re.search(rf"^FROM (\S+) AS {target}\n(.*?)(?=^FROM|\Z)", text, flags=re.MULTILINE | re.DOTALL)
    return instructions(stage[1]) + stage[2].splitlines() if stage else []


def image_environment(target):
    return [pair for line in instructions(target) if line.startswith("ENV ") for pair in shlex.split(line)[1:]]


@pytest.fixture
def launcher():
    """The launcher's file, with Ray's defaults filled in and checked against its schema."""
    return AutoscalingConfig(load("deploy/launcher.yaml"), skip_content_hash=True)


def test_the_launcher_keeps_the_dashboard_local_and_leaves_no_software_to_rays_defaults(launcher):
    assert "--dashboard-host=127.0.0.1" in launcher.get_head_start_ray_commands()[-1]
    assert launcher.get_head_setup_commands() == launcher.get_worker_setup_commands("gpu") == []
    assert any("pip install" in line and "boto3" in line for line in instructions("cpu"))
    assert all(launcher.get_cloud_node_config(name)["ImageId"] for name in launcher.get_node_type_configs())


@pytest.mark.parametrize(("node_type", "target"), [("head", "cpu"), ("cpu", "cpu"), ("gpu", "efa")])
def test_the_launcher_starts_containers_with_the_token_in_their_home_and_gpus_on_gpu_nodes(launcher, node_type, target):
    commands = []

    def record(ssh_arguments, **_):
        commands.append(command := ssh_arguments[-1])
        answers = {
            "command -v docker": "/usr/bin/docker",
            ".Config.Env": json.dumps(image_environment(target)),
            "/proc/meminfo": "MemAvailable: 16000000 kB",
        }
        return next((answer for question, answer in answers.items() if question in command), "").encode()

    runner = DockerCommandRunner(
        launcher.get_docker_config(node_type),
        log_prefix="",
        node_id="node",
        provider=SimpleNamespace(internal_ip=lambda _: "127.0.0.1"),
        auth_config=launcher.get_config("auth"),
        cluster_name="rlsys",
        process_runner=SimpleNamespace(check_call=record, check_output=record),
        use_internal_ip=True,
    )
    runner.run_init(as_head=node_type == "head", file_mounts={AUTH_TOKEN_REMOTE_PATH: "token"}, sync_run_yet=True)
    (started,) = [command for command in commands if "docker run" in command]
    assert ":/home/rlsys/.ray/auth_token " in started
    assert f" {target.upper()}_IMAGE bash" in started
    assert "--shm-size" in started and "--volume=/shared:/shared" in started
    for option in ("--gpus=all", "--device=/dev/infiniband", "--ulimit=memlock=-1:-1"):
        assert (option in started) == (node_type == "gpu")


@pytest.mark.parametrize("target", ["cpu", "cuda", "efa"])
def test_images_have_the_extras_that_a_config_can_ask_for_and_run_without_root(target):
    (installed,) = re.findall(r"pip install .*'\.\[(.*?)\]'", "\n".join(instructions(target)))
    extras = set(tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"])
    left_out = {"dev", "bench", "digits", "lpips", "reasoning-gym", "rlvr-world"} | (
        {"vllm"} if target == "cpu" else set()
    )
    assert set(installed.split(",")) == extras - left_out
    assert [line for line in instructions(target) if line.startswith("USER ")][-1] == "USER 1000"
    assert ("NVIDIA_VISIBLE_DEVICES=all" in image_environment(target)) == (target != "cpu")


# Takes the place of `rlsys train`: it stops by the real signal handling, and saves until it reads a line.
DRIVER = """
import sys, time
from rlsys.utils.signals import StopRequest

stop = StopRequest()
stop.training = True
with stop.listening():
    print(*sys.argv[1:], flush=True)
    while not stop():
        time.sleep(0.01)
    print("saving", flush=True)
    input()
"""


@pytest.fixture
def rayjob(tmp_path):
    """Starts job.yaml's entrypoint or hook as a process, in a pod of a given name."""
    spec = load("deploy/kuberay/job.yaml")["spec"]
    (container,) = spec["rayClusterSpec"]["headGroupSpec"]["template"]["spec"]["containers"]
    (tmp_path / "rlsys-job").symlink_to(ROOT / "docker/rlsys-job.sh")
    (tmp_path / "rlsys").write_text(f'#!/bin/sh\nexec {shlex.join([sys.executable, "-c", DRIVER])} "$@"\n')
    (tmp_path / "rlsys").chmod(0o755)
    environment = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    environment |= {item["name"]: item["value"].replace("/shared", str(tmp_path)) for item in container["env"]}

    with ExitStack() as stack:

        def start(command, pod):
            pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
            process = subprocess.Popen(command, env=environment | {"HOSTNAME": pod}, cwd=ROOT, text=True, **pipes)
            stack.enter_context(process)
            stack.callback(process.kill)
            return process

        yield SimpleNamespace(
            entrypoint=lambda pod: start(shlex.split(spec["entrypoint"]), pod),
            hook=lambda pod: start(container["lifecycle"]["preStop"]["exec"]["command"], pod),
        )


def assert_keeps_running(*processes):
    with pytest.raises(subprocess.TimeoutExpired):
        processes[0].wait(1.5)
    assert [process.poll() for process in processes] == [None] * len(processes)


def test_a_rayjobs_pods_and_its_next_attempt_wait_for_the_driver_to_save(rayjob, tmp_path):
    driver = rayjob.entrypoint("head")
    assert driver.stdout.readline() == f"train /shared/job.yaml run.dir={tmp_path}/runs/job\n"
    head_hook = rayjob.hook("head")
    worker_hook = rayjob.hook("worker")
    assert driver.stdout.readline() == "saving\n"
    next_driver = rayjob.entrypoint("next-head")
    assert next_driver.stderr.readline().startswith(f"Waiting for the driver at head {driver.pid}")
    assert_keeps_running(head_hook, worker_hook, driver)

    driver.communicate("saved\n", timeout=30)
    assert next_driver.stdout.readline().startswith("train ")
    assert [process.wait(30) for process in (driver, head_hook, worker_hook)] == [0, 0, 0]
    assert next_driver.poll() is None


def test_a_worker_that_is_evicted_alone_does_not_stop_the_driver(rayjob):
    driver = rayjob.entrypoint("head")
    driver.stdout.readline()
    assert_keeps_running(rayjob.hook("worker"), driver)
    driver.kill()
    assert driver.communicate() == ("", "")


def test_the_hook_ends_at_once_without_a_driver_and_spares_a_process_that_has_its_number(rayjob, tmp_path):
    assert rayjob.hook("head").wait(30) == 0
    (tmp_path / "runs").mkdir()
    with subprocess.Popen(["sleep", "60"]) as bystander:
        (tmp_path / "runs/job.driver").write_text(f"head {bystander.pid}\n")
        status = rayjob.hook("head").wait(30)
        bystander.kill()
    assert (status, bystander.returncode) == (0, -signal.SIGKILL)


def test_every_pod_of_a_rayjob_outlasts_the_time_that_ray_leaves_the_driver():
    spec = load("deploy/kuberay/job.yaml")["spec"]
    saving_seconds = int(yaml.safe_load(spec["runtimeEnvYAML"])["env_vars"]["RAY_JOB_STOP_WAIT_TIME_S"])
    groups = [spec["rayClusterSpec"]["headGroupSpec"], *spec["rayClusterSpec"]["workerGroupSpecs"]]
    pods = [group["template"]["spec"] for group in groups]
    for pod in pods:
        assert pod["terminationGracePeriodSeconds"] > saving_seconds
        assert all(pod["containers"][0][key] == pods[0]["containers"][0][key] for key in ("lifecycle", "env"))


@pytest.mark.parametrize(
    ("linter", "file"),
    [("shellcheck", "deploy/slurm.sh"), ("shellcheck", "docker/rlsys-job.sh"), ("hadolint", "docker/Dockerfile")],
)
def test_linters_pass(linter, file):
    done = subprocess.run([Path(sys.executable).with_name(linter), ROOT / file], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "")


def test_compose_publishes_only_to_localhost():
    ports = [port for service in load("docker/compose.yaml")["services"].values() for port in service.get("ports", ())]
    assert ports and all(port.startswith("127.0.0.1:") for port in ports)
