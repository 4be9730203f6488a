"""A job's end of `rlsys status`, `scale` and `fetch`, for a user who reaches the dashboard and not the run folder.

The dashboard serves any file in a node's folder of logs, and follows links there. So the driver leaves a link to its
run folder, which outlasts the job. Requests come the other way as packages, which the dashboard stores on the head.
"""

import hashlib
import json
from pathlib import Path

import ray

from rlsys.cluster.ray_internals import PACKAGES, delete_value, values_below
from rlsys.runs.requests import Request

LINKS = "rlsys"  # in the folder of logs


def link_name(run_dir: Path) -> str:
    """Returns the path of a run's link, within the folder of logs."""
    return f"{LINKS}/{_digest(run_dir)}"


def request_name(run_dir: Path, job: str, request_id: str) -> str:
    """Returns the name of the package that holds a request. It names Ray's `job`, so that no later one serves it."""
    return f"{_request_prefix(run_dir, job)}{request_id}.zip"


def link_run(run_dir: Path) -> str:
    """Lets the joined cluster's dashboard serve the files in `run_dir`. Returns Ray's id of this job."""
    context = ray.get_runtime_context()
    link = Path(context.get_temp_dir(), context.get_session_name(), "logs", link_name(run_dir))
    if not link.parent.exists():
        link.parent.mkdir(exist_ok=True)
        link.parent.chmod(link.parent.parent.stat().st_mode)  # as open as Ray's own, for other users' drivers
    if not link.is_symlink():
        link.symlink_to(run_dir)
    return context.get_job_id()


def take_requests(run_dir: Path) -> dict[str, Request]:
    """Returns the requests for this job that wait on the head, by id, and deletes them there."""
    prefix = PACKAGES + _request_prefix(run_dir, ray.get_runtime_context().get_job_id())
    packages = values_below(prefix)
    for key in packages:
        delete_value(key)
    return {key.removeprefix(prefix).removesuffix(".zip"): json.loads(request) for key, request in packages.items()}


def _request_prefix(run_dir: Path, job: str) -> str:
    return f"rlsys-request-{job}-{_digest(run_dir)}-"


def _digest(run_dir: Path) -> str:
    return hashlib.sha256(bytes(run_dir)).hexdigest()[:16]
