"""The staleness bound of streaming, under any order of events."""

from hypothesis import given, settings
from hypothesis import strategies as st

from rlsys.training.window import Window


def test_the_first_finished_groups_are_taken_until_a_slow_one_is_due():
    window = Window(size=2, offset=2, next_place=0)
    while window.has_room(0):
        window.start(0)
    assert window.next_place == 6 and window.choose(0, [5]) is None
    assert window.choose(0, [5, 3, 1]) == [3, 5]
    window.remove([3, 5])
    assert [window.start(1), window.start(1)] == [6, 7] and not window.has_room(1)
    # Two of the four that are due at batch 2 must go now, however early the later ones have finished.
    assert window.choose(1, [6, 7, 1]) is None
    assert window.choose(1, [6, 7, 1, 4]) == [1, 4]


def test_later_groups_overtake_where_the_workers_held_fewer_than_the_bound():
    window = Window(size=1, offset=3, next_place=0)
    slow = window.start(0)
    for batch in range(3):
        fast = window.start(batch)
        assert window.choose(batch, [fast]) == [fast]
        window.remove([fast])
    fast = window.start(3)
    assert window.choose(3, [fast]) is None and window.choose(3, [fast, slow]) == [slow]


@settings(max_examples=300)
@given(st.integers(1, 4), st.integers(0, 5), st.integers(1, 25), st.randoms(use_true_random=False))
def test_every_group_is_trained_once_and_in_time(size, offset, capacity, chance):
    window, steps = Window(size, offset, next_place=0), 12
    running, finished, trained, version, training = [], [], [], 0, False
    while version < steps:
        while window.has_room(version) and window.next_place < steps * size and len(running) < capacity:
            running.append(window.start(version))
        assert window.next_place - version * size <= (offset + 1) * size
        if not training and (places := window.choose(version, finished)):
            assert len(places) == size and all(version - window.starts[place] <= offset for place in places)
            window.remove(places)
            finished = [place for place in finished if place not in places]
            trained, training = trained + places, True
        elif training and (not running or chance.random() < 0.3):
            version, training = version + 1, False
        else:
            assert running, "the learner waits for nothing"
            finished.append(running.pop(chance.randrange(len(running))))
    assert sorted(trained) == list(range(steps * size))
