"""Where a completion ends, and what its text is. Both engines go by this."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from rlsys.config.schema import RolloutConfig
from rlsys.policies.tokenizer import Tokenizer
from rlsys.trajectory import TEXT, Picture, Segment, Trajectory


@dataclass(frozen=True)
class Completions:
    tokenizer: Tokenizer
    config: RolloutConfig

    def end(self, tokens: np.ndarray, checked: int = 0) -> int | None:
        """The length at which `tokens` end, if they do. The first `checked` are known not to."""
        lengths = range(max(checked, self.config.min_new_tokens) + 1, len(tokens) + 1)
        return next((length for length in lengths if self.ends(tokens[:length])), None)

    def ends(self, tokens: np.ndarray) -> bool:
        return int(tokens[-1]) in self.tokenizer.end_ids or any(self._completes(tokens, s) for s in self.config.stop)

    def trajectory(
        self, prompt: np.ndarray, pictures: Sequence[Picture], chosen: np.ndarray, logprobs: np.ndarray, *, ended: bool
    ) -> Trajectory:
        segment = Segment.continuing(prompt, TEXT, chosen, logprobs, pictures=pictures)
        return Trajectory((segment,), self.text(chosen.tolist(), not ended), not ended)

    def text(self, chosen: list[int], truncated: bool) -> str:
        if chosen[-1] in self.tokenizer.end_ids:
            return self.tokenizer.decode(chosen[:-1])
        text = self.tokenizer.decode(chosen)
        if truncated:
            return text
        # The token that finished a stop string may run on past it.
        before = self.tokenizer.decode(chosen[:-1]).rstrip("\N{REPLACEMENT CHARACTER}")
        found = ((text.find(stop, max(0, len(before) - len(stop) + 1)), len(stop)) for stop in self.config.stop)
        return text[: min((at + size for at, size in found if at >= 0), default=len(text))]

    def _completes(self, tokens: np.ndarray, stop: str) -> bool:
        """Whether the last token finished one more `stop`. A string spans at most as many tokens as it has bytes."""
        tail = tokens[-len(stop.encode()) - 2 :].tolist()
        now, before = (self.tokenizer.decode(ids, special=True) for ids in (tail, tail[:-1]))
        return now.rfind(stop) > before.rfind(stop)
