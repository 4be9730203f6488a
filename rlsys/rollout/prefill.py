"""Computing part of a prefix tree, where a cache has the keys and values of the rest."""

from collections.abc import Callable

import numpy as np
from torch import Tensor, nn

from rlsys.policies.attention import LayerRule
from rlsys.policies.policy import Policy
from rlsys.policies.tree import PrefixTree
from rlsys.policies.tree_attention import TreeAttention

# Takes a layer's keys and values [key heads, nodes, size] of the computed nodes, and returns those of all nodes.
Exchange = Callable[[nn.Module, list[Tensor]], list[Tensor]]


def prefill(policy: Policy, tree: PrefixTree, nodes: np.ndarray, exchange: Exchange) -> Tensor:
    """The hidden states of `nodes` (rising)."""
    pattern = _Exchanging(TreeAttention(tree, policy.device, nodes), exchange)
    tokens, positions = policy.tensor(tree.tokens[nodes]), policy.tensor(policy.positions(tree)[..., nodes])
    return policy.run(tokens, positions, pattern, tree.instructions[nodes])


class _Exchanging:
    def __init__(self, attention: TreeAttention, exchange: Exchange) -> None:
        self._attention, self._exchange = attention, exchange

    def attend(self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, rule: LayerRule) -> Tensor:
        key, value = self._exchange(layer, [key, value])
        return self._attention.attend(layer, query, key, value, rule)
