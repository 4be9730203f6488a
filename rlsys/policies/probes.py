"""Start-up comparisons with the model's own forward pass, so that an unknown architecture is never silently wrong."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rlsys.errors import InputError
from rlsys.policies.attention import IMPLEMENTATION, LayerRule, UnsupportedAttention
from rlsys.policies.policy import Policy
from rlsys.policies.tree import PrefixTree
from rlsys.policies.tree_attention import TreeAttention

_ATTENTION_LAYERS = {"full_attention", "sliding_attention"}
_SEQUENCES = np.array([[5, 9, 3, 7, 4, 8], [5, 9, 3, 8, 6, 4], [6, 3, 4, 9, 7, 5]])


@torch.no_grad()
def check_head(policy: Policy) -> None:
    """Raises InputError unless our head gives the model's logits, also where they are large enough to be capped."""
    model, seen = policy.model, {}
    name, projection = type(model).__name__, model.get_output_embeddings()
    if type(projection) is not nn.Linear or model.base_model is model:
        raise InputError(f"model.path: {name} is not a backbone with a linear head, which is what rlsys scores")

    def stretch(_: nn.Module, inputs: tuple[Tensor], output: Tensor) -> Tensor:
        seen["input"] = inputs[0][0]
        seen["output"] = torch.linspace(-80, 80, output.numel(), device=output.device).view_as(output).to(output.dtype)
        return seen["output"].clone()

    with projection.register_forward_hook(stretch):
        own = model(input_ids=_tokens(policy)[:1], use_cache=False).logits[0]
    hidden = model.base_model(input_ids=_tokens(policy)[:1], use_cache=False).last_hidden_state[0]
    if not (
        seen
        and _agree(hidden, seen["input"], model.dtype)
        and _agree(policy.token_head().finish(seen["output"][0])[:, 0], own, model.dtype)
    ):
        raise InputError(f"model.path: {name} changes its logits in a way that rlsys does not know")


@torch.no_grad()
def share_prefixes(policy: Policy) -> str | None:
    """Puts the model on our attention where that is exact. Otherwise leaves it as it was, and says why."""
    model = policy.model
    if other := set(getattr(model.config.get_text_config(), "layer_types", None) or ()) - _ATTENTION_LAYERS:
        return f"it has {', '.join(sorted(other))} layers"
    if not model.is_backend_compatible():
        return "its attention cannot be replaced"
    own = model.config._attn_implementation
    model.set_attn_implementation("eager")
    expected = model.base_model(input_ids=_tokens(policy), use_cache=False).last_hidden_state
    model.set_attn_implementation(IMPLEMENTATION)
    reason = _disagreement(policy, expected)
    if reason is not None:
        model.set_attn_implementation(own)
    return reason


def _disagreement(policy: Policy, expected: Tensor) -> str | None:
    tree = PrefixTree.build(list(_tokens(policy).cpu().numpy()))
    pattern = _Counting(tree, policy.device)
    try:
        hidden = policy.run(policy.tensor(tree.tokens), policy.tensor(tree.positions), pattern)
    except UnsupportedAttention as error:
        return str(error)
    except (TypeError, AttributeError) as error:
        return f"it does not run on our attention ({error})"
    if len(pattern.layers) != pattern.calls or pattern.calls < policy.model.config.get_text_config().num_hidden_layers:
        return "its layers do not each attend once"
    if not _agree(hidden[policy.tensor(np.stack(tree.paths))], expected, policy.model.dtype):
        return "its hidden states on a prefix tree differ from its own"
    return None


class _Counting(TreeAttention):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.layers: set[nn.Module] = set()
        self.calls = 0

    def attend(self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, rule: LayerRule) -> Tensor:
        self.layers.add(layer)
        self.calls += 1
        return super().attend(layer, query, key, value, rule)


def _tokens(policy: Policy) -> Tensor:
    return policy.tensor(_SEQUENCES % policy.model.config.get_text_config().vocab_size)


def _agree(ours: Tensor, theirs: Tensor, dtype: torch.dtype) -> bool:
    if ours.shape != theirs.shape:
        return False
    tolerance = 0.1 if dtype == torch.bfloat16 else 1e-3
    return bool((ours.float() - theirs.float()).norm() <= tolerance * theirs.float().norm())
