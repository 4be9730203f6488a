"""One order of forward and backward passes for all ranks, whose shares each have an order of their own.

At ZeRO stage 2 every backward pass is a collective, and at stage 3 every forward pass too.
"""

from collections import deque
from collections.abc import Callable, Sequence

from rlsys.model.tree.packing import Direction, MicroBatch

Schedule = list[tuple[Direction, MicroBatch]]


def common_order(orders: Sequence[Sequence[Direction]]) -> list[Direction]:
    """Returns an order that holds each of the ranks' `orders`, and one pass each way at least.

    A rank can always start a filler, but can go backward out of turn only with a filler that it has started. So the
    order goes backward whenever all ranks can, which also keeps few fillers open.
    """
    remaining = [deque(order) for order in orders]
    open_fillers = [0] * len(orders)
    common = []
    while any(remaining) or any(open_fillers):
        due = [order[0] if order else None for order in remaining]
        all_can = all(own is Direction.BACKWARD or fillers for own, fillers in zip(due, open_fillers, strict=True))
        direction = Direction.BACKWARD if all_can else Direction.FORWARD
        common.append(direction)
        for rank, own in enumerate(due):
            if own is direction:
                remaining[rank].popleft()
            else:
                open_fillers[rank] += 1 if direction is Direction.FORWARD else -1
    return common or list(Direction)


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
