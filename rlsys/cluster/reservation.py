"""Reserving a job's resources, all or none, with Ray's placement groups.

The job waits for one group with all its bundles, so that it never holds a part. It then exchanges that for a group for
each bundle, since Ray can neither shrink a group nor restore only part of one. So a worker that leaves frees its
place, and one that dies leaves it to its replacement. The queue keeps other jobs from taking the room in between.
"""

import asyncio
import time
import uuid
from collections.abc import Callable, Iterable, Mapping

import ray
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from rlsys.cluster.autoscaler import is_created
from rlsys.cluster.connection import cluster_nodes
from rlsys.cluster.placement import Bundle, Seat, has_room, listed, real_demand, total_demand
from rlsys.cluster.queue import Queue, Ticket
from rlsys.cluster.ray_internals import group_preferring
from rlsys.errors import RunError
from rlsys.reporting.progress import Progress

_POLL_SECONDS = 0.5
_EXCHANGE_SECONDS = 20.0  # after which another program must have taken some of the room
_MOST_NAMED = 3  # of the jobs ahead


class ReservedPlace:
    """The reservation of one bundle. Ray moves it to another node if its own dies."""

    def __init__(self, bundle: Bundle, name: str, node: str | None = None) -> None:
        self.bundle = bundle
        self.group = group_preferring(node, bundle, _unique(name))
        self.strategy = PlacementGroupSchedulingStrategy(self.group, 0)

    @property
    def is_held(self) -> bool:
        return is_created(self.group)

    def release(self) -> None:
        """Frees the resources, and ends any actor that uses them."""
        ray.util.remove_placement_group(self.group)


class Reservation:
    """The places of one job's workers."""

    def __init__(self, run: str, progress: Progress, timeout: float) -> None:
        """`timeout` is the seconds for which the job waits for a cluster that could not hold it even if idle."""
        self.is_held = False
        self._run = run
        self._progress = progress
        self._timeout = timeout
        self._queue = Queue(run)
        self._places: dict[Seat, ReservedPlace] = {}

    async def acquire(self, wanted: Callable[[], dict[Seat, Bundle]]) -> None:
        """Waits for the job's turn, and reserves the bundles. It asks `wanted` anew, as the job may be scaled."""
        while not self.is_held:
            bundles = wanted()
            self._queue.announce(real_demand(bundles.values()), is_placed=False)
            nodes = await self._wait_for_room(bundles, wanted)
            if nodes is not None:
                self._places = {seat: self._new_place(seat, bundles[seat], nodes[seat]) for seat in bundles}
                groups = [place.group for place in self._places.values()]
                self.is_held = await _are_created(groups, _EXCHANGE_SECONDS) and wanted() == bundles
            if not self.is_held:
                self._release_places()
        self._queue.announce(self._queue.ticket.demand, is_placed=True)

    def place_of(self, seat: Seat, bundle: Bundle) -> ReservedPlace | None:
        """Returns a seat's place, and asks Ray for one if it has none. A worker that asks for nothing needs none."""
        if bundle and seat not in self._places:
            node = None if real_demand([bundle]) else _node_in_turn(_nodes_with_cores(), seat[1])
            self._places[seat] = self._new_place(seat, bundle, node)
        return self._places.get(seat)

    def vacate(self, seat: Seat) -> None:
        """Frees the place of a worker that has gone for good."""
        if place := self._places.pop(seat, None):
            place.release()

    def release(self) -> None:
        """Frees all the places, and leaves the queue."""
        self.is_held = False
        self._release_places()
        self._queue.leave()

    def _release_places(self) -> None:
        for seat in list(self._places):
            self.vacate(seat)

    def _new_place(self, seat: Seat, bundle: Bundle, node: str | None) -> ReservedPlace:
        return ReservedPlace(bundle, f"{self._run}: {seat[0]} {seat[1]}", node)

    async def _wait_for_room(
        self, bundles: dict[Seat, Bundle], wanted: Callable[[], dict[Seat, Bundle]]
    ) -> dict[Seat, str | None] | None:
        """Returns a node for each bundle once there is room for all of them, or None if others are `wanted` by then."""
        if not bundles:
            return {}
        total = total_demand(bundles.values())
        asked = real_demand(bundles.values()) or total
        group = None
        hopeless_since = time.monotonic()
        try:
            with self._progress.waiting_for("its turn") as wait:
                while wanted() == bundles:
                    others = self._queue.others()
                    ahead = self._queue.ticket.waits_behind(others, ray.available_resources())
                    if ahead and group:
                        ray.util.remove_placement_group(group)
                        group = None
                    if ahead:
                        await asyncio.sleep(_POLL_SECONDS)
                    else:
                        group = group or _whole_group(bundles.values(), self._run)
                        if await _are_created([group], _POLL_SECONDS):
                            return _nodes_of(group, bundles)
                    wait.what = _lacking(asked, others, ahead)
                    wait.for_resources = True
                    if has_room(cluster_nodes(), bundles.values()) and (ahead or _is_in_use(total)):
                        hopeless_since = time.monotonic()
                    elif time.monotonic() - hopeless_since > self._timeout:
                        raise RunError(
                            f"cluster.start_timeout: after {self._timeout:g} s the cluster still had no nodes that "
                            f"hold the job's workers. They ask for {listed(asked)}, and it has "
                            f"{listed(asked, ray.cluster_resources())} in all"
                        )
            return None
        finally:
            if group:
                ray.util.remove_placement_group(group)


def _unique(name: str) -> str:
    return f"{name} ({uuid.uuid4().hex[:6]})"


def _whole_group(bundles: Iterable[Bundle], run: str) -> PlacementGroup:
    bundles = list(bundles)
    # Workers with GPUs talk to each other, and leave whole nodes to other jobs. Others are best with a node's cores.
    strategy = "PACK" if any("GPU" in bundle for bundle in bundles) else "SPREAD"
    return ray.util.placement_group(bundles, strategy, name=_unique(run))


def _nodes_of(group: PlacementGroup, bundles: Mapping[Seat, Bundle]) -> dict[Seat, str | None]:
    """Returns where Ray has put each bundle. Those that reserve next to nothing are spread, or they would pile up."""
    chosen = ray.util.placement_group_table(group)["bundles_to_node_id"]
    nodes: dict[Seat, str | None] = {seat: chosen[index] for index, seat in enumerate(bundles)}
    small = [seat for seat in bundles if not real_demand([bundles[seat]])]
    with_cores = _nodes_with_cores()
    return nodes | {seat: _node_in_turn(with_cores, number) for number, seat in enumerate(small)}


def _nodes_with_cores() -> list[str]:
    return [node["NodeID"] for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]


def _node_in_turn(nodes: list[str], number: int) -> str | None:
    return nodes[number % len(nodes)] if nodes else None


async def _are_created(groups: list[PlacementGroup], seconds: float) -> bool:
    """Returns whether Ray has found room for all the `groups` within `seconds`."""
    deadline = time.monotonic() + seconds
    pause = 0.01
    while groups := [group for group in groups if not is_created(group)]:
        if time.monotonic() >= deadline:
            return False
        await asyncio.sleep(pause)
        pause = min(2 * pause, _POLL_SECONDS / 2)
    return True


def _is_in_use(names: Iterable[str]) -> bool:
    """Returns whether anything on the cluster holds some of these resources."""
    free = ray.available_resources()
    total = ray.cluster_resources()
    return any(free.get(name, 0) < total.get(name, 0) - 1e-6 for name in names)


def _lacking(asked: Bundle, others: list[Ticket], ahead: list[Ticket]) -> str:
    """Returns in words what a job that has `asked` for these resources waits for."""
    placed = [other for other in others if other.is_placed]
    holders = [other for other in placed if other.demand.keys() & asked.keys()] or (placed if "CPU" in asked else [])
    parts = [f"{listed(asked)}, and the cluster has {listed(asked, ray.available_resources())} free"]
    for label, tickets in (("in use by", holders), ("behind", ahead)):
        if tickets:
            more = f" and {len(tickets) - _MOST_NAMED} more" if len(tickets) > _MOST_NAMED else ""
            parts.append(f"{label} {', '.join(ticket.run for ticket in tickets[:_MOST_NAMED])}{more}")
    return "; ".join(parts)
