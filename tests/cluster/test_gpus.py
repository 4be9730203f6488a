"""GPUs that torch cannot use, and GPUs that several workers share."""

import asyncio
from functools import partial

import pytest
import torch
from ray._private.accelerators import NvidiaGPUAcceleratorManager

import rlsys
from rlsys.cluster.connection import this_machine
from rlsys.cluster.gpu_sharing import GpuLocks
from rlsys.training import run as running
from rlsys.training.plan import make_plan
from rlsys.utils.signals import StopRequest

OLD_DRIVER = "The NVIDIA driver on your system is too old (found version 12040)"
ON_CPUS = [f"cluster.{role}.gpus=0" for role in ("learner", "rollout", "reference")]


@pytest.fixture
def old_driver(monkeypatch):
    """The driver lists two GPUs, and torch cannot start CUDA."""

    def init():
        raise RuntimeError(OLD_DRIVER)

    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(NvidiaGPUAcceleratorManager, "get_current_node_num_accelerators", lambda: 2)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "init", init)


@pytest.mark.parametrize("command", [running.check, partial(running.train, stop=StopRequest())], ids=["check", "train"])
def test_an_embedded_job_stops_before_it_writes_or_starts_anything(old_driver, configure, command):
    plan = make_plan(configure())
    with pytest.raises(rlsys.InputError, match=r"cluster\.\w+\.gpus: .*`rlsys doctor`.*`gpus: 0`") as refusal:
        command(plan)
    assert OLD_DRIVER in str(refusal.value)
    assert not running.RunFolder(plan.config.run.dir).path.exists()


def test_a_job_that_asks_for_no_gpu_needs_no_driver(old_driver, configure, capsys):
    running.check(make_plan(configure(*ON_CPUS)))
    assert "0 GPUs" in "".join(capsys.readouterr())


@pytest.mark.parametrize(("visible", "count"), [("", 0), ("-1", 0), ("1", 1), ("0,1,2", 2)])
def test_only_visible_gpus_count(old_driver, monkeypatch, visible, count):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert this_machine().gpus == count


def test_an_exclusive_hold_waits_only_for_its_gpus_and_is_not_overtaken():
    locks = GpuLocks()
    holding = set()

    async def hold(name, gpus, exclusive):
        async with locks.hold([("node", gpu) for gpu in gpus], exclusive=exclusive):
            holding.add(name)
            try:
                await asyncio.Event().wait()
            finally:
                holding.remove(name)

    async def holders():
        await asyncio.sleep(0.01)
        return holding

    async def play():
        requests = {
            "train": ("01", False),
            "score": ("0", False),
            "start": ("0", True),
            "second start": ("0", True),
            "generate": ("0", False),
            "start elsewhere": ("2", True),
        }
        tasks = {name: asyncio.create_task(hold(name, *request)) for name, request in requests.items()}
        assert await holders() == {"train", "score", "start elsewhere"}
        for ended, expected in [
            ("start elsewhere", {"train", "score"}),
            ("train", {"score"}),
            ("score", {"start"}),
            ("second start", {"start"}),  # given up while it waits
            ("start", {"generate"}),
        ]:
            tasks[ended].cancel()
            assert await holders() == expected

    asyncio.run(play())
