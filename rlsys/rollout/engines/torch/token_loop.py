"""The token loop, for every kind and proposer. Each `step` admits requests, chooses for every row, and decodes."""

from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlsys.errors import RunError
from rlsys.model.policy import Policy
from rlsys.model.tree.prefix_tree import keys_and_rows
from rlsys.rollout.engines.torch.decoder import Decoder
from rlsys.rollout.engines.torch.generation import Generation, Proposal
from rlsys.rollout.proposers.params import SamplingParams
from rlsys.rollout.proposers.sampling import ban, require_finite, sample
from rlsys.trajectory import Group

_Row = tuple[Generation, int]  # with its member
_HEADROOM = 64  # a request is admitted only if all rows can then grow by this many tokens


class TokenLoop:
    """Decodes up to `max_rows` rows at once. Requests are admitted in their order, by rows and tokens alone.

    When the running ones outgrow the cache, the newest go back to the head of the queue, and continue from there.
    """

    def __init__(self, policy: Policy, decoder: Decoder, max_rows: int) -> None:
        self._policy = policy
        self._decoder = decoder
        self._max_rows = max_rows
        self.waiting: deque[Generation] = deque()
        self.running: list[Generation] = []  # in the order of the decoder's rows
        self._version = 0

    def restart(self, version: int) -> None:
        """Drops the cache, for another `version` of the weights. The running requests go on after a new prefill."""
        self._decoder.clear()
        self.waiting.extendleft(reversed(self.running))
        self.running = []
        self._version = version

    @torch.inference_mode()
    def abort(self, generation: Generation) -> None:
        """Takes out a request that has not finished."""
        if generation in self.waiting:
            self.waiting.remove(generation)
        elif generation in self.running:
            self._decoder.select(np.flatnonzero([owner is not generation for owner, _ in self._rows()]))
            self.running.remove(generation)
        self._forget(generation)

    @torch.inference_mode()
    def step(self) -> dict[Generation, Group | Exception]:
        """Takes every running request one step further, and returns the outcomes of those that have finished."""
        try:
            self._admit()
            finished = self._choose()
            self._decode()
        except BaseException:
            # A pass that broke off has left slots half written.
            self._decoder.clear()
            self.waiting.clear()
            self.running.clear()
            raise
        return {generation: _outcome(generation) for generation in finished}

    def _admit(self) -> None:
        """Prefills the requests at the head of the queue that have room. One always has room when it is alone."""
        admitted: list[Generation] = []
        rows = len(self._rows())
        cost = sum(self._cost(generation, _HEADROOM) for generation in self.running) if self.waiting else 0
        while self.waiting:
            rows += len(self.waiting[0].live)
            cost += self._cost(self.waiting[0], _HEADROOM)
            if (self.running or admitted) and (rows > self._max_rows or cost > 1):
                break
            admitted.append(self.waiting.popleft())
        if not admitted:
            return
        candidates = (candidate for generation in admitted for candidate in generation.candidates)
        contents = {key: item for candidate in candidates for key, item in candidate.contents.items()}
        with self._policy.holding(contents):
            computed = self._decoder.join([generation.arrival() for generation in admitted])
            for generation, tokens in zip(admitted, computed, strict=True):
                pictures = tuple(map(self._policy.portable, generation.request.pictures))
                generation.request = replace(generation.request, pictures=pictures)
                generation.prefilled += tokens
                self._forget(generation)
        self.running += admitted

    def _choose(self) -> list[Generation]:
        """Has each request take its step, and leaves the decoder the rows that go on. Returns the finished requests."""
        proposals = self._propose()
        parents: list[int] = []
        staying: list[Generation] = []
        requeued = []
        finished = []
        first_row = 0
        cost = 0.0
        for generation in self.running:
            rows = range(first_row, first_row + len(generation.live))
            first_row = rows.stop
            generation_parents = generation.step(proposals[generation], self._version)
            if generation.is_done:
                finished.append(generation)
                if generation.turn:
                    self._keep(generation, rows)
                continue
            if not generation.starts_segment:
                cost += self._cost(generation, 1)
                if cost <= 1 or not staying:
                    staying.append(generation)
                    parents += [rows[parent] for parent in generation_parents]
                    continue
                generation.preempt()
            requeued.append(generation)
            self._keep(generation, rows)
        self._decoder.select(np.array(parents, np.int64))
        self.running = staying
        self.waiting.extendleft(reversed(requeued))
        return finished

    def _propose(self) -> dict[Generation, dict[int, Proposal]]:
        """Returns a proposal for each row that takes a step, by request and member. Rows that are alike go together."""
        rows = self._rows()
        alike: dict[tuple[str, SamplingParams], list[int]] = defaultdict(list)
        for index, (generation, member) in enumerate(rows):
            if generation.chooses(member):
                alike[generation.candidates[member].kind, generation.params].append(index)
        proposals: dict[Generation, dict[int, Proposal]] = defaultdict(dict)
        hidden = self._decoder.hidden
        for (kind, params), indices in alike.items():
            logits = self._policy.step_logits(kind, hidden[indices])
            if kind != self._policy.token_kind:
                params = replace(params, top_p=1.0, top_k=None)  # those are for tokens
            choosing = [rows[index] for index in indices]
            for (generation, member), proposal in zip(choosing, _proposals(logits, choosing, params), strict=True):
                proposals[generation][member] = proposal
        return proposals

    def _decode(self) -> None:
        if not self.running:
            return
        ids = np.array([token for generation in self.running for token in generation.next_inputs()], np.int64)
        contents: dict[int, Any] = {}
        if (ids < 0).any():
            for (generation, member), token, key in zip(self._rows(), ids, keys_and_rows(ids)[0].tolist(), strict=True):
                if token < 0:
                    contents[key] = generation.candidates[member].contents[key]
        with self._policy.holding(contents):
            self._decoder.advance(ids)

    def _cost(self, generation: Generation, tokens: int) -> float:
        """Returns the share of the cache that a request takes once each of its rows has grown by up to `tokens`."""
        added = min(generation.added + tokens, generation.most_added)
        return self._decoder.cost(generation.first_length, added, len(generation.live))

    def _rows(self) -> list[_Row]:
        return [(generation, member) for generation in self.running for member in generation.live]

    def _keep(self, generation: Generation, rows: range) -> None:
        for index, row in enumerate(rows):
            self._decoder.keep(row, generation.cache_key(index))

    def _forget(self, generation: Generation) -> None:
        for index in range(generation.params.width):
            self._decoder.forget(generation.cache_key(index))


def _proposals(logits: Tensor, rows: Sequence[_Row], params: SamplingParams) -> list[Proposal]:
    """Returns a proposal for each row of `logits`. What shapes a choice never changes its log-probability."""
    logprobs = (logits if params.temperature in (0, 1) else logits / params.temperature).log_softmax(-1)
    require_finite(logprobs[..., 0].cpu().numpy())  # one NaN makes its whole row NaN
    ban(logprobs, [generation.candidates[member].banned for generation, member in rows])
    if params.search:
        recorded, choices = logprobs[:, 0].topk(min(params.width, logprobs.shape[-1]))
    else:
        choices = sample(logprobs, [generation.streams[member] for generation, member in rows], params)
        recorded = logprobs.gather(-1, choices[..., None])[..., 0]
    return list(map(Proposal, choices.tolist(), recorded.tolist()))


def _outcome(generation: Generation) -> Group | Exception:
    try:
        return generation.group()
    except RunError as error:
        return error
