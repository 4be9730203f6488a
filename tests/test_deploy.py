"""The deployment files, against the schemas and linters that pip installs."""

import subprocess
import sys
from pathlib import Path

import kubernetes_validate
import pytest
import ray
import yaml
from ray.autoscaler._private.util import validate_config

ROOT = Path(__file__).parents[1]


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


def test_the_launchers_file_fits_rays_schema():
    config = load("deploy/launcher.yaml")
    validate_config(config | {"cluster_synced_files": []})  # which `ray up` fills in
    assert "--dashboard-host=127.0.0.1" in config["head_start_ray_commands"][-1]


@pytest.mark.parametrize(("linter", "file"), [("shellcheck", "deploy/slurm.sh"), ("hadolint", "docker/Dockerfile")])
def test_linters_pass(linter, file):
    done = subprocess.run([Path(sys.executable).with_name(linter), ROOT / file], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "")


def test_compose_publishes_only_to_localhost():
    ports = [port for service in load("docker/compose.yaml")["services"].values() for port in service.get("ports", ())]
    assert ports and all(port.startswith("127.0.0.1:") for port in ports)
