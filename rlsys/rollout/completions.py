"""Where a completion ends, and what its text is. Both engines go by this."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from rlsys.config.schema import RolloutConfig
from rlsys.model.chat.thinking import split_thinking
from rlsys.model.tokenizer import Tokenizer
from rlsys.trajectory import IMAGE_TAG, TEXT, Picture, Request, Response, Segment, Trajectory


@dataclass(frozen=True)
class Completions:
    """Finds where generated tokens end, and turns them into trajectories with their text."""

    tokenizer: Tokenizer
    config: RolloutConfig

    def within(self, request: Request) -> "Completions":
        """Returns these rules with the request's own limit and stop strings."""
        config = self.config
        if request.max_new_tokens is None and not request.stop:
            return self
        most = min(config.max_new_tokens, request.max_new_tokens or config.max_new_tokens)
        least = min(config.min_new_tokens, most)
        limited = replace(config, max_new_tokens=most, min_new_tokens=least, stop=[*config.stop, *request.stop])
        return replace(self, config=limited)

    def banned(self, steps: int) -> Sequence[int]:
        """Returns the tokens that may not be chosen after this many `steps`."""
        tokenizer = self.tokenizer
        return tokenizer.banned_ids + tokenizer.end_ids if steps < self.config.min_new_tokens else tokenizer.banned_ids

    def end(self, tokens: list[int], checked: int = 0) -> int | None:
        """Returns the length at which `tokens` end, or None. No end lies within the first `checked` of them."""
        lengths = range(max(checked, self.config.min_new_tokens) + 1, len(tokens) + 1)
        return next((length for length in lengths if self.ends(tokens[:length])), None)

    def ends(self, tokens: list[int]) -> bool:
        """Whether the last of `tokens` is an end token, or completes a stop string."""
        is_end_token = tokens[-1] in self.tokenizer.end_ids
        return is_end_token or any(self._completes(tokens, stop) for stop in self.config.stop)

    def trajectory(
        self, prompt: np.ndarray, pictures: Sequence[Picture], chosen: np.ndarray, logprobs: np.ndarray, *, ended: bool
    ) -> Trajectory:
        """Returns the trajectory for the tokens `chosen` after `prompt`. Unless it `ended`, it counts as truncated."""
        segment = Segment.continuing(prompt, TEXT, chosen, logprobs, pictures=pictures)
        return self.with_text(segment, prompt, [chosen.tolist()], ended=ended)

    def with_text(self, segment: Segment, prompt: np.ndarray, pieces: list[list[int]], *, ended: bool) -> Trajectory:
        """Returns the segment as a trajectory. `pieces` are its chosen tokens, cut at each image that it drew."""
        *earlier, last = pieces
        stopped = ended and last[-1] not in self.tokenizer.end_ids
        if last and last[-1] in self.tokenizer.end_ids:
            last = last[:-1]

        def text_by(decode: Callable[[list[int]], str]) -> str:
            return IMAGE_TAG.join([*map(decode, earlier), self._up_to_stop(last, decode) if stopped else decode(last)])

        text = text_by(self.tokenizer.decode_reply)
        answer = split_thinking(self.tokenizer.open_thinking(prompt) + text)[1]
        plain_answer = IMAGE_TAG.join(map(self.tokenizer.without_special_tokens, answer.split(IMAGE_TAG)))
        stop = max((stop for stop in self.config.stop if stopped and text.endswith(stop)), key=len, default="")
        response = Response(text, answer, plain_answer, stop, finished=ended or not self._has_room_to_end)
        return Trajectory((segment,), text_by(self.tokenizer.decode), not ended, response=response)

    @property
    def _has_room_to_end(self) -> bool:
        """False where the config leaves no room for a token and then an end token, so the limit is the intended end."""
        return self.config.max_new_tokens > max(1, self.config.min_new_tokens)

    def _up_to_stop(self, chosen: list[int], decode: Callable[[list[int]], str]) -> str:
        """Returns the text up to the end of its stop string, since the token that finished it may run on past it."""
        text = decode(chosen)
        before = decode(chosen[:-1]).rstrip("\N{REPLACEMENT CHARACTER}")
        matches = ((text.find(stop, max(0, len(before) - len(stop) + 1)), len(stop)) for stop in self.config.stop)
        return text[: min((start + size for start, size in matches if start >= 0), default=len(text))]

    def _completes(self, tokens: list[int], stop: str) -> bool:
        """Whether the last token finished one more `stop`. A string spans at most as many tokens as it has bytes."""
        tail = tokens[-len(stop.encode()) - 2 :]
        now, before = (self.tokenizer.decode(ids, special=True) for ids in (tail, tail[:-1]))
        return now.rfind(stop) > before.rfind(stop)
