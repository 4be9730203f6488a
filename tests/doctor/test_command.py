"""A whole run of `rlsys doctor` on this machine."""

import re
import subprocess
import sys

import pytest

from rlsys.utils.imports import is_installed


@pytest.mark.ray
def test_this_machine_passes(tmp_path):
    command = [sys.executable, "-m", "rlsys", "doctor", "--shared", str(tmp_path)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    statuses = {name: status for status, name in re.findall(r"^  (\w{4})  ([^:]+):", done.stdout, re.MULTILINE)}
    passed = ["embedded ray", "versions", "shared folder", "tree attention", "chunked head", "decoders", "C++ kernels"]
    assert {statuses[name] for name in [*passed, "gloo all-reduce", "torch job"]} == {"pass"}
    skipped = ["gpu driver", "compiled FlexAttention", "compiled head", "same versions", "nccl all-reduce"]
    assert {statuses[name] for name in skipped} == {"skip"}
    assert is_installed("vllm") or "skip  vllm job: vLLM is not installed" in done.stdout
    assert not list(tmp_path.iterdir())
