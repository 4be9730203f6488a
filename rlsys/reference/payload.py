"""The form in which the reference describes a step to the learner."""

from collections.abc import Mapping
from enum import StrEnum

import torch
from torch import Tensor

from rlsys.config.schema import Config
from rlsys.model.head import Head
from rlsys.model.tree.packing import MicroBatch, PackedBatch
from rlsys.objectives.distributions import SAMPLED_DIVERGENCES

_MAX_LOGITS_SENT = 8192  # for a step; `auto` sends the hidden state for a larger head


class Payload(StrEnum):
    """What the reference sends for each step."""

    LOGPROBS = "logprobs"  # [steps, factors]
    LOGITS = "logits"  # [steps, factors, classes]
    HIDDEN = "hidden"  # [steps, width], from which the learner forms the same logits with the frozen head


def choose_payload(config: Config, logits: int) -> Payload:
    """Returns what the reference must send for steps at which the policy has that many `logits`."""
    reference = config.algorithm.reference
    if reference.divergence in SAMPLED_DIVERGENCES:
        return Payload.LOGPROBS
    if config.reference_on_learners:  # which have its head
        return Payload.HIDDEN
    if reference.payload == "auto":
        return Payload.LOGITS if logits <= _MAX_LOGITS_SENT else Payload.HIDDEN
    return Payload(reference.payload)


class PayloadTables:
    """Gathers the payloads of a packed batch's steps in main memory: `by_kind`, a row for each step of its table."""

    def __init__(self, packed: PackedBatch, payloads: Mapping[str, Payload]) -> None:
        self._tables = packed.tables
        self._payloads = payloads
        self.by_kind: dict[str, Tensor] = {}

    def add(self, micro: MicroBatch, kind: str, head: Head, hidden: Tensor) -> None:
        """Takes the reference's `head` of a `kind`, and its inputs for the micro-batch's steps of that kind."""
        rows = micro.rows[kind]
        part = hidden
        if self._payloads[kind] is Payload.LOGITS:
            part = head.logits(hidden)
        elif self._payloads[kind] is Payload.LOGPROBS:
            part = head.logprobs(hidden, self._tables[kind].choices[rows].clamp(max=len(head.weight) - 1))
        if kind not in self.by_kind:
            self.by_kind[kind] = torch.empty(len(self._tables[kind]), *part.shape[1:], dtype=part.dtype)
        self.by_kind[kind][rows.cpu()] = part.cpu()
