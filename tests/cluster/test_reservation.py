"""The queue, and reservations on a cluster of several nodes. The workers are those of a cheap reward."""

import asyncio
from dataclasses import replace

import pytest
import ray
from ray._private import ray_constants

from rlsys import RunError
from rlsys.cluster.actors import Actor
from rlsys.cluster.connection import cluster_nodes, connect
from rlsys.cluster.placement import Node, has_room, job_bundles, place
from rlsys.cluster.queue import Ticket
from rlsys.cluster.remote import remote_call
from rlsys.cluster.reservation import Reservation
from rlsys.cluster.roles import REWARD, StartContext
from rlsys.cluster.work import Label
from rlsys.cluster.workers import Workers
from rlsys.reporting import progress as reporting
from rlsys.reporting.progress import Progress
from tests import nodes


def test_a_job_waits_only_behind_earlier_ones_from_which_it_would_take_something():
    large = Ticket("large", "1", 1, demand={"GPU": 8, "CPU": 8})
    running = Ticket("running", "2", 0, demand={"GPU": 6}, is_placed=True)

    def ahead(demand, since=2, sweep=None, others=(large, running)):
        ticket = Ticket("new", "3", since, sweep, demand)
        return [other.run for other in ticket.waits_behind(list(others), {"GPU": 2, "CPU": 16})]

    assert ahead({"GPU": 1}) == ahead({"CPU": 9}) == ["large"]
    assert ahead({"CPU": 8}) == ahead({}) == ahead({"GPU": 1}, since=0.5) == []
    assert ahead({}, others=[replace(large, demand={"CPU": 16})]) == ["large"]  # which needs every last bit
    # The runs of a sweep take turns only if nothing else holds them back.
    siblings = [replace(running, sweep="s", demand={}), Ticket("later", "4", 3, "s")]
    assert ahead({}, sweep="s", others=siblings) == ["running"]
    assert ahead({}, sweep="t", others=siblings) == ahead({"CPU": 1}, sweep="s", others=siblings) == []


def test_a_colocated_workers_cores_are_reserved_with_its_learner(configure):
    config = configure("cluster={colocate: true, learner: {workers: 2, cpus: 2}, rollout: {workers: 3, cpus: 1}}")
    bundles = job_bundles(place(config, ["rollout", "reference", "learner", "reward"], [Node(16, 2)]))
    assert bundles == {
        ("learner", 0): {"CPU": 4, "GPU": 1},
        ("learner", 1): {"CPU": 3, "GPU": 1},
        ("reward", 0): {"CPU": 0.001},
    }
    assert has_room([Node(4, 1), Node(4, 1)], bundles.values())
    assert not has_room([Node(6, 2), Node(16)], bundles.values())  # though it has enough of each resource


@pytest.fixture(scope="module")
def cluster():
    # Ray's pause before it tries a waiting group again grows to a second, which is the timeout of these jobs.
    retries = {"RAY_gcs_create_placement_group_retry_max_interval_ms": "100"}
    with pytest.MonkeyPatch.context() as patch, nodes.cluster(retries) as started:
        patch.setattr(ray_constants, "ENABLE_RAY_CLUSTER", False)  # the driver stays on loopback
        patch.setattr(reporting, "_FIRST_RESOURCES_REPORT", 1)
        started.add("first", resources={"slot": 2})
        with connect(started.address) as started.connection:
            yield started


async def until(condition):
    async with asyncio.timeout(120):
        while not condition():
            await asyncio.sleep(0.1)


def free_slots():
    return ray.available_resources().get("slot", 0)


@pytest.mark.ray
def test_jobs_are_placed_whole_and_in_turn_however_long_that_takes(cluster, configure):
    events = []

    async def play(progress):
        jobs = {name: Reservation(name, progress, timeout=1) for name in ("running", "large", "small", "huge")}

        def acquire(name, slots):
            return asyncio.create_task(
                jobs[name].acquire(lambda: {("reward", index): {"slot": 1} for index in range(slots)})
            )

        await acquire("running", 1)
        large = acquire("large", 2)
        small = acquire("small", 1)
        await until(lambda: any("behind large" in text for text in events))
        await asyncio.sleep(2)
        assert not large.done() and not small.done() and free_slots() == 1
        jobs["running"].release()
        await large
        assert not small.done()
        jobs["large"].vacate(("reward", 1))  # as when it is scaled down
        await small
        for name in ("large", "small"):
            jobs[name].release()
        with pytest.raises(RunError, match=r"start_timeout: after 1 s .* ask for 3 slot, and it has 2 slot in all"):
            await acquire("huge", 3)
        jobs["huge"].release()
        await until(lambda: free_slots() == 2)

    with Progress(configure().run, lambda _, text: events.append(text)) as progress:
        asyncio.run(play(progress))
    assert any(text.endswith("s for 2 slot, and the cluster has 1 slot free; in use by running") for text in events)


@pytest.mark.ray
def test_a_slow_start_scaling_and_a_lost_node_on_a_shared_cluster(cluster, configure, monkeypatch):
    events = []
    config = configure("cluster={start_timeout: 25, reward: {workers: 2, resources: {slot: 1}}}")
    monkeypatch.setitem(reporting._FIRST_SLOW_SECONDS, "start", 1)
    attempts = []

    async def attempt():
        attempts.append([kind for kind, _ in events])
        pool = workers.pool(REWARD)
        if len(attempts) == 1:
            workers.scale({"reward": 1})
            await until(lambda: free_slots() == 1)
            # Another job has all of the only node that is left.
            cluster.add("second", resources={"slot": 1, "second": 1})
            await taken.acquire(lambda: {("reward", 0): {"slot": 1, "second": 1}})
            cluster.kill("first")
            await until(lambda: ray.cluster_resources()["slot"] == 1)
        await pool.call(remote_call(Actor.use_threads, 1), Label("a call"))

    async def play():
        job = asyncio.create_task(workers.run(attempt))
        await until(lambda: job.done() or any("in use by other" in text for _, text in events))
        taken.release()
        await job

    with Progress(config.run, lambda *event: events.append(event)) as progress:
        taken = Reservation("other", progress, 25)
        workers = Workers(
            StartContext(config), place(config, ["reward"], cluster_nodes()), cluster.connection, progress
        )
        asyncio.run(play())
    assert set(attempts[0]) == {"slow"} and "still needs reward" in events[0][1]
    assert len(attempts) == 2 and any("reward 0 had no place" in text and "queues again" in text for _, text in events)
    nodes.until(lambda: free_slots() == 1, 30)
