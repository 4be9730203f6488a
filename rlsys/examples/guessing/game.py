"""A game of several turns, as an example of an environment."""

import re

from rlsys import Reply


class Guessing:
    def __init__(self, number: str) -> None:
        self._number = int(number)

    def step(self, text: str) -> Reply:
        if not (found := re.search(r"\d+", text)):
            return Reply(reward=-0.5)
        if (guess := int(found[0])) == self._number:
            return Reply(reward=1.0)
        return Reply("Higher." if guess < self._number else "Lower.", reward=-0.1)
