"""Which groups a streaming run may start, and which its next batch may take. Plain counting, without any waiting."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field


@dataclass
class Window:
    """The groups that have been started, and that no batch has taken. Places are started in their order.

    A group that is started at version v has no older token, so its *deadline* is batch v + `offset`. No more are
    started than the batches up to there can take, and no batch is formed that would leave too many for an earlier
    deadline. So every group meets its own.
    """

    size: int  # of a batch
    offset: int
    next_place: int
    starts: dict[int, int] = field(default_factory=dict)  # by place, the version at which it was started

    def has_room(self, version: int) -> bool:
        """Returns whether another group may start while the learner has that `version`."""
        return self.next_place < (version + self.offset + 1) * self.size

    def start(self, version: int) -> int:
        """Adds a group that starts at that `version`, and returns its place."""
        place = self.next_place
        self.starts[place] = version
        self.next_place += 1
        return place

    def choose(self, batch: int, finished: Sequence[int]) -> list[int] | None:
        """Returns the places for a batch, or None if it must wait. `finished` is in the order in which they did.

        The earliest deadlines go first, and among equal ones those that finished first.
        """
        chosen = sorted(finished, key=self.starts.__getitem__)[: self.size]
        if len(chosen) < self.size:
            return None
        left = Counter(self.starts.values()) - Counter(self.starts[place] for place in chosen)
        due = 0
        for version in sorted(left):
            due += left[version]
            if due > (version + self.offset - batch) * self.size:
                return None
        return sorted(chosen)

    def remove(self, places: Sequence[int]) -> None:
        """Removes the groups that a batch has taken."""
        for place in places:
            del self.starts[place]
