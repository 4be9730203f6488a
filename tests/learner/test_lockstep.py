import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from rlsys.learner.lockstep import common_order, fill_up
from rlsys.model.tree.packing import Direction

# A pass is the list of the passes that continue it.
passes = st.recursive(st.just([]), lambda inner: st.lists(inner, max_size=3), max_leaves=8)


def schedule(forest):
    order = []
    for continuations in forest:
        micro = object()
        order += [(Direction.FORWARD, micro), *schedule(continuations), (Direction.BACKWARD, micro)]
    return order


@given(st.lists(passes, min_size=1, max_size=4))
def test_all_ranks_go_the_same_way_and_each_keeps_its_own_order(forests):
    schedules = list(map(schedule, forests))
    common = common_order([[direction for direction, _ in own] for own in schedules])
    for own in schedules:
        filled = fill_up(own, common, object)
        assert [direction for direction, _ in filled] == common != []
        assert [entry for entry in filled if entry in own] == own
        for _, micro in filled:
            assert [direction for direction, other in filled if other is micro] == list(Direction)


def test_fillers_do_not_pile_up():
    forests = [[[[]] * continuations] * (60 // (continuations + 1)) for continuations in (0, 1, 2, 4)]
    common = common_order([[direction for direction, _ in schedule(forest)] for forest in forests])
    depths = np.cumsum([1 if direction is Direction.FORWARD else -1 for direction in common])
    assert depths.max() <= 2 and common.count(Direction.FORWARD) < 1.5 * 60
