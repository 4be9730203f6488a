"""The checks by name: the remedy for each, and which ones a node runs."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from packaging.requirements import Requirement

from rlsys.doctor.checks import Check

_REPORT = "If all other checks pass, report a bug with this output."
_KERNEL = f"Reinstall torch and transformers; on a GPU, look for hardware faults with `nvidia-smi -q -d ECC`. {_REPORT}"
_COMPILED = f"Train with model.compile=false, which does without this kernel. {_REPORT}"
_NETWORK = (
    "On each node, before `ray start`, set {}_SOCKET_IFNAME to the interface by which it reaches the others (see "
    "`ip addr`), and open all TCP ports between the nodes."
)
REMEDIES = {
    "embedded ray": "Reinstall ray[default], and see that loopback is up and that RAY_TMPDIR or /tmp can be written.",
    "ray": "Give the head's host:port (6379 by default) on a node of the cluster, or from elsewhere the dashboard's "
    "URL (port 8265). If the cluster has a token, set RAY_AUTH_MODE=token and RAY_AUTH_TOKEN.",
    "node": "See in `ray status` that the node is alive and that no job holds its GPUs. Install this rlsys on it, or "
    "give the dashboard's URL as --address, which ships it.",
    "versions": "Install rlsys with pip, which brings its libraries.",
    "same versions": "Start every node from the same image or environment.",
    "gpu driver": "Reinstall NVIDIA's driver, or reboot after an upgrade of it, until nvidia-smi lists the GPUs. In a "
    "container, pass --gpus all.",
    "shared memory": "Mount a tmpfs at /dev/shm.",
    "shared folder": "Give --shared a folder on storage that all nodes mount at one path, with file locks, and where "
    "Ray's user may write. Keep run.dir there too.",
    "compiler": "Install gcc and Python's headers (apt-get install gcc python3-dev), and unset CC or point it to one. "
    "Without one, train with model.compile=false rollout.engine=torch.",
    "gloo all-reduce": _NETWORK.format("GLOO"),
    "nccl all-reduce": _NETWORK.format("NCCL") + " If NCCL_IB_DISABLE=1 or NCCL_P2P_DISABLE=1 helps, the fault is in "
    "InfiniBand or in the links between the GPUs.",
    **dict.fromkeys(("tree attention", "chunked head", "decoders"), _KERNEL),
    **dict.fromkeys(("C++ kernels", "compiled FlexAttention", "compiled head"), _COMPILED),
    "torch job": f"Fix the failures above first. If it ran out of time on a busy cluster, raise --timeout. {_REPORT}",
    "vllm job": f"Install a vLLM built for this torch and CUDA, or train with rollout.engine=torch. {_REPORT}",
}


def make_check(name: str, function: str, skip_because: str = "", /, **arguments: Any) -> Check:
    """Returns the check `name`, which calls `function`, a `module:name` within this package, with the `arguments`."""
    return Check(name, f"{__package__}.{function}", REMEDIES[name], arguments, skip_because)


def machine_checks(needs: Sequence[Requirement], folder: Path | None, gpus: int, store_bytes: float) -> list[Check]:
    """Returns the checks of a node's libraries and system. `folder` is the shared one, if the driver could make it."""
    no_folder = "" if folder else "the driver has none"
    return [
        make_check("versions", "machine:installed_versions", needs=needs),
        make_check("gpu driver", "machine:check_driver", gpus=gpus),
        make_check("shared memory", "machine:check_shared_memory", store_bytes=store_bytes),
        make_check("shared folder", "machine:check_folder", no_folder, folder=folder),
        make_check("compiler", "machine:check_compiler", gpus=gpus),
    ]


def kernel_checks(gpus: int, *, runs_workers: bool) -> list[Check]:
    """Returns the checks of the kernels on a node with this many `gpus`."""
    idle = "" if runs_workers else "this node runs no workers"
    not_compiled = idle or ("" if gpus else "it is checked only on a GPU")
    not_on_cpu = idle or ("they are checked only on a node without a GPU" if gpus else "")
    function = "kernels:check_on_tiny_model"
    return [
        make_check("tree attention", function, idle, kernel="attention", compiled=False, gpus=gpus),
        make_check("chunked head", function, idle, kernel="head", compiled=False, gpus=gpus),
        make_check("decoders", function, idle, kernel="decoders", compiled=False, gpus=gpus),
        make_check("C++ kernels", "kernels:check_cpu_kernels", not_on_cpu),
        make_check("compiled FlexAttention", function, not_compiled, kernel="attention", compiled=True, gpus=gpus),
        make_check("compiled head", function, not_compiled, kernel="head", compiled=True, gpus=gpus),
    ]
