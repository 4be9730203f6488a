"""What a reference actor does: it scores trajectories with the reference model, which never changes."""

from collections.abc import Iterator, Sequence
from dataclasses import fields
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlsys.config.algorithm import REFERENCE_KEY
from rlsys.config.schema import Config
from rlsys.errors import renaming_key
from rlsys.model.head import Head
from rlsys.model.loading import load_policy
from rlsys.model.offload import Offloaded
from rlsys.model.tree.packing import MicroBatch, PackedBatch
from rlsys.reference.payload import Payload, choose_payload
from rlsys.trajectory import Group, ReferenceScores
from rlsys.utils.tensors import to_array


class ReferenceWorker:
    """Holds the reference model, frozen and without adapters."""

    def __init__(self, config: Config) -> None:
        with renaming_key("model.path", REFERENCE_KEY if config.algorithm.reference.model else "model.path"):
            self.policy = load_policy(config.for_reference()).requires_grad_(False)
        self._budget = config.model.micro_batch_tokens
        self._heads = self.policy.heads(config.rollout.temperature)
        self._payloads = {kind: choose_payload(config.algorithm.reference, head) for kind, head in self._heads.items()}

    def frozen_heads(self) -> dict[str, dict[str, Any]]:
        """Returns, by kind, the fields of each head that the learner needs to turn hidden states into logits."""
        return {
            kind: {field.name: _portable(getattr(head, field.name)) for field in fields(head)}
            for kind, head in self._heads.items()
            if self._payloads[kind] is Payload.HIDDEN
        }

    @torch.inference_mode()
    def score(self, groups: Sequence[Group]) -> list[ReferenceScores]:
        """Returns for each trajectory of each group the `Payload` of its steps, by kind of step."""
        trajectories = [trajectory for group in groups for trajectory in group.trajectories]
        packed = self.policy.pack(trajectories, self._budget)
        results: dict[str, Tensor] = {}
        for micro, hidden in self._passes(packed):
            for kind, rows in micro.rows.items():
                table = packed.tables[kind]
                states = self.policy.head_input(kind, hidden[micro.nodes[kind]])
                part = _compute_payload(self._payloads[kind], self._heads[kind], states, table.choices[rows])
                if kind not in results:
                    results[kind] = torch.empty(len(table), *part.shape[1:], dtype=part.dtype)
                results[kind][rows.cpu()] = part.cpu()
        pieces = {
            kind: np.split(to_array(result), np.cumsum([trajectory.count(kind) for trajectory in trajectories])[:-1])
            for kind, result in results.items()
        }
        scores = ({kind: parts[index] for kind, parts in pieces.items()} for index in range(len(trajectories)))
        return [list(islice(scores, len(group.trajectories))) for group in groups]

    def sleep(self) -> None:
        """Offloads all tensors to main memory, which frees the GPU for a colocated role."""
        self._offloaded = Offloaded(self)

    def wake(self) -> None:
        """Moves the tensors back to the GPU after `sleep`."""
        self._offloaded.reload()

    def _passes(self, packed: PackedBatch) -> Iterator[tuple[MicroBatch, Tensor]]:
        """Yields each micro-batch with its hidden states. An image is encoded once, even if several hold it."""
        contents = {key: content for micro in packed.micro_batches for key, content in micro.tree.contents.items()}
        with self.policy.holding(contents):
            yield from ((micro, self.policy(micro.tree, micro.link)) for micro in packed.forward_only())


def _compute_payload(payload: Payload, head: Head, hidden: Tensor, choices: Tensor) -> Tensor:
    if payload is Payload.HIDDEN:
        return hidden
    return head.logits(hidden) if payload is Payload.LOGITS else head.logprobs(hidden, choices)


def _portable(value: Any) -> Any:
    return to_array(value) if isinstance(value, Tensor) else value
