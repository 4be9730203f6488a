"""What the token loop asks of a decoder, which runs the model on a batch of rows and holds their cache."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from torch import Tensor

from rlsys.trajectory import Instruction


@dataclass(frozen=True)
class Arrival:
    """The rows of one request as they join the batch."""

    sequences: Sequence[np.ndarray]  # equally long
    instruction: Instruction | None = None
    group: int = 0  # equal for rows that are likely to start alike, such as the episodes of one prompt


class Decoder(Protocol):
    """A batch of rows that join, grow, fork and leave. The rows of a request stay next to each other."""

    @property
    def hidden(self) -> Tensor:
        """The last hidden state of each row, [rows, width]."""

    def cost(self, prefix: int, added: int, width: int) -> float:
        """Returns the share of the cache's budget that `width` rows take, which each add `added` tokens to a prefix."""

    def join(self, arrivals: Sequence[Arrival]) -> list[int]:
        """Adds rows after the present ones. Returns for each arrival how many tokens had to be computed."""

    def select(self, parents: np.ndarray) -> None:
        """Replaces the rows by copies of their `parents`. Rows that are nobody's parent leave."""

    def advance(self, tokens: np.ndarray) -> None:
        """Adds one token to each row."""

    def keep(self, row: int, key: Hashable) -> None:
        """Keeps a row's sequence for a later `join` that starts as it does, for as long as the budget allows."""

    def forget(self, key: Hashable) -> None:
        """Stops keeping what is kept under `key`, if anything is."""

    def clear(self) -> None:
        """Drops all rows, and all that is kept."""
