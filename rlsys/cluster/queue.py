"""The order in which jobs that wait for the same resources get them.

Ray gives a placement group whatever fits, in no fixed order, so small jobs could pass a large one for ever. Each job
therefore keeps a ticket on the head, and asks Ray only when that takes nothing from an earlier one.
"""

import json
import os
import time
import uuid
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace

import ray

from rlsys.cluster.ray_internals import delete_value, living_jobs, put_value, values_below

SWEEP_VARIABLE = "RLSYS_SWEEP"  # in each job of a submitted sweep, the sweep's folder
_PREFIX = "rlsys-queue/"
_TRIFLE = 0.1  # CPUs; what a hundred workers with `cpus: auto` hold


@dataclass(frozen=True)
class Ticket:
    """A job that waits for resources, or holds them."""

    run: str  # its name
    job: str  # Ray's id
    since: float
    sweep: str | None = None
    demand: dict[str, float] = field(default_factory=dict)  # as `real_demand` gives it
    is_placed: bool = False

    def waits_behind(self, others: list["Ticket"], free: Mapping[str, float]) -> list["Ticket"]:
        """Returns those of the `others` that go first, given the cluster's `free` resources."""
        earlier = [other for other in others if other.since < self.since and not other.is_placed]
        scarce = {
            name
            for name, amount in self.demand.items()
            if amount + sum(other.demand.get(name, 0) for other in earlier) > free.get(name, 0) + 1e-6
        }
        ahead = [other for other in earlier if scarce & other.demand.keys()]
        if "CPU" not in self.demand:
            # What `cpus: auto` reserves matters only to a job that lacks no more than that.
            lacking = [(other, other.demand["CPU"] - free.get("CPU", 0)) for other in earlier if "CPU" in other.demand]
            ahead += [other for other, cpus in lacking if abs(cpus) < _TRIFLE]
        if self.sweep and self.demand.keys().isdisjoint({"CPU", "GPU"}):
            # Nothing else would keep all its runs from starting at once, each with a thread for every core.
            ahead += [other for other in others if other.sweep == self.sweep and (other.is_placed or other in earlier)]
        return sorted({other.since: other for other in ahead}.values(), key=lambda other: other.since)


class Queue:
    """This job's ticket, and those of the others on the joined cluster."""

    def __init__(self, run: str) -> None:
        self._key = _PREFIX + uuid.uuid4().hex
        # It keeps its turn if it has to queue again.
        self.ticket = Ticket(run, ray.get_runtime_context().get_job_id(), time.time(), os.environ.get(SWEEP_VARIABLE))

    def announce(self, demand: dict[str, float], *, is_placed: bool) -> None:
        """Tells the other jobs what this one waits for, or holds."""
        self.ticket = replace(self.ticket, demand=demand, is_placed=is_placed)
        put_value(self._key, json.dumps(asdict(self.ticket)).encode())

    def leave(self) -> None:
        """Withdraws the ticket."""
        delete_value(self._key)

    def others(self) -> list[Ticket]:
        """Returns the tickets of the other jobs, and removes any whose driver was killed."""
        stored = {key: Ticket(**json.loads(value)) for key, value in values_below(_PREFIX).items() if key != self._key}
        living = living_jobs() if stored else set()
        for key, ticket in stored.items():
            if ticket.job not in living:
                delete_value(key)
        return [ticket for ticket in stored.values() if ticket.job in living]
