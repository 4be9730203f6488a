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
from rlsys.model.compiled_layers import compile_layers
from rlsys.model.loading import load_policy
from rlsys.model.model_config import vocabulary_size
from rlsys.model.offload import Offloaded
from rlsys.model.tree.packing import MicroBatch, PackedBatch
from rlsys.reference.payload import Payload, PayloadTables, choose_payload
from rlsys.trajectory import TEXT, Group, ReferenceScores
from rlsys.utils.tensors import to_array


class ReferenceWorker:
    """Holds the reference model, frozen."""

    def __init__(self, config: Config) -> None:
        with renaming_key("model.path", REFERENCE_KEY if config.algorithm.reference.model else "model.path"):
            self.policy = load_policy(config.for_reference())
        classes = vocabulary_size(config.model.folder())
        self.policy.serve_as_reference(classes)
        with torch.inference_mode():
            compile_layers(self.policy)
        self._offloaded: Offloaded | None = None
        self._budget = config.model.micro_batch_tokens
        self._heads = self.policy.heads(config.rollout.temperature)
        self._payloads = {
            kind: choose_payload(config, classes if kind == TEXT else len(head.weight))
            for kind, head in self._heads.items()
        }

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
        if not trajectories:  # every episode failed
            return [[] for _ in groups]
        packed = self.policy.pack(trajectories, self._budget)
        payloads = PayloadTables(packed, self._payloads)
        for micro, hidden in self._passes(packed):
            for kind, head in self._heads.items():
                payloads.add(micro, kind, head, self.policy.head_input(kind, hidden[micro.nodes[kind]]))
        pieces = {
            kind: np.split(to_array(result), np.cumsum([trajectory.count(kind) for trajectory in trajectories])[:-1])
            for kind, result in payloads.by_kind.items()
        }
        scores = ({kind: parts[index] for kind, parts in pieces.items()} for index in range(len(trajectories)))
        return [list(islice(scores, len(group.trajectories))) for group in groups]

    def sleep(self) -> None:
        """Frees the GPU for a colocated role. The weights are copied to main memory only the first time."""
        self._offloaded = Offloaded(self, unchanged_since=self._offloaded)

    def wake(self) -> None:
        """Moves the tensors back to the GPU after `sleep`."""
        assert self._offloaded
        self._offloaded.reload(keep_copies=True)

    def _passes(self, packed: PackedBatch) -> Iterator[tuple[MicroBatch, Tensor]]:
        """Yields each micro-batch with its hidden states. An image is encoded once, even if several hold it."""
        contents = {key: content for micro in packed.micro_batches for key, content in micro.tree.contents.items()}
        with self.policy.holding(contents):
            yield from ((micro, self.policy(micro.tree, micro.link)) for micro in packed.forward_only())


def _portable(value: Any) -> Any:
    return to_array(value) if isinstance(value, Tensor) else value
