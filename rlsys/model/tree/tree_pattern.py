"""The pattern of a forward pass over some nodes of a prefix tree, whose ancestors earlier passes have computed."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Protocol

import numpy as np
import torch
from torch import Tensor, nn

from rlsys.model.tree.attention import Attention, LayerRule, Recurrence
from rlsys.model.tree.prefix_tree import NO_NODE, PrefixTree

_SHORT_RUN = 64  # runs up to this length are scanned together, as the delta rule's kernel pads them to it anyway


class Memory(Protocol):
    """What earlier passes have left for this one, and what this one leaves for later ones."""

    def exchange(self, layer: nn.Module, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """Takes a layer's keys and values [heads, nodes, size] of the computed nodes, and returns those of all."""

    def state_after(self, layer: nn.Module, node: int) -> Tensor:
        """Returns a recurrent layer's state after a node that is not computed in this pass."""

    def keep_state(self, layer: nn.Module, node: int, state: Tensor) -> None:
        """Takes a recurrent layer's state after a computed node at which a run ends."""


@dataclass(frozen=True)
class _Runs:
    """Unbranched runs of nodes that are scanned side by side, since none descends from another."""

    tokens: Tensor  # [runs, length], places among the computed nodes; padding is one past the last
    lengths: Tensor  # [runs]
    parents: list[int]  # the node before each run
    lasts: list[int]  # the last node of each


class TreePattern:
    """The `Pattern` of the `nodes` (rising) of a tree. A recurrent layer hands its state at a fork to each child."""

    def __init__(
        self,
        tree: PrefixTree,
        nodes: np.ndarray,
        attention: Attention,
        memory: Memory,
        run_ends: np.ndarray | None = None,
    ) -> None:
        """`run_ends` masks the nodes after which a run ends, and must hold the forks. By default it holds no others."""
        self._tree = tree
        self._nodes = nodes
        self._attention = attention
        self._memory = memory
        self._run_ends = run_ends
        self._scans: dict[torch.device, tuple[list[_Runs], Tensor]] = {}

    def attend(self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, rule: LayerRule) -> Tensor:
        return self._attention.attend(layer, query, *self._memory.exchange(layer, key, value), rule)

    def scan(self, layer: nn.Module, recurrence: Recurrence, inputs: Sequence[Tensor], initial: Tensor) -> Tensor:
        if initial.device not in self._scans:
            self._scans[initial.device] = self._plan_scans(initial.device)
        scans, places = self._scans[initial.device]
        padded = [torch.cat([part, part.new_zeros(1, *part.shape[1:])]) for part in inputs]
        states = {NO_NODE: initial}
        outputs = []
        for runs in scans:
            before = [
                states[node] if node in states else self._memory.state_after(layer, node) for node in runs.parents
            ]
            run_inputs = [part[runs.tokens] for part in padded]
            output, after = recurrence(run_inputs, runs.lengths, torch.stack(before).to(initial.dtype))
            outputs.append(output.flatten(0, 1))
            for node, state in zip(runs.lasts, after, strict=True):
                states[node] = state
                self._memory.keep_state(layer, node, state)
        return torch.cat(outputs)[places]

    def _bounds(self) -> list[tuple[int, int]]:
        """Returns each run as a range of places among the computed nodes."""
        run_ends = self._tree.forks if self._run_ends is None else self._run_ends
        earlier, later = self._nodes[:-1], self._nodes[1:]
        starts = 1 + np.flatnonzero((self._tree.parents[later] != earlier) | run_ends[earlier])
        return list(pairwise([0, *starts.tolist(), len(self._nodes)]))

    def _plan_scans(self, device: torch.device) -> tuple[list[_Runs], Tensor]:
        """Returns the runs in sets, parents first, and each computed node's place among the sets' padded tokens."""
        nodes = self._nodes
        parents = self._tree.parents[nodes].tolist()
        depths: dict[int, int] = {}  # by a run's last node: how many runs of this pass lead to it
        sets = defaultdict(list)
        for start, stop in self._bounds():
            depth = depths[int(nodes[stop - 1])] = depths.get(parents[start], 0) + 1
            # By the power of two of its length, so that padding at most doubles the work.
            sets[depth, ((stop - start - 1) // _SHORT_RUN).bit_length()].append((start, stop))
        scans = []
        all_tokens = []
        for key in sorted(sets):
            starts, stops = np.array(sets[key]).T
            tokens = starts[:, None] + np.arange((stops - starts).max())
            tokens[tokens >= stops[:, None]] = len(nodes)
            all_tokens.append(tokens.ravel())
            lengths = torch.tensor(stops - starts, device=device)
            run_parents = [parents[start] for start in starts]
            scans.append(_Runs(torch.tensor(tokens, device=device), lengths, run_parents, nodes[stops - 1].tolist()))
        places = np.argsort(np.concatenate(all_tokens))[: len(nodes)]
        return scans, torch.tensor(places, device=device)
