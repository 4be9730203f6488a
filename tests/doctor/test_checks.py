"""Each check of `rlsys doctor` on a planted fault, without Ray."""

import os
import shutil
import socket
import sys
from collections import namedtuple
from contextlib import closing, nullcontext
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from packaging.requirements import Requirement

from rlsys.cli import main
from rlsys.cluster import connection, inspection
from rlsys.doctor import job, kernels, machine
from rlsys.doctor.checks import Check, CheckProcess, Result, attempt
from rlsys.doctor.examination import Examination
from rlsys.model import head, packed_linears
from rlsys.model.tree import attention
from rlsys.model.tree import blockwise_attention as tree_attention
from rlsys.model.tree.cpu_attention import CpuTreeAttention
from rlsys.rollout.engines.torch.cached_decoder import CachedDecoder
from rlsys.rollout.engines.torch.slot_attention import SlotAttention


def outcome(function, *arguments):
    return attempt("check", "the general remedy", partial(function, *arguments))


def assert_fails(result, cause, remedy="the general remedy"):
    assert result.status == "FAIL" and cause in result.finding and remedy in result.remedy, result


@pytest.fixture
def program(tmp_path, monkeypatch):
    """Writes a shell script into the only folder on PATH."""
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CC", raising=False)

    def write(name, script):
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)

    return write


@pytest.fixture(scope="module")
def tiny_model(tmp_path_factory):
    return job.write_model(tmp_path_factory.mktemp("model"))


def test_a_crash_and_a_hang_hide_no_later_check(tmp_path):
    (script := tmp_path / "hangs.py").write_text("import time\ntime.sleep(600)\n")
    with closing(CheckProcess(timeout=200)) as process:
        assert_fails(process.run(Check("crash", "os:abort", "mend it")), "died: Abort", "mend it")
        hung_process = process.run(Check("pid", "os:getpid", "")).finding
        process._timeout = 1
        hang = process.run(Check("hang", "runpy:run_path", "wait", {"path_name": str(script)}))
        process._timeout = 200
        assert_fails(hang, "did not end within 1 s", "wait")
        assert 'hangs.py", line 2' in hang.trace.splitlines()[-1]
        assert_fails(process.run(Check("import", "no_such_library:f", "install it")), "no_such_library", "install it")
        assert process.run(Check("pid", "os:getpid", "")).finding not in (hung_process, os.getpid())
    with pytest.raises(ProcessLookupError):
        os.kill(hung_process, 0)


def test_a_failure_holds_no_secret(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_planted_value")

    def leak():
        raise OSError(f"{os.environ['HF_TOKEN']} at http://me:{'pass' + 'word1'}@127.0.0.1/")

    result = outcome(leak)
    assert_fails(result, "OSError: <secret> at http://<secret>@127.0.0.1/")
    assert "in leak" in result.trace and "hf_planted" not in result.trace and "password1" not in result.trace


def test_versions():
    versions = machine.installed_versions(machine.requirements())
    assert f"torch {torch.__version__}" in str(machine.check_versions(versions, machine.requirements()))
    needs = map(Requirement, ["torch<1", "numpy>=1", "absent>=2", "optional; extra == 'vllm'"])
    result = outcome(machine.check_versions, versions, list(needs))
    assert_fails(result, f"absent is not installed; torch {torch.__version__} is outside <1", "pip")
    assert result.remedy == "pip install 'absent>=2' 'torch<1'"


def test_a_shipped_copy_knows_its_requirements(tmp_path, monkeypatch):
    needs = machine.requirements()
    assert {"torch", "vllm", "peft"} <= {need.name for need in needs} and "pytest" not in str(needs)
    machine.write_requirements(tmp_path)
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    assert machine.requirements() == needs


def test_versions_between_nodes():
    nodes = {"head": {"torch": "2.13.0+cpu"}, "a": {"torch": "2.13.0+cu130", "vllm": "0.32.0"}}
    assert outcome(machine.check_same_versions, nodes).status == "pass"
    result = outcome(machine.check_same_versions, nodes | {"b": {"torch": "2.14.0", "vllm": "0.32.0"}})
    assert (result.status, result.finding) == ("FAIL", "torch is 2.13.0 on head, a and 2.14.0 on b")


@pytest.mark.parametrize(
    ("script", "cuda", "cause", "remedy"),
    [
        ("echo NVIDIA H100, 550.54", "13.0", "too old for CUDA 13", "580 or later, or install a build of torch for"),
        ("echo Tesla T4, 470.82", None, "too old for CUDA 12", "525 or later, and install a CUDA build"),
        ("echo NVIDIA H100, 580.65", None, "built without CUDA", "CUDA build of torch"),
        ("echo Driver/library version mismatch; exit 18", "13.0", "version mismatch", "the general remedy"),
        (None, "13.0", "Ray offers 1 GPUs here, and torch can use 0", "--gpus all"),
    ],
)
def test_a_gpu_that_torch_cannot_use(program, monkeypatch, script, cuda, cause, remedy):
    if script:
        program("nvidia-smi", script)
    monkeypatch.setattr(torch.version, "cuda", cuda)
    assert_fails(outcome(machine.check_driver, 1), cause, remedy)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has /dev/shm")
@pytest.mark.parametrize(
    ("total", "free", "store", "remedy"),
    [(64e6, 64e6, 0, "--shm-size=2g"), (4e9, 4e9, 7.2e9, "--shm-size=8g"), (8e9, 1e6, 7.2e9, "Delete")],
)
def test_small_shared_memory(monkeypatch, total, free, store, remedy):
    usage = namedtuple("usage", "total used free")(total, total - free, free)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    assert_fails(outcome(machine.check_shared_memory, store), f"/dev/shm has {total / 1e9:.2f} GB", remedy)


def test_a_folder_that_the_node_does_not_share(tmp_path):
    assert_fails(outcome(machine.check_folder, tmp_path), "does not see", f"same storage at {tmp_path.parent}")
    (tmp_path / machine.MARKER).touch()
    assert outcome(machine.check_folder, tmp_path).status == "pass"
    assert [path.name for path in tmp_path.iterdir()] == [machine.MARKER]


def test_only_a_gpu_needs_a_compiler(program):
    assert outcome(machine.check_compiler, 0).status == "skip"
    assert_fails(outcome(machine.check_compiler, 1), "no gcc or clang")
    program("gcc", "echo 'Python.h: No such file' >&2; exit 1")
    assert_fails(outcome(machine.check_compiler, 1), "Python.h: No such file")


def test_a_collective_on_a_wrong_interface(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "absent0")
    arguments = {"backend": "gloo", "file": tmp_path / "file", "rank": 0, "ranks": 1}
    # In another process, since this one may have a process group.
    with closing(CheckProcess(timeout=200)) as process:
        result = process.run(Check("gloo", "rlsys.doctor.machine:check_collective", "name it", arguments))
    assert_fails(result, "absent0", "name it")


def slightly_wrong(function):
    def wrong(*arguments, **options):
        output = function(*arguments, **options)
        return (output[0] * 1.02, *output[1:]) if isinstance(output, tuple) else output * 1.02

    return wrong


@pytest.mark.parametrize(
    ("kernel", "owner", "name", "cause"),
    [
        ("attention", tree_attention, "_FLASH_BACKWARD", "the gradient of model."),
        ("attention", attention, "_FLASH", "differ"),
        ("head", head, "linear", "the loss"),
        ("decoders", CachedDecoder, "attend", "log-probabilities of sampling"),
    ],
)
def test_a_kernel_with_wrong_numbers(monkeypatch, kernel, owner, name, cause):
    monkeypatch.setitem(head.CHUNK_ELEMENTS, "cpu", 1 << 18)
    monkeypatch.setattr(owner, name, slightly_wrong(getattr(owner, name)))
    assert_fails(outcome(kernels.check_on_tiny_model, kernel, False), cause)


@pytest.mark.parametrize(
    ("owner", "name", "cause"),
    [
        (CpuTreeAttention, "attend", "log-probabilities: the relative error"),
        (SlotAttention, "attend", "log-probabilities of sampling"),
        (packed_linears._Panels, "multiply", "log-probabilities of sampling"),
    ],
)
def test_a_cpp_kernel_with_wrong_numbers(monkeypatch, owner, name, cause):
    monkeypatch.setattr(owner, name, slightly_wrong(getattr(owner, name)))
    assert_fails(outcome(kernels.check_cpu_kernels), cause)


def test_right_kernels_pass_in_bf16(tiny_model, monkeypatch):
    monkeypatch.setitem(head.CHUNK_ELEMENTS, "cpu", 1 << 18)
    assert "within" in kernels.check_tree_attention(tiny_model, "bf16")
    assert "within" in kernels.check_decoders(tiny_model, "bf16")
    assert "within" in kernels.check_head("bf16")


@pytest.mark.parametrize(("gap", "cause"), [(0.0, "the learner's log-probabilities"), (0.2, "the engine's")])
def test_a_job_with_wrong_numbers(tiny_model, gap, cause):
    metrics = [{"step": 1, "policy/logprob": -1.0, "grad_norm": 1.0, "policy/logprob_gap": gap}]
    samples = [{"step": 1, "prompt_id": "q", "completion": "abcdefgh", "advantage": 0.5}]
    assert_fails(outcome(job.check_steps, tiny_model, metrics, samples, 1e-3), cause)


@pytest.mark.parametrize(
    ("gpus", "failures", "reason"),
    [
        (1, {"b": "gpu driver"}, "gpu driver has failed on b"),
        (1, {"a": "gpu driver", "b": "gpu driver"}, "gpu driver has failed on a"),
        (0, {"b": "shared folder"}, "shared folder has failed on b"),
        (1, {"b": "nccl all-reduce"}, "nccl all-reduce has failed"),
        (0, {"a": "gloo all-reduce"}, "gloo all-reduce has failed"),
        (1, {"head": "shared folder", "a": "shared memory"}, None),
        (0, {"a": "gpu driver"}, None),
    ],
)
def test_a_job_is_skipped_if_a_check_that_it_needs_has_failed(monkeypatch, tmp_path, gpus, failures, reason):
    def answer(node, check):
        finding = machine.Versions(vllm="0.32.0+cpu") if check.name == "versions" else ""
        return Result(check.name, "FAIL" if failures.get(node) == check.name else "pass", finding)

    def running_on(host, runner, checks, timeout, **options):
        return nullcontext([SimpleNamespace(result=partial(answer, host.name, check)) for check in checks])

    hosts = [inspection.Host("head", "head", 0, 0, 0), *(inspection.Host(name, name, 4, gpus, 0) for name in "ab")]
    monkeypatch.setattr(connection, "connect", lambda _: nullcontext(connection.Connection(None)))
    monkeypatch.setattr(inspection, "cluster_hosts", lambda: hosts)
    monkeypatch.setattr(inspection, "running_on", running_on)
    monkeypatch.setattr(inspection, "as_they_end", lambda calls: range(len(calls)))
    monkeypatch.setattr(CheckProcess, "run", lambda _, check: answer("driver", check))
    results = {}
    Examination(lambda result, _: results.update({result.name: result}), "auto", 60).run(str(tmp_path))
    for name in ("torch job", "vllm job"):
        assert results[name] == (Result(name, "skip", reason) if reason else Result(name, "pass", ""))


@pytest.mark.parametrize("scheme", ["", "http://me:planted-password@"])
def test_an_address_where_nothing_listens(scheme, tmp_path, capsys):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        address = f"{scheme}127.0.0.1:{deaf.getsockname()[1]}"
        assert main(["doctor", "--address", address, "--shared", str(tmp_path)]) == 1
    printed = capsys.readouterr().out
    assert "FAIL  ray: " in printed and "Remedy: Give the head's host:port" in printed and "planted" not in printed
    assert scheme or ("pass  versions: " in printed and "skip  torch job: there is no Ray" in printed)
    assert not list(tmp_path.iterdir())
