"""Every use of Ray's private parts, each with its reason. Look here first when a new version of Ray breaks something.

Two names that are used elsewhere only look private: `ray.init(_temp_dir=...)`, and every actor's `__ray_ready__`.
"""

import json
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from ray._private import ray_constants
from ray._private.accelerators import AMDGPUAcceleratorManager, NvidiaGPUAcceleratorManager
from ray._private.authentication.authentication_token_setup import ensure_token_if_auth_enabled
from ray._private.utils import get_num_cpus
from ray._raylet import GcsClient  # type: ignore[attr-defined]
from ray.autoscaler._private.util import format_readonly_node_type
from ray.autoscaler.v2.utils import is_autoscaler_v2
from ray.core.generated.autoscaler_pb2 import GetClusterStatusReply  # type: ignore[attr-defined]
from ray.experimental.internal_kv import internal_kv_get_gcs_client
from ray.util.placement_group import PlacementGroup, placement_group

if TYPE_CHECKING:
    from ray.job_submission import JobSubmissionClient

# --- Starting Ray. Its public calls count a machine's resources only once it runs, and a job is planned before that.


def detected_cpus() -> int:
    """Returns the CPUs that Ray would give this machine. That heeds a container's quota, but not an affinity mask."""
    return int(get_num_cpus(override_docker_cpu_warning=True))


def visible_gpus() -> int:
    """Returns how many GPUs the driver shows this process, whether or not torch can use them.

    Ray's own count would include those that `torch.cuda` does not drive, such as a Mac's.
    """
    for vendor in (NvidiaGPUAcceleratorManager, AMDGPUAcceleratorManager):
        if count := vendor.get_current_node_num_accelerators():
            visible = vendor.get_current_process_visible_accelerator_ids()
            return count if visible is None else min(count, len([gpu for gpu in visible if gpu != "-1"]))
    return 0


def ensure_auth_token() -> None:
    """Has Ray see to its token now, where tokens are on. `ray.init` would do so after we have changed HOME."""
    ensure_token_if_auth_enabled()


@contextmanager
def overriding_constant(name: str, value: bool) -> Iterator[None]:
    """Sets one of Ray's constants within the block.

    Ray reads them from the environment once, when it is imported, which the user's program may have done.
    """
    previous = getattr(ray_constants, name)
    setattr(ray_constants, name, value)
    try:
        yield
    finally:
        setattr(ray_constants, name, previous)


# --- The autoscaler. No public call tells whether a cluster has one, or what it does about a demand.


def uses_autoscaler_v2() -> bool:
    """Returns whether the joined cluster is set up for version 2 of the autoscaler."""
    return is_autoscaler_v2(fetch_from_server=True, gcs_client=internal_kv_get_gcs_client())


def has_node_types() -> bool:
    """Returns whether any node of the joined cluster was started with the name of a node type."""
    return any(node.node_type_name for node in internal_kv_get_gcs_client().get_all_node_info().values())


def placeholder_node_type(node_id: str) -> str:
    """Returns the type that version 1 makes up for a node of a fixed cluster, where it runs only to report."""
    return format_readonly_node_type(node_id)


def autoscaler_v1_status() -> dict[str, Any]:
    """Returns the latest report of version 1, which is empty before its first."""
    key = ray_constants.DEBUG_AUTOSCALING_STATUS.encode()
    return json.loads(internal_kv_get_gcs_client().internal_kv_get(key, None) or "{}")


def autoscaler_v2_state() -> Any:
    """Returns the `AutoscalingState` of version 2, with its pending nodes and the demands that it cannot meet."""
    return GetClusterStatusReply.FromString(internal_kv_get_gcs_client().get_cluster_status()).autoscaling_state


# --- Sharing a cluster. Jobs need a queue, and no public call keeps a value on the head without a process for it.


def put_value(key: str, value: bytes) -> None:
    """Stores `value` in the memory of the joined cluster's head."""
    internal_kv_get_gcs_client().internal_kv_put(key.encode(), value, True, None)


def delete_value(key: str) -> None:
    """Deletes what `put_value` or `put_package` stored."""
    internal_kv_get_gcs_client().internal_kv_del(key.encode(), False, None)


def values_below(prefix: str) -> dict[str, bytes]:
    """Returns the stored values whose keys start with `prefix`, by key."""
    head = internal_kv_get_gcs_client()
    keys = head.internal_kv_keys(prefix.encode(), None)
    return {key.decode(): value for key, value in head.internal_kv_multi_get(keys, None).items()} if keys else {}


def living_jobs() -> set[str]:
    """Returns the ids of the jobs whose drivers have not ended."""
    skipped = {"skip_submission_job_info_field": True, "skip_is_running_tasks_field": True}
    return {
        job.job_id.hex() for job in internal_kv_get_gcs_client().get_all_job_info(**skipped).values() if not job.is_dead
    }


def group_preferring(node: str | None, bundle: dict[str, float], name: str) -> PlacementGroup:
    """Asks for a placement group of one bundle, on `node` if that has room. A label would tie it there for good."""
    return placement_group([bundle], "STRICT_PACK", name=name, _soft_target_node_id=node)


# --- The job service. Its public calls have no timeout, and show or keep all that a job is given, secrets included.

PACKAGES = "gcs://"  # starts the keys of `put_package`
MAX_UPLOAD_BYTES = ray_constants.DASHBOARD_CLIENT_MAX_SIZE  # so that we can refuse more before anything is copied
SETUP_HOOK_VARIABLE = ray_constants.WORKER_PROCESS_SETUP_HOOK_ENV_VAR  # names a function that runs before the job


def job_client(address: str, check_upload: Callable[[int], None]) -> "JobSubmissionClient":
    """Returns a quiet client of the job service that has timeouts, and passes each request's size to `check_upload`.

    Ray's own client would wait for ever, and send an archive that is too large before it heard so.
    """
    from ray.job_submission import JobSubmissionClient  # here, as it is slow to import and training does not need it

    class Client(JobSubmissionClient):
        def _do_request(self, method: str, endpoint: str, **options: Any) -> Any:
            check_upload(len(options.get("data") or b""))
            timeout = 10 if endpoint == "/api/version" else (10, 600)
            return super()._do_request(method, endpoint, timeout=timeout, **options)

    for module in ("dashboard.modules.dashboard_sdk", "dashboard.modules.job.sdk", "_private.runtime_env.packaging"):
        logging.getLogger(f"ray.{module}").setLevel(logging.ERROR)
    return Client(address)


def dashboard_get(client: "JobSubmissionClient", endpoint: str, **parameters: Any) -> Any:
    """Returns the streamed response to a GET. Ray's client for logs would take files for text, and hide errors."""
    return client._do_request("GET", endpoint, params=parameters, stream=True)


def upload_working_dir(client: "JobSubmissionClient", runtime_env: dict[str, Any]) -> None:
    """Uploads the `working_dir`, and puts its URI in `runtime_env`. `submit_job` does this only as it submits."""
    client._upload_working_dir_if_needed(runtime_env)


def put_package(client: "JobSubmissionClient", name: str, content: bytes) -> None:
    """Stores `content` in the head's memory, for at most 10 minutes, as a package that no runtime environment names.

    So no node downloads it, and Ray writes it to no file.
    """
    client._package_exists(PACKAGES + name)  # this starts the timer by which Ray deletes it, even if no job takes it
    response = client._do_request("PUT", f"/api/packages/gcs/{name}", data=content)
    if response.status_code != 200:
        client._raise_error(response)


def take_package(head_address: str, name: str) -> bytes | None:
    """Returns what `put_package` stored, and deletes it from the head. Returns None if it has gone."""
    head = GcsClient(address=head_address)
    key = (PACKAGES + name).encode()
    content = head.internal_kv_get(key, None)
    if content is not None:
        head.internal_kv_del(key, False, None)
    return content
