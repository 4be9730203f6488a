"""Generating completions, which end on their own."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from rlsys.config.schema import RolloutConfig
from rlsys.policies.policy import Policy
from rlsys.policies.tokenizer import Tokenizer
from rlsys.rollout.candidates import Candidates, Proposer
from rlsys.rollout.decoders import branching_decoder, growing_decoder
from rlsys.rollout.diagnostics import Proposal, diagnose
from rlsys.trajectory import TEXT, Picture, Request, Segment, Trajectory


@dataclass(frozen=True)
class TextWriter:
    policy: Policy
    tokenizer: Tokenizer
    config: RolloutConfig
    budget: int

    def limit(self, requests: Sequence[Request]) -> int:
        return self.config.max_new_tokens

    def write(
        self, requests: Sequence[Request], proposer: Proposer, logits: Callable[[Tensor], Tensor]
    ) -> list[Proposal]:
        with self.policy.holding({picture.key: picture for request in requests for picture in request.pictures}):
            rows = self._grow(requests, proposer, logits)
            pictures = [[self.policy.portable(picture) for picture in request.pictures] for request in requests]
        returned, scores = proposer.results()
        proposals = []
        for index, request in enumerate(requests):
            trajectories = tuple(
                self._trajectory(request.tokens, pictures[index], rows, row) for row in returned[index]
            )
            diagnostics = diagnose(rows, returned[index], None if scores is None else scores[index])
            proposals.append(Proposal(trajectories, diagnostics))
        return proposals

    def _grow(self, requests: Sequence[Request], proposer: Proposer, logits: Callable[[Tensor], Tensor]) -> Candidates:
        make = branching_decoder if proposer.branches else growing_decoder
        decoder = make(self.policy, [request.tokens for request in requests], proposer.width, self.budget)
        rows, hidden = Candidates(proposer, len(requests), self.config.max_new_tokens), decoder.start()
        for length in range(1, self.config.max_new_tokens + 1):
            may_end = length > self.config.min_new_tokens
            parents, tokens = rows.grow(
                logits(hidden), self.tokenizer.banned_ids + ([] if may_end else self.tokenizer.end_ids)
            )
            for row in rows.live[~rows.ended[rows.live]] if may_end else ():
                rows.ended[row] = self.ends(rows.tokens[row, :length])
            kept = rows.keep_wanted()
            if not len(kept) or length == self.config.max_new_tokens:
                break
            hidden = decoder.advance(parents[kept], tokens[kept])
        return rows

    def _trajectory(self, prompt: np.ndarray, pictures: list[Picture], rows: Candidates, row: int) -> Trajectory:
        chosen, logprobs = (part[row, : rows.lengths[row]] for part in (rows.tokens, rows.logprobs))
        segment, truncated = Segment.continuing(prompt, TEXT, chosen, logprobs, pictures=pictures), not rows.ended[row]
        return Trajectory((segment,), self.text(chosen.tolist(), truncated), truncated)

    def ends(self, tokens: np.ndarray) -> bool:
        return int(tokens[-1]) in self.tokenizer.end_ids or any(self._completes(tokens, s) for s in self.config.stop)

    def _completes(self, tokens: np.ndarray, stop: str) -> bool:
        """Whether the last token finished one more `stop`. A string spans at most as many tokens as it has bytes."""
        tail = tokens[-len(stop.encode()) - 2 :].tolist()
        now, before = (self.tokenizer.decode(ids, special=True) for ids in (tail, tail[:-1]))
        return now.rfind(stop) > before.rfind(stop)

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
