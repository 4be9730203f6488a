from hypothesis import given
from hypothesis import strategies as st

from rlsys.cluster.schedule import Schedule


def test_versions():
    def versions(schedule):
        return [schedule.version(batch) for batch in range(9)]

    assert versions(Schedule()) == list(range(9))
    assert versions(Schedule(offset=2)) == [0, 0, 0, 1, 2, 3, 4, 5, 6]
    assert versions(Schedule(interval=3)) == [0, 0, 0, 3, 3, 3, 6, 6, 6]
    assert versions(Schedule(interval=3, offset=2)) == [0, 0, 0, 0, 0, 3, 3, 3, 6]
    assert versions(Schedule(offline=True)) == [0] * 9
    assert versions(Schedule(interval=3, offset=1, first=4))[4:] == [4, 4, 4, 6, 6]


@given(
    st.builds(Schedule, st.integers(1, 7), st.integers(0, 9), st.booleans(), first=st.integers(0, 20)),
    st.integers(0, 50),
)
def test_exactly_the_versions_still_to_be_used_are_kept_and_they_are_few(schedule, batch):
    batch += schedule.first
    later = {schedule.version(other) for other in range(batch, batch + 50)}
    assert schedule.needed(batch) == sorted(version for version in later if version <= batch)
    assert len(schedule.needed(batch)) <= schedule.most_versions
    assert {schedule.version(other) for other in schedule.startable(batch, 99)} <= set(schedule.needed(batch))
