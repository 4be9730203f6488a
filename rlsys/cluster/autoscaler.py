"""Having Ray's autoscaler add the nodes that a job needs, before the job is placed.

Neither version of the autoscaler publishes its node types or their maximum counts. Both report what they do about
the demands that wait. So a job makes its demands, and is placed on the nodes that come.
"""

import time
from collections.abc import Sequence

import ray
from ray.util.placement_group import PlacementGroup

from rlsys.cluster import ray_internals
from rlsys.cluster.placement import Bundle, listed, total_demand
from rlsys.errors import RunError
from rlsys.reporting.progress import Wait

_POLL_SECONDS = 0.2
_STARTUP_SECONDS = 60.0  # KubeRay's autoscaler starts after the head, so a job can be there first


def has_autoscaler() -> bool:
    """Returns whether something may add nodes to the cluster that this process has joined."""
    # Version 2 needs each node's type. KubeRay names it without an autoscaler too.
    has_node_types = ray_internals.has_node_types()
    if ray_internals.uses_autoscaler_v2():
        return has_node_types
    deadline = time.monotonic() + (_STARTUP_SECONDS if has_node_types else 0)
    while not (active_types := ray_internals.autoscaler_v1_status().get("autoscaler_report", {}).get("active_nodes")):
        if time.monotonic() >= deadline:
            return False
        time.sleep(_POLL_SECONDS)
    # A fixed cluster runs version 1 only to report, and that makes up a type for each node.
    return active_types.keys().isdisjoint(ray_internals.placeholder_node_type(node["NodeID"]) for node in ray.nodes())


def request_nodes(bundles: Sequence[Bundle], timeout: float, wait: Wait) -> None:
    """Returns once the cluster has room for each of the `bundles` of resources, or the autoscaler adds no more for it.

    Raises RunError after `timeout` seconds. Meanwhile `wait` says what is missing.
    """
    is_refused = _v2_refuses if ray_internals.uses_autoscaler_v2() else _V1Refusal()
    began = time.monotonic()
    # A group for each, as the autoscaler adds nothing for a group that it cannot fill. They end with the driver.
    groups = [ray.util.placement_group([bundle]) for bundle in bundles]
    try:
        waiting = groups
        while waiting := [group for group in waiting if not is_created(group)]:
            if is_refused(waiting):
                return
            missing = listed(total_demand(group.bundle_specs[0] for group in waiting))
            if time.monotonic() - began >= timeout:
                raise RunError(
                    f"cluster.start_timeout: after {timeout:g} s the autoscaler had not added nodes for "
                    f"{missing}. `ray status` shows what it is waiting for. With cluster.wait_for_nodes=false "
                    "the job takes the nodes that are there"
                )
            wait.what = f"the autoscaler to add nodes with {missing}"
            wait.for_resources = True
            time.sleep(_POLL_SECONDS)
    finally:
        for group in groups:
            ray.util.remove_placement_group(group)


def is_created(group: PlacementGroup) -> bool:
    """Returns whether Ray has found room for all of a placement group."""
    return ray.util.placement_group_table(group)["state"] == "CREATED"


def _v2_refuses(groups: Sequence[PlacementGroup]) -> bool:
    """Returns whether the autoscaler will add a node for none of the `groups`."""
    state = ray_internals.autoscaler_v2_state()
    if state.pending_instances or state.pending_instance_requests:
        return False  # nodes that come for another job count too, as this one can have them afterwards
    infeasible = {request.details.partition(":")[0] for request in state.infeasible_gang_resource_requests}
    return all(group.id.hex() in infeasible for group in groups)


class _V1Refusal:
    """Version 1 names no demand as infeasible. It has refused if it sees groups wait, and twice launches nothing."""

    def __init__(self) -> None:
        self._last_report = ray_internals.autoscaler_v1_status().get("time")
        self._idle_reports = 0

    def __call__(self, groups: Sequence[PlacementGroup]) -> bool:
        status = ray_internals.autoscaler_v1_status()
        report = status.get("autoscaler_report")
        if report and status.get("time") != self._last_report:
            self._last_report = status["time"]
            launches = report["node_availability_summary"]["node_availabilities"].values()
            is_adding = (
                report["pending_nodes"]
                or any(report["pending_launches"].values())
                or not all(launch["is_available"] for launch in launches)  # it tries a failed launch again
                or sum(report["active_nodes"].values()) > sum(node["Alive"] for node in ray.nodes())
            )
            is_idle = status["load_metrics_report"]["pg_demand"] and not is_adding
            self._idle_reports = self._idle_reports + 1 if is_idle else 0
        return self._idle_reports >= 2
