"""The `grouped_beam` and `beam` proposers (arXiv 2610.01019)."""

import numpy as np

from rlsys.errors import RunError
from rlsys.rollout.proposers.params import Search

NO_TOKEN = -1


class BeamSearch:
    """The search for one prompt. Its groups choose in order, and each pays for the tokens that earlier ones chose."""

    def __init__(self, width: int, settings: Search) -> None:
        self._settings = settings
        self._scores = np.full((width // settings.beams, settings.beams), -np.inf)  # penalised, and best first
        self._scores[:, 0] = 0

    def choose(self, live: list[int], tokens: np.ndarray, logprobs: np.ndarray) -> tuple[np.ndarray, ...]:
        """Returns each beam's parent, its next token (NO_TOKEN if the parent has ended) and that one's log-probability.

        It takes the likeliest `tokens` [live, options] of the beams that are `live`, with their `logprobs`. Earlier
        groups penalise fewer tokens than there are beams in all, so that many options are enough.
        """
        groups, beams = self._scores.shape
        count = tokens.shape[1]
        options = np.full((groups * beams, count), NO_TOKEN)
        gains = np.full(options.shape, -np.inf)
        gains[:, 0] = 0  # a beam that has ended goes on as it is, once
        options[live] = tokens
        gains[live] = logprobs
        totals = (self._scores.reshape(-1, 1) + gains).reshape(groups, -1)

        picks = np.empty((groups, beams), np.int64)  # among the options of each group
        taken = np.empty(0, np.int64)
        for group, group_options in enumerate(options.reshape(groups, -1)):
            if group:
                repeats = (group_options[:, None] == taken).sum(1)
                totals[group] -= self._settings.penalty * repeats / (group * beams)
            best = picks[group] = np.argsort(-totals[group], stable=True)[:beams]
            self._scores[group] = totals[group, best]
            chosen = group_options[best]
            taken = np.append(taken, chosen[(chosen != NO_TOKEN) & (self._scores[group] > -np.inf)])
        flat = (picks + beams * count * np.arange(groups)[:, None]).ravel()
        return flat // count, options.ravel()[flat], gains.ravel()[flat]

    def end_segment(self) -> np.ndarray:
        """Returns each beam's parent for the next segment, which is itself unless the search commits."""
        rows = np.arange(self._scores.size)
        if not self._settings.commits:
            return rows
        self._scores[:, 1:] = -np.inf
        return rows - rows % self._settings.beams

    @property
    def returned(self) -> list[int]:
        """The beams that make up the result. Once they have ended no other can overtake them, as scores only fall."""
        return [row for row in range(self._scores.size) if row % self._settings.beams < self._settings.returned]

    def scores(self) -> np.ndarray:
        """Returns the scores of the `returned` beams. Raises RunError if one of them is impossible."""
        scores = self._scores.ravel()[self.returned]
        if not np.isfinite(scores).all():
            raise RunError("rollout.group_size: the search found fewer different candidates than this")
        return scores
