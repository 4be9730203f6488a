"""Start-up comparisons with the model's own forward pass, so that an unknown architecture is never silently wrong.

One checks the head, and one attention on a prefix tree. They decide in float32, through `Float32Arithmetic`: the
rounding of bf16 alone moves a hidden state by as much as a real difference would.

A model runs without shared prefixes only for a reason that is named here. Any other exception may be a fault of
rlsys, and is raised.
"""

from collections.abc import Callable
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map

from rlsys.errors import InputError
from rlsys.model.policy import Policy
from rlsys.model.tree.attention import IMPLEMENTATION, Attention, LayerRule, MaskStandIn, UnsupportedAttention
from rlsys.model.tree.kept_prefix import Link, LinkMemory
from rlsys.model.tree.prefix_tree import PrefixTree, common_length
from rlsys.model.tree.recurrent_layers import follow_patterns, recurrent_mixers, replaced_forward
from rlsys.model.tree.tree_pattern import TreePattern

if TYPE_CHECKING:
    from rlsys.kinds.base import Kind

_ATTENTION_LAYERS = {"full_attention", "sliding_attention"}
_SEQUENCES = np.array([[5, 9, 3, 7, 4, 8], [5, 9, 3, 8, 6, 4], [6, 3, 4, 9, 7, 5]])
_TOLERANCE = 1e-3  # of the norm
# These read a few rows of a tensor, or only its type or size. Upcasting their result spares a copy of a whole table.
_LOOKUPS = {"embedding", "__getitem__", "__get__", "__len__", "size", "dim", "numel", "is_floating_point", "new_zeros"}


@torch.no_grad()
def probe(policy: Policy, kind: "Kind") -> None:
    """Raises InputError for a model that rlsys would score wrongly. Shares prefixes where that is exact."""
    with nullcontext() if policy.model.dtype == torch.float32 else Float32Arithmetic():
        _check_head(policy)
        kind.probe_attention(policy)
        if not policy.shares_prefixes:
            _check_causal(policy)


def _check_causal(policy: Policy) -> None:
    """Raises InputError for a model that reads later tokens, so that the learner would show it each step's answer."""
    first, second = policy.backbone(None, input_ids=_probe_tokens(policy)[:2], use_cache=False).last_hidden_state
    shared = common_length(_SEQUENCES[0], _SEQUENCES[1])
    if not tensors_agree(first[:shared], second[:shared]):
        raise InputError(f"model.path: {type(policy.model).__name__} is not causal: its tokens attend to later ones")


def _check_head(policy: Policy) -> None:
    """Raises InputError unless our head gives the model's logits, also where they are large enough to be capped."""
    model = policy.model
    name = type(model).__name__
    projection = model.get_output_embeddings()
    if type(projection) is not nn.Linear or model.base_model is model:
        raise InputError(f"model.path: {name} is not a backbone with a linear head, which is what rlsys scores")

    seen = {}

    def fake_projection(hidden: Tensor) -> Tensor:
        shape = torch.Size([*hidden.shape[:-1], projection.out_features])
        seen["input"] = hidden[0]
        seen["output"] = torch.linspace(-80, 80, shape.numel(), device=hidden.device).view(shape)
        return seen["output"].clone()

    # In place of the product, which would need a float32 copy of the model's largest matrix.
    with replaced_forward(projection, fake_projection):
        expected = model(input_ids=_probe_tokens(policy)[:1], use_cache=False).logits[0]
    hidden = policy.backbone(None, input_ids=_probe_tokens(policy)[:1], use_cache=False).last_hidden_state[0]
    if not (
        seen
        and tensors_agree(hidden, seen["input"])
        and tensors_agree(policy.token_head().finish(seen["output"][0])[:, 0], expected)
    ):
        raise InputError(f"model.path: {name} changes its logits in a way that rlsys does not know")


def share_prefixes(policy: Policy, *, wanted: bool, objection: Callable[[], str | None] = lambda: None) -> None:
    """Switches the model to the prefix tree, if that is `wanted` and exact.

    Otherwise the model computes as it did, and `policy.separate_because` says why. `objection` is a last check, run on
    the tree, which returns a reason against it or None.
    """
    model = policy.text_model
    policy.separate_because = why_not_a_tree(model, wanted=wanted)
    if policy.separate_because:
        return
    original = model.config._attn_implementation
    model.set_attn_implementation("eager")
    expected = model(input_ids=_probe_tokens(policy), use_cache=False).last_hidden_state
    model.set_attn_implementation(IMPLEMENTATION)
    follow_patterns(model)
    try:
        policy.separate_because = _why_tree_differs(policy, expected) or objection()
    except Exception as error:
        error.add_note(
            f"This arose while rlsys tried {type(policy.model).__name__} on a prefix tree. Please report it. "
            "model.share_prefixes=false runs separate sequences, which is slower."
        )
        raise
    if policy.separate_because is not None:
        model.set_attn_implementation(original)


def why_not_a_tree(model: Any, *, wanted: bool) -> str | None:
    """Returns the reason against a prefix tree that a language model's layers show, or None. It reads no weight."""
    if not wanted:
        return "model.share_prefixes is false"
    layer_types = getattr(model.config.get_text_config(), "layer_types", None) or ()
    others = [layer_type for layer_type in layer_types if layer_type not in _ATTENTION_LAYERS]
    mixers = recurrent_mixers(model)
    if len(others) != len(mixers):
        return f"its {', '.join(sorted(set(others)))} layers are of a design that rlsys does not know"
    # A model with recurrent layers never calls itself compatible, though its attention is.
    return None if mixers or model.is_backend_compatible() else "its attention cannot be replaced"


def _why_tree_differs(policy: Policy, expected: Tensor) -> str | None:
    """Returns why the model, on a prefix tree, does not give the hidden states `expected` of `_SEQUENCES`."""
    tree = PrefixTree.build(list(_probe_tokens(policy).cpu().numpy()))
    attention = _CountingAttention(policy.tree_attention(tree))
    pattern = TreePattern(tree, np.arange(len(tree)), attention, LinkMemory(Link()))
    try:
        hidden = policy.run(policy.tensor(tree.tokens), policy.tensor(tree.positions), pattern)
    except UnsupportedAttention as error:
        return str(error)
    except AttributeError as error:
        if not is_missing_on_stand_in(error, MaskStandIn, Tensor):
            raise
        return "its layers compute with their attention mask"
    attending = policy.model.config.get_text_config().num_hidden_layers - len(recurrent_mixers(policy.text_model))
    if len(attention.layers) != attention.calls or attention.calls < attending:
        return "its layers do not each attend once"
    if not tensors_agree(hidden[policy.tensor(np.stack(tree.paths))], expected):
        return "its hidden states on a prefix tree differ from its own"
    return None


def is_missing_on_stand_in(error: AttributeError, stand_in: type, original: object) -> bool:
    """Returns whether `error` came of asking our `stand_in` for an attribute that only the `original` has."""
    return type(error.obj) is stand_in and hasattr(original, error.name or "")


class _CountingAttention:
    def __init__(self, attention: Attention) -> None:
        self._attention = attention
        self.layers: set[nn.Module] = set()
        self.calls = 0

    def attend(self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, rule: LayerRule) -> Tensor:
        self.layers.add(layer)
        self.calls += 1
        return self._attention.attend(layer, query, key, value, rule)


def _probe_tokens(policy: Policy) -> Tensor:
    return policy.tensor(_SEQUENCES % policy.model.config.get_text_config().vocab_size)


def tensors_agree(ours: Tensor, theirs: Tensor) -> bool:
    """Returns whether two tensors have the same shape, and differ by at most a thousandth of the norm of `theirs`."""
    return ours.shape == theirs.shape and bool((ours - theirs).norm() <= _TOLERANCE * theirs.norm())


class Float32Arithmetic(TorchFunctionMode):
    """Inside `with Float32Arithmetic():`, torch's functions take and make float32 in place of bf16.

    A weight is copied for the one call that reads it. Converting module by module would not do: models cast to their
    weights' type, and read their children's weights.
    """

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function.__name__ not in _LOOKUPS:
            args, kwargs = tree_map(_upcast, (args, kwargs))
        return _upcast(function(*args, **kwargs or {}))


def _upcast(value: Any) -> Any:
    if isinstance(value, Tensor) and value.dtype == torch.bfloat16:
        return value.float()
    return torch.float32 if value is torch.bfloat16 else value
