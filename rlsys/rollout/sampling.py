"""The `sample` proposer."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from rlsys.config.schema import RolloutConfig
from rlsys.errors import RunError
from rlsys.policies.tokenizer import Tokenizer
from rlsys.rollout.decoders import Decoder
from rlsys.trajectory import TEXT, Request, Segment, Steps, Trajectory


@dataclass(frozen=True)
class Sampler:
    """Top-p, top-k and the minimum length shape what is drawn, and never the log-probability that is recorded."""

    logits: Callable[[Tensor], Tensor]  # from hidden states to [rows, classes]
    tokenizer: Tokenizer
    config: RolloutConfig
    greedy: bool = False

    def propose(self, decoder: Decoder, requests: Sequence[Request], width: int) -> list[tuple[Trajectory, ...]]:
        """`width` trajectories for each request. Its seed alone fixes its random numbers, whatever is beside it."""
        limit, rows = self.config.max_new_tokens, len(requests) * width
        draws = np.concatenate([np.random.default_rng(r.seed).random((width, limit), np.float32) for r in requests])
        tokens, logprobs = np.zeros((rows, limit), np.int32), np.zeros((rows, limit), np.float32)
        lengths, live = np.zeros(rows, np.int64), np.arange(rows)
        hidden = decoder.start()
        for step in range(limit):
            may_end = step >= self.config.min_new_tokens
            chosen, scores = self._choose(hidden, torch.from_numpy(draws[live, step]).to(hidden.device), may_end)
            tokens[live, step], logprobs[live, step] = chosen.cpu().numpy(), scores.cpu().numpy()
            if not np.isfinite(logprobs[live, step]).all():
                raise RunError("the policy's logits are not finite; if training diverged, lower optimizer.lr")
            lengths[live] += 1
            kept = np.flatnonzero([not (may_end and self._ends(tokens[row, : step + 1])) for row in live])
            live = live[kept]
            if not len(live) or step == limit - 1:
                break
            hidden = decoder.advance(kept, chosen[kept])
        truncated = np.isin(np.arange(rows), live)
        trajectories = [
            self._trajectory(requests[row // width].tokens, tokens[row, :end], logprobs[row, :end], truncated[row])
            for row, end in enumerate(lengths)
        ]
        return [tuple(trajectories[start : start + width]) for start in range(0, rows, width)]

    def _choose(self, hidden: Tensor, draws: Tensor, may_end: bool) -> tuple[Tensor, Tensor]:
        logprobs = self.logits(hidden).log_softmax(-1)
        proposal = logprobs
        if not may_end:
            proposal = logprobs.clone()
            proposal[:, self.tokenizer.end_ids] = -torch.inf
        chosen = proposal.argmax(-1) if self.greedy else draw(proposal, draws, self.config.top_p, self.config.top_k)
        return chosen, logprobs.gather(-1, chosen[:, None])[:, 0]

    def _ends(self, tokens: np.ndarray) -> bool:
        return int(tokens[-1]) in self.tokenizer.end_ids or any(self._completes(tokens, s) for s in self.config.stop)

    def _completes(self, tokens: np.ndarray, stop: str) -> bool:
        """Whether the last token finished one more `stop`. A string spans at most as many tokens as it has bytes."""
        tail = tokens[-len(stop.encode()) - 2 :].tolist()
        now, before = (self.tokenizer.decode(ids, special=True) for ids in (tail, tail[:-1]))
        return now.rfind(stop) > before.rfind(stop)

    def _trajectory(self, prompt: np.ndarray, chosen: np.ndarray, logprobs: np.ndarray, truncated: bool) -> Trajectory:
        steps = Steps(len(prompt) - 1 + np.arange(len(chosen)), chosen[:, None].copy(), logprobs[:, None].copy())
        # The last token predicts nothing, so it is no input.
        segment = Segment(np.concatenate([prompt, chosen[:-1]]), {TEXT: steps})
        return Trajectory((segment,), self._text(chosen.tolist(), truncated), bool(truncated))

    def _text(self, chosen: list[int], truncated: bool) -> str:
        if chosen[-1] in self.tokenizer.end_ids:
            return self.tokenizer.decode(chosen[:-1])
        text = self.tokenizer.decode(chosen)
        if truncated:
            return text
        # The token that finished a stop string may run on past it.
        before = self.tokenizer.decode(chosen[:-1]).rstrip("\N{REPLACEMENT CHARACTER}")
        found = ((text.find(stop, max(0, len(before) - len(stop) + 1)), len(stop)) for stop in self.config.stop)
        return text[: min((at + size for at, size in found if at >= 0), default=len(text))]


def draw(logits: Tensor, uniforms: Tensor, top_p: float = 1.0, top_k: int | None = None) -> Tensor:
    """One class for each row of [rows, classes], by inverse CDF of `uniforms` [rows] in [0, 1)."""
    classes = None
    if top_k is not None or top_p < 1:
        logits, classes = logits.topk(min(top_k or logits.shape[-1], logits.shape[-1]))
    cdf = logits.softmax(-1).cumsum_(-1)
    mass = cdf[:, -1:]
    if top_p < 1:
        mass = cdf.gather(-1, (cdf < top_p * mass).sum(-1, keepdim=True))
    # Strictly below the mass, so that rounding cannot reach a class that was cut off.
    target = torch.minimum(uniforms[:, None] * mass, torch.nextafter(mass, torch.zeros_like(mass)))
    chosen = torch.searchsorted(cdf, target, right=True).clamp_(max=cdf.shape[-1] - 1)
    return (chosen if classes is None else classes.gather(-1, chosen))[:, 0]
