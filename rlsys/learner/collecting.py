"""Bringing the fragments of ZeRO's state together for a checkpoint. A rank gets only the tensors that it writes."""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from rlsys.learner.engine import ZeroEngine
from rlsys.utils.tensors import local_device

Part = tuple[str, Sequence[str]]  # one of the engine's STATES, and the names of some parameters


def collect(engine: ZeroEngine, parts: Sequence[Part]) -> dict[str, Tensor]:
    """Takes a part for each rank, and returns this rank's by name, whole and in main memory. All must call it."""
    state, names = parts[engine.rank]
    tensors = {name: torch.empty(engine.shapes[name], dtype=torch.float32) for name in names}
    if engine.partitions_states:
        fragments = _exchange(engine, parts)
    else:
        fragments = [(name, *engine.fragment(name, state)) for name in names]
    for name, start, fragment in fragments:
        tensors[name].view(-1)[start : start + len(fragment)].copy_(fragment)
    return tensors


def _exchange(engine: ZeroEngine, parts: Sequence[Part]) -> list[tuple[str, int, Tensor]]:
    """Sends each rank the fragments of its part. Returns those of this one's, each after its name and first index."""
    device = local_device()
    outgoing = [[(name, *engine.fragment(name, state)) for name in names] for state, names in parts]
    spans = [[(name, start, len(fragment)) for name, start, fragment in to_rank] for to_rank in outgoing]
    incoming = [of_rank[engine.rank] for of_rank in engine.gather(spans)]
    sent_sizes = [sum(size for _, _, size in to_rank) for to_rank in spans]
    received_sizes = [sum(size for _, _, size in from_rank) for from_rank in incoming]
    sent = torch.cat([fragment.to(device) for to_rank in outgoing for _, _, fragment in to_rank])
    received = sent.new_empty(sum(received_sizes))
    dist.all_to_all_single(received, sent, received_sizes, sent_sizes)
    arrived = [span for from_rank in incoming for span in from_rank]
    pieces = received.split([size for _, _, size in arrived]) if arrived else ()
    return [(name, start, piece) for (name, start, _), piece in zip(arrived, pieces, strict=True)]
