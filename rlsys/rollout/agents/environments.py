"""The interface of an environment for episodes of several turns."""

from collections.abc import Awaitable
from dataclasses import dataclass
from typing import Protocol

from rlsys.trajectory import Messages


@dataclass(frozen=True)
class Reply:
    """An environment's answer to one turn. Without an observation, the episode ends.

    In a chat, an observation that is text becomes a user's message. The rewards of an episode's replies add up.
    """

    observation: str | Messages | None = None
    reward: float | None = None


class Environment(Protocol):
    """One episode. `env.fn` makes it, and gets whichever of `prompt`, `seed` and the row's columns it names.

    If it has a method `close`, plain or async, that is called when the episode ends, however it ends.
    """

    def step(self, text: str) -> Reply | Awaitable[Reply]:
        """Takes the text of the policy's turn, and returns a `Reply`. It may be `async`."""
