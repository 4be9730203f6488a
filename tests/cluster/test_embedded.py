import multiprocessing
import time

import psutil
import pytest
import ray

from rlsys import RunError
from rlsys.cluster.connection import connect
from rlsys.cluster.embedded import embedded_ray
from tests.nodes import until


def test_weights_that_need_a_larger_store_get_it_though_ray_has_been_started(monkeypatch):
    monkeypatch.setattr("rlsys.cluster.connection._STORE_SHARE", 0)
    with embedded_ray(), connect(None, 200 << 20):
        assert ray.cluster_resources()["object_store_memory"] == 300 << 20


def test_a_start_that_fails_gives_rays_reason():
    with embedded_ray() as embedded, pytest.raises(RunError, match=r"(?s)did not start.*object store memory"):
        embedded.restart(store_bytes=1)
        embedded.addresses()


def test_a_fork_of_the_driver_does_not_keep_ray_alive():
    fork = multiprocessing.get_context("fork").Process(target=time.sleep, args=(300,), daemon=True)
    with embedded_ray():
        fork.start()
    assert fork.is_alive()
    fork.kill()
    fork.join()


def test_a_start_that_is_given_up_leaves_no_process():
    before = set(psutil.Process().children(recursive=True))

    def started():
        return set(psutil.Process().children(recursive=True)) - before

    with embedded_ray():
        until(lambda: len(started()) > 3, 120)  # Ray's first, beside the head's process and the fork server
        processes = started()
    assert not psutil.wait_procs(processes, timeout=30)[1] and not started()
