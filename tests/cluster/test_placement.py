import pytest

from rlsys import InputError
from rlsys.cluster.placement import Node, check_store, most_gpus, place, rescale
from rlsys.cluster.schedule import store_bytes
from rlsys.cluster.work_units import rollout_calls, unit_size
from tests import games

ROLES = ("learner", "rollout", "reference", "reward")


def each(field, config, *nodes):
    return [getattr(placement, field) for placement in place(config, ROLES, nodes).values()]


def test_any_number_of_workers_fits_the_cores(configure):
    config = configure("cluster.rollout.workers=16", "cluster.learner.workers=2")
    assert each("threads", config, Node(2)) == [1, 1, 2, 1]
    assert sum(placement.workers * placement.cpus for placement in place(config, ROLES, [Node(2)]).values()) < 2
    assert each("cpus", configure("cluster.learner.cpus=2"), Node(2)) == [2, 0, 0, 0]


def test_roles_that_overlap_split_the_cores(configure):
    assert each("threads", configure(), Node(12)) == [12, 12, 12, 1]
    assert each("threads", configure("sync.offset=1"), Node(12)) == [4, 4, 4, 1]


def gpu_shares(config, *nodes):
    """For learner, rollout and reference: GPUs, or a colocated worker's share of each learner GPU, negated."""
    placements = place(config, ROLES, nodes).values()
    return [-placement.share if placement.colocated else placement.gpus for placement in placements][:3]


@pytest.mark.parametrize(
    ("count", "overrides", "expected"),
    [
        (0, [], [0, 0, 0]),
        (1, [], [1, -1, -1]),
        (1, ["cluster.learner.gpus=1", "cluster.rollout.workers=2"], [1, -0.5, -1]),
        (1, ["cluster.colocate=false"], [0.6, 0.2, 0.2]),
        (1, ["cluster.rollout.gpus=0.3"], [0.35, 0.3, 0.35]),
        (2, [], [1, 1, -1]),
        (8, ["cluster.learner.workers=4"], [1, 1, 1]),
        (8, ["cluster.learner.workers=4", "cluster.colocate=true"], [1, -1, -1]),
        (8, ["cluster={learner: {workers: 4}, rollout: {workers: 2}}", "rollout.tensor_parallel=2"], [1, 2, -1]),
        (8, ["cluster={learner: {workers: 8}, rollout: {workers: 4}}", "rollout.tensor_parallel=2"], [1, -1, -1]),
        (0, ["cluster={learner: {workers: 8}, colocate: true, wait_for_nodes: true}"], [1, -1, -1]),
    ],
)
def test_automatic_gpus(configure, count, overrides, expected):
    assert gpu_shares(configure(*overrides), Node(8, count)) == expected


def test_auto_never_falls_back_to_cpus(configure):
    with pytest.raises(InputError, match=r"cluster\.rollout\.gpus: other roles take all GPUs"):
        place(configure("cluster={learner: {gpus: 1}, colocate: false}"), ROLES, [Node(8, 1)])


def test_custom_resources_pin_a_role_to_a_type_of_node(configure):
    nodes = Node(8, 2, resources={"big": 1}), Node(4, resources={"cheap": 2})
    config = configure("cluster={learner: {resources: {big: 1}}, reference: {resources: {cheap: 1}}}")
    assert gpu_shares(config, *nodes) == [1, 1, 0] and each("threads", config, *nodes) == [8, 4, 4, 1]
    with pytest.raises(InputError, match=r"cluster.reward.resources: no node has all of"):
        place(configure("cluster.reward.resources={big: 1, cheap: 1}"), ROLES, nodes)


def test_a_cluster_that_grows_is_waited_for(configure):
    config = configure("cluster.rollout={workers: 3, gpus: 1, resources: {spot: 1}}")
    assert place(config, ROLES, [Node(0)], grows=True)["rollout"].demand == {"CPU": 0.001, "GPU": 1, "spot": 1}
    config.cluster.wait_for_nodes = False
    with pytest.raises(InputError, match="wait_for_nodes"):
        place(config, ROLES, [Node(0)], grows=True)


def test_scaling_shares_the_cores_anew_and_refuses_what_cannot_be_had(configure):
    def scaled(nodes, *overrides, **counts):
        return rescale(config := configure(*overrides), place(config, ROLES, nodes), counts, nodes, grows=False)

    assert str(scaled([Node(12)], rollout=3)["rollout"]) == "3 x (4 threads, 0 GPUs)"
    with pytest.raises(InputError, match="asks for 5 GPUs"):
        scaled([Node(12, 4)], rollout=3)
    with pytest.raises(InputError, match="room for 1 rollout workers, not 3"):
        scaled([Node(12, 1)], rollout=3)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("cluster.rollout={workers: 3, cpus: 3}", r"cluster.rollout.cpus: the job asks for 9 CPUs .* has 8"),
        ("cluster.learner.cpus=6", r"cluster.learner.cpus: .* \(at most 4 on a node\)"),
        ("cluster.rollout={workers: 3, gpus: 1}", r"cluster.rollout.gpus: the job asks for 3 GPUs .* has 2"),
        ("cluster.reward.resources.spot=0.5", r"cluster.reward.resources.spot: the job asks for 0.5 spot .* has 0"),
        ("rollout.tensor_parallel=2", "rollout.tensor_parallel: each shard needs a whole GPU"),
        ("cluster.learner.workers=3", "cluster.learner.workers: 3 ranks need a GPU each, and the cluster has 2"),
    ],
)
def test_asking_for_too_much_says_what_was_asked_and_what_exists(configure, override, message):
    with pytest.raises(InputError, match=message):
        place(configure(override), ROLES, [Node(4, 1), Node(4, 1)])


def test_the_object_store_must_hold_the_versions(configure):
    nodes = [Node(4, store_bytes=10e9)]
    placements = place(configure(), ROLES, nodes)
    check_store(store_bytes(configure(), 10**9, gpus=False), placements, nodes)
    with pytest.raises(InputError, match=r"need 16\.00 GB .* has 10\.00 GB"):
        check_store(store_bytes(configure("sync.offset=2"), 10**9, gpus=False), placements, nodes)


@pytest.mark.parametrize(
    ("override", "small_node_holds_weights"),
    [
        ("cluster.colocate=false", False),
        ("cluster.colocate=true", False),
        ("cluster.reference.gpus=0", False),
        ("cluster.rollout.gpus=0", True),
        ("cluster.learner.resources.small=1", True),
        ("cluster.rollout={gpus: 0, resources: {large: 1}}", False),
    ],
)
def test_only_the_stores_of_learner_and_rollout_nodes_count(configure, override, small_node_holds_weights):
    nodes = [Node(4, 0, 1e9, {"small": 1}), Node(64, 8, 100e9, {"large": 1})]
    placements = place(configure(override), ROLES, nodes)
    with pytest.raises(InputError, match=r"has 1\.00 GB" if small_node_holds_weights else r"has 100\.00 GB"):
        check_store(101 * 10**9, placements, nodes)


@pytest.mark.parametrize(
    ("overrides", "gpus"),
    [
        ([], [1, 1, 1]),
        (["cluster={learner: {gpus: 0}, rollout: {gpus: 0}, reference: {gpus: 0}}"], []),
        (["cluster={learner: {workers: 2}, rollout: {workers: 2}, colocate: true}"], [1, 1]),
        (["cluster={learner: {workers: 4}, colocate: true}", "rollout.tensor_parallel=2"], [2, 2]),
        (["cluster.reference.gpus=0.5", "rollout.tensor_parallel=4"], [1, 4, 0.5]),
    ],
)
def test_the_gpus_that_a_job_asks_of_an_autoscaler(configure, overrides, gpus):
    assert [bundle["GPU"] for bundle in most_gpus(configure(*overrides), ROLES)] == gpus


def test_work_units(configure):
    assert [unit_size(configure(), workers, 8, 4) for workers in (1, 2, 3)] == [8, 2, 2]
    assert unit_size(configure("rollout.units_per_worker=1"), 3, 8, 4) == 3
    assert unit_size(configure("rollout.max_sequences=10"), 1, 99, 4) == 10  # it fills the engine several times
    episodes = configure("rollout.max_sequences=32", f"env.fn={games.__file__}:Chatter")
    assert (rollout_calls(configure()), rollout_calls(episodes), unit_size(episodes, 1, 99, 4)) == (1, 32, 16)


STREAMING = "sync={streaming: true, offset: 2}"


@pytest.mark.parametrize(
    ("count", "override"),
    [(1, "cluster.colocate=auto"), (1, "cluster.colocate=false"), (4, "cluster.learner.workers=4")],
)
def test_streaming_is_refused_where_rollout_would_get_the_learners_gpu(configure, count, override):
    with pytest.raises(InputError, match=r"sync\.streaming: rollout and learner would share a GPU"):
        gpu_shares(configure(STREAMING, override), Node(8, count))
    assert gpu_shares(configure(STREAMING, override), Node(8, count + 2))[:2] == [1, 1]
    assert place(configure(STREAMING), ["rollout", "reward"], [Node(8, 1)])["rollout"].gpus == 1  # `rlsys eval`


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("cluster.colocate=true", "would share a GPU"),
        ("cluster={learner: {gpus: 0.5}, rollout: {gpus: 0.5}}", "would share a GPU"),
        ("sync.interval=2", "sync.interval: has no meaning with sync.streaming"),
        ("sync.offline=true", "sync.offline: has no meaning with sync.streaming"),
        ("rollout.proposer=beam", "the proposer beam has none"),
        ("algorithm.name=sft", "no meaning in supervised training"),
    ],
)
def test_what_streaming_cannot_do_is_refused_on_any_machine(configure, override, message):
    with pytest.raises(InputError, match=message):
        configure(STREAMING, override)
