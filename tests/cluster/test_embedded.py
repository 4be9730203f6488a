import multiprocessing
import stat
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import ray

from rlsys import InputError, RunError
from rlsys.cluster.connection import connect
from rlsys.cluster.local.embedded import embedded_ray
from rlsys.cluster.local.tether import tethered
from rlsys.utils.signals import Stopped
from tests.nodes import has_ended, until


@pytest.mark.ray
def test_weights_that_need_a_larger_store_get_it_though_ray_has_been_started(monkeypatch, tmp_path):
    monkeypatch.setenv("RAY_TMPDIR", str(tmp_path))  # too long for a socket's path
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr("rlsys.cluster.connection._STORE_SHARE", 0)
    with embedded_ray() as embedded, connect(None, 200 << 20):
        assert ray.cluster_resources()["object_store_memory"] == 300 << 20
        assert list(tmp_path.glob("rlsys-*/ray/session_latest/logs/raylet.out"))
        assert stat.S_IMODE(embedded.folder.stat().st_mode) == 0o700
    assert not embedded.folder.is_symlink()
    assert [path.name for path in tmp_path.iterdir() if not path.name.startswith("torchinductor")] == []  # a cache


@pytest.fixture
def temporary(monkeypatch):
    """An empty temporary folder, short enough for Ray's sockets."""
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        monkeypatch.setenv("TMPDIR", folder)
        monkeypatch.delenv("RAY_TMPDIR", raising=False)
        monkeypatch.setattr(tempfile, "tempdir", folder)
        yield Path(folder)


@pytest.mark.ray
@pytest.mark.parametrize("end", [None, Stopped(15, "Saved."), InputError("bad row"), RunError("a worker died")])
def test_only_a_failure_leaves_temporary_files_and_those_are_rays_logs(temporary, capsys, end):
    (another_ray := temporary / "ray/session_1").mkdir(parents=True)
    with suppress(Stopped, InputError, RunError), embedded_ray() as embedded:
        until((embedded.folder / "ray/session_latest/logs/gcs_server.out").exists, 120)
        logs = (embedded.folder / "ray/session_latest/logs").resolve()
        (spilled := logs.with_name("ray_spilled_objects")).mkdir()
        (of_a_worker := embedded.folder / "rlsys-vllm-1").mkdir()
        if end:
            raise end
    failed = isinstance(end, RunError)
    assert set(temporary.iterdir()) == {another_ray.parent, *[embedded.folder] * failed}
    assert another_ray.exists() and not spilled.exists() and not of_a_worker.exists()
    assert (logs / "gcs_server.out").exists() == failed
    assert capsys.readouterr().err == f"Ray's logs are kept in {logs}\n" * failed


@pytest.mark.ray
def test_a_start_that_fails_gives_rays_reason():
    with embedded_ray() as embedded, pytest.raises(RunError, match=r"(?s)did not start.*object store memory"):
        embedded.restart(store_bytes=1)
        embedded.addresses()


@pytest.mark.ray
def test_a_fork_of_the_driver_does_not_keep_ray_alive():
    fork = multiprocessing.get_context("fork").Process(target=time.sleep, args=(300,), daemon=True)
    with embedded_ray():
        fork.start()
    assert fork.is_alive()
    fork.kill()
    fork.join()


@pytest.mark.ray
def test_a_start_that_is_given_up_leaves_no_process():
    before = set(psutil.Process().children(recursive=True))

    def started():
        return set(psutil.Process().children(recursive=True)) - before

    with embedded_ray():
        until(lambda: len(started()) > 3, 120)  # Ray's first, beside the head's process and the fork server
        processes = started()
    assert not psutil.wait_procs(processes, timeout=30)[1] and not started()


LATE_START = """
import subprocess
from unittest.mock import patch
from rlsys.cluster.local import head

def start_late(home, remove=head.shutil.rmtree, **options):
    remove(home, **options)
    print(subprocess.Popen(["sleep", "30"]).pid, flush=True)

# `patch` refuses a name that is gone. An assignment would not, and a real Ray would start, off loopback.
with patch.object(head, "_run_ray"), patch.object(head.shutil, "rmtree", start_late):
    head.main()
"""


def test_a_process_that_starts_after_the_heads_clean_up_ends_too(tmp_path):
    with (
        (tmp_path / "pid").open("w") as output,
        tethered([sys.executable, "-c", LATE_START, "0", "0", tmp_path], stdout=output),
    ):
        pass
    pid = int((tmp_path / "pid").read_text())
    until(lambda: has_ended(pid), 10)
