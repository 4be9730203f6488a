"""Jobs on clusters that grow, with Ray's own autoscalers. Their nodes are processes on this machine."""

from contextlib import contextmanager

import pytest
import ray
from ray._private import ray_constants

from rlsys import InputError, RunError
from rlsys.cluster.autoscaler import request_nodes
from rlsys.cluster.connection import cluster_nodes, connect, grow_cluster
from rlsys.cluster.placement import place
from rlsys.reporting.progress import Wait
from tests import nodes

pytestmark = pytest.mark.ray
ROLES = ("learner", "rollout", "reference", "reward")
STORE = {"object_store_memory": 100 << 20}
# As in deploy/kuberay, all start from none.
NODE_TYPES = {
    "cpu": {"resources": {"CPU": 1, "cpu_node": 100, **STORE}, "max_workers": 1},
    "gpu": {"resources": {"CPU": 1, "GPU": 2, **STORE}, "max_workers": 1},
}


@pytest.fixture(autouse=True)
def driver_on_loopback(monkeypatch):
    monkeypatch.setattr(ray_constants, "ENABLE_RAY_CLUSTER", False)


@contextmanager
def joined(**options):
    with nodes.cluster(**options) as cluster, connect(cluster.address) as connection:
        yield connection


def gpus_after_growth(config):
    grow_cluster(config, ROLES, Wait(""))
    placements = place(config, ROLES, cluster_nodes())
    return ["colocated" if placement.colocated else placement.gpus for placement in placements.values()]


@pytest.mark.parametrize("version", [1, 2])
def test_a_job_gets_the_gpus_that_the_autoscaler_can_add(configure, version):
    with joined(node_types=NODE_TYPES, autoscaler=version) as connection:
        assert connection.grows and "GPU" not in ray.cluster_resources()
        # It would take three GPUs, and the cluster can have two.
        assert gpus_after_growth(configure("cluster.start_timeout=120")) == [1, 1, "colocated", 0]
        assert "cpu_node" not in ray.cluster_resources()

        pinned = configure("cluster={start_timeout: 120, reference: {resources: {cpu_node: 1}}}")
        assert gpus_after_growth(pinned) == [1, 1, 0, 0]
        assert ray.cluster_resources()["cpu_node"] == 100

        with pytest.raises(InputError, match=r"asks for 3 GPUs .* has 2"):
            gpus_after_growth(configure("cluster={start_timeout: 120, rollout: {workers: 3, gpus: 1}}"))
        with pytest.raises(RunError, match=r"cluster\.start_timeout: .* had not added nodes for 8 GPU"):
            request_nodes([{"GPU": 4}] * 2, timeout=0, wait=Wait(""))
        nodes.until(lambda: ray.available_resources().get("GPU") == 2, 30)  # nothing stays reserved


def test_a_fixed_cluster_whose_nodes_have_a_type_does_not_grow():
    with joined(env={"RAY_NODE_TYPE_NAME": "headgroup"}) as connection:  # as KubeRay sets it
        assert not connection.grows
