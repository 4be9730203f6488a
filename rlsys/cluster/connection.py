"""Joining a Ray cluster, or starting an embedded one that stays on loopback."""

import logging
import os
import socket
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import psutil
import ray
from ray.job_config import JobConfig

from rlsys.cluster.autoscaler import has_autoscaler, request_nodes
from rlsys.cluster.local.embedded import embedded_ray, is_embedded
from rlsys.cluster.local.head import usable_cores
from rlsys.cluster.placement import Bundle, Node, has_room, job_bundles, most_gpus, place
from rlsys.cluster.ray_internals import overriding_constant, visible_gpus
from rlsys.config.schema import Config
from rlsys.errors import InputError, RunError
from rlsys.reporting.progress import Wait

_STORE_SHARE = 0.3  # of the free memory, which Ray gives the object store by default
_MAX_STORE_SHARE = 0.5  # the most that we give it
# Beside the weights, the store holds groups, reference scores and the frozen head.
_STORE_HEADROOM = 1.5


@dataclass(frozen=True)
class Connection:
    """A joined cluster, and what its workers must be started with."""

    dashboard: str | None  # its address
    grows: bool = False  # whether an autoscaler adds nodes
    worker_env: dict[str, str] = field(default_factory=dict)
    forking_python: str | None = None  # the command that starts a worker without a GPU through the fork server


_open: list[Connection] = []


def this_machine() -> Node:
    """Returns the most resources that an embedded Ray can have here."""
    return Node(usable_cores(), visible_gpus(), _MAX_STORE_SHARE * psutil.virtual_memory().available)


def cluster_nodes() -> list[Node]:
    """Returns the resources of each living node of the joined cluster."""
    by_node = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    return [
        Node(resources.get("CPU", 0), resources.get("GPU", 0), resources.get("object_store_memory", 0), resources)
        for resources in by_node
    ]


def grow_cluster(config: Config, roles: Sequence[str], wait: Wait) -> None:
    """Has the autoscaler add nodes for the `roles`, as far as it will. Meanwhile `wait` says what is missing."""

    def request(bundles: list[Bundle]) -> None:
        try:
            request_nodes(bundles, config.cluster.start_timeout, wait)
        except RunError:
            if not has_room(cluster_nodes(), bundles):  # if it has, the job waits its turn for the nodes that are there
                raise

    # GPUs first: how many come decides what `gpus: auto` is, and so which roles need other nodes.
    request(most_gpus(config, roles))
    request(list(job_bundles(place(config, roles, cluster_nodes(), grows=True)).values()))


@contextmanager
def connect(address: str | None, store_bytes: int = 0, name: str | None = None) -> Iterator[Connection]:
    """Joins the cluster at `address`, or an embedded one whose object store has `store_bytes` or more, for the block.

    The dashboard shows `name` for the job. A connection that this process already has is used as it is. Raises
    InputError if the cluster cannot be joined.
    """
    if ray.is_initialized():
        yield _open[-1] if _open else Connection(dashboard=None, grows=has_autoscaler())
        return
    with ExitStack() as stack:
        # Under `uv run`, Ray would upload the current folder and restart every worker through uv.
        stack.enter_context(overriding_constant("RAY_ENABLE_UV_RUN_RUNTIME_ENV", False))
        if is_embedded(address):
            embedded = stack.enter_context(embedded_ray())
            wanted = int(min(_STORE_HEADROOM * store_bytes, this_machine().store_bytes))
            if wanted > _STORE_SHARE * psutil.virtual_memory().available:
                embedded.restart(wanted)
            address, dashboard = embedded.addresses()
            stack.enter_context(overriding_constant("ENABLE_RAY_CLUSTER", False))
            _join(address, name)
            loopback = "lo" if sys.platform == "linux" else "lo0"
            env = {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback}
            env |= {"HOME": str(Path.home()), "TMPDIR": tempfile.gettempdir()}  # the user's, and not Ray's private ones
            env["RLSYS_TMPDIR"] = str(embedded.folder)  # for vLLM's files, which then go with Ray's
            _open.append(Connection(dashboard, worker_env=env, forking_python=embedded.forking_python))
        else:
            dashboard = _join(address or os.environ["RAY_ADDRESS"], name)
            _open.append(Connection(dashboard, grows=has_autoscaler()))
        stack.callback(_open.pop)
        stack.callback(ray.shutdown)
        yield _open[-1]


def _join(address: str, name: str | None) -> str | None:
    """Joins the cluster, and returns its dashboard's address."""
    host, _, port = address.rpartition(":")
    debugger = os.environ.get("PYTHONBREAKPOINT", "pdb.set_trace")
    try:
        if address != "auto":
            if "://" in address or not port.isdigit():
                raise ConnectionError("it must be `auto`, or the head's host:port (6379 by default)")
            # Ray itself would retry for many minutes.
            socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
        job_config = JobConfig(metadata={"job_name": name} if name else {})
        return ray.init(address=address, logging_level=logging.ERROR, job_config=job_config).dashboard_url
    except (OSError, OverflowError, ray.exceptions.AuthenticationError) as error:
        raise InputError(f"cluster.address: cannot join the Ray cluster at {address}: {error}") from None
    finally:
        os.environ["PYTHONBREAKPOINT"] = debugger  # Ray has put its own there, which waits for an editor to attach
