import pytest

from rlsys import InputError
from rlsys.cluster.placement import Node, check_store, place, store_bytes, unit_size

ROLES = ("learner", "rollout", "reference", "reward")


def each(field, config, *nodes):
    return [getattr(placement, field) for placement in place(config, ROLES, nodes).values()]


def test_any_number_of_workers_fits_the_cores(configure):
    config = configure("cluster.rollout.workers=16", "cluster.learner.workers=2")
    assert each("threads", config, Node(2)) == [1, 1, 2, 1]
    assert sum(p.workers * p.cpus for p in place(config, ROLES, [Node(2)]).values()) < 2
    assert each("cpus", configure("cluster.learner.cpus=2"), Node(2)) == [2, 0, 0, 0]


def test_roles_that_overlap_split_the_cores(configure):
    assert each("threads", configure(), Node(12)) == [12, 12, 12, 1]
    assert each("threads", configure("sync.offset=1"), Node(12)) == [4, 4, 4, 1]


@pytest.mark.parametrize(
    ("cards", "ranks", "expected"), [(0, 1, [0, 0, 0, 0]), (1, 1, [0.6, 0.2, 0.2, 0]), (8, 4, [1, 1, 1, 0])]
)
def test_automatic_gpus(configure, cards, ranks, expected):
    assert each("gpus", configure(f"cluster.learner.workers={ranks}"), Node(8, cards)) == expected


def test_auto_takes_what_is_left_of_a_card_and_never_falls_back_to_cpus(configure):
    assert each("gpus", configure("cluster.rollout.gpus=0.3"), Node(8, 1)) == [0.35, 0.3, 0.35, 0]
    with pytest.raises(InputError, match=r"cluster\.rollout\.gpus: other roles take all 1 GPUs"):
        place(configure("cluster.learner.gpus=1"), ROLES, [Node(8, 1)])


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("cluster.rollout={workers: 3, cpus: 3}", r"cluster.rollout.cpus: the job asks for 9 CPUs .* has 8"),
        ("cluster.learner.cpus=6", r"cluster.learner.cpus: .* \(at most 4 on a node\)"),
        ("cluster.rollout={workers: 3, gpus: 1}", r"cluster.rollout.gpus: the job asks for 3 GPUs .* has 2"),
        ("cluster.learner.workers=3", "cluster.learner.workers: 3 ranks need a GPU each, and the cluster has 2"),
    ],
)
def test_asking_for_too_much_says_what_was_asked_and_what_exists(configure, override, message):
    with pytest.raises(InputError, match=message):
        place(configure(override), ROLES, [Node(4, 1), Node(4, 1)])


def test_the_object_store_must_hold_the_versions(configure):
    nodes = [Node(4, store_bytes=10e9)]
    check_store(store_bytes(configure(), 10**9, gpus=False), nodes)
    with pytest.raises(InputError, match=r"need 16\.00 GB .* has 10\.00 GB"):
        check_store(store_bytes(configure("sync.offset=2"), 10**9, gpus=False), nodes)


def test_work_units(configure):
    assert unit_size(configure("cluster.rollout.workers=3"), 8, 4) == 3
    assert unit_size(configure("rollout.max_sequences=10"), 8, 4) == 2
    assert unit_size(configure("rollout.max_sequences=2"), 8, 4) == 1
