"""One order of forward and backward passes for all ranks, whose shares each have an order of their own.

At ZeRO stage 2 every backward pass is a collective, and at stage 3 every forward pass too.
"""

from collections import deque
from collections.abc import Callable, Sequence

from rlsys.model.tree.packing import Direction, MicroBatch

Schedule = list[tuple[Direction, MicroBatch]]


def common_order(orders: Sequence[Sequence[Direction]]) -> list[Direction]:
    """Returns an order that holds each of the ranks' `orders`, and one pass each way at least.

    It goes forward whenever a rank does: the others can always start a filler, but may have nothing to take backward.
    """
    remaining = [deque(order) for order in orders]
    common = []
    while any(remaining):
        due = {order[0] for order in remaining if order}
        common.append(Direction.FORWARD if Direction.FORWARD in due else Direction.BACKWARD)
        for order in remaining:
            if order and order[0] is common[-1]:
                order.popleft()
    common = common or [Direction.FORWARD]
    return common + [Direction.BACKWARD] * (2 * common.count(Direction.FORWARD) - len(common))


def fill_up(schedule: Schedule, common: Sequence[Direction], make_filler: Callable[[], MicroBatch]) -> Schedule:
    """Returns one rank's `schedule` in the `common` order, with a filler wherever it has nothing to do."""
    remaining = deque(schedule)
    fillers = []  # that have gone forward, and not yet backward
    filled = []
    for direction in common:
        if remaining and remaining[0][0] is direction:
            filled.append(remaining.popleft())
        elif direction is Direction.FORWARD:
            fillers.append(make_filler())
            filled.append((direction, fillers[-1]))
        else:
            filled.append((direction, fillers.pop()))
    return filled
