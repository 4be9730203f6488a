"""What a piece of work for a pool comes with: its words, its time limit, and what its worker must have had first."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic

from rlsys.cluster.actors import A
from rlsys.cluster.remote import Call

_MOST_NAMED = 8  # of a call's prompts


@dataclass(frozen=True)
class Limit:
    """A call's time limit. The driver keeps it, since a call that never returns may not let go of its process."""

    seconds: float
    key: str  # of the config


@dataclass(frozen=True)
class Label:
    """What messages call a piece of work."""

    what: str  # as "the reward math"
    prompts: Sequence[str | int] = ()  # their ids

    def __str__(self) -> str:
        return f"{self.what} on {self._ids(repr)}" if self.prompts else self.what

    def at(self, worker: str) -> str:
        """Returns the words for a job that waits for `worker` to do this."""
        return f"{worker}, {self._ids(str)} ({self.what})" if self.prompts else f"{worker} ({self.what})"

    def _ids(self, spell: Callable[[object], str]) -> str:
        others = " and others" if len(self.prompts) > _MOST_NAMED else ""
        return f"prompt {', '.join(map(spell, self.prompts[:_MOST_NAMED]))}{others}"


@dataclass(frozen=True)
class Setup(Generic[A]):
    """A call that a worker must have had before some work, such as loading weights. It gets it once."""

    key: str  # equal for calls that do the same
    call_after: Callable[[str | None], Call[A, None]]  # takes the key of the worker's last setup, if that is known
