"""Start-up comparisons with the model's own forward pass, so that an unknown architecture is never silently wrong.

They decide in float32: the rounding of bf16 alone moves a hidden state by as much as a real difference would.
"""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor, nn

from rlsys.contents import content_ids
from rlsys.errors import InputError, RunError
from rlsys.policies import tower
from rlsys.policies.attention import IMPLEMENTATION, LayerRule, Pattern, UnsupportedAttention
from rlsys.policies.policy import Policy
from rlsys.policies.tree import PrefixTree
from rlsys.policies.upcasting import Float32Arithmetic
from rlsys.policies.vision_language import VisionLanguagePolicy

_ATTENTION_LAYERS = {"full_attention", "sliding_attention"}
_SEQUENCES = np.array([[5, 9, 3, 7, 4, 8], [5, 9, 3, 8, 6, 4], [6, 3, 4, 9, 7, 5]])
_TOLERANCE = 1e-3  # of the norm


@torch.no_grad()
def probe(policy: Policy, *, share: bool) -> None:
    """Raises InputError for a model that rlsys would score wrongly. With `share`, shares prefixes if that is exact."""
    with nullcontext() if policy.model.dtype == torch.float32 else Float32Arithmetic():
        _check_head(policy)
        if isinstance(policy, VisionLanguagePolicy):
            _check_images(policy, share=share)
        else:
            _share_prefixes(policy, wanted=share)


def _check_head(policy: Policy) -> None:
    """Raises InputError unless our head gives the model's logits, also where they are large enough to be capped."""
    model, seen = policy.model, {}
    name, projection = type(model).__name__, model.get_output_embeddings()
    if type(projection) is not nn.Linear or model.base_model is model:
        raise InputError(f"model.path: {name} is not a backbone with a linear head, which is what rlsys scores")

    def stretch(hidden: Tensor) -> Tensor:
        shape = torch.Size([*hidden.shape[:-1], projection.out_features])
        seen["input"] = hidden[0]
        seen["output"] = torch.linspace(-80, 80, shape.numel(), device=hidden.device).view(shape)
        return seen["output"].clone()

    # In place of the product, which would need a float32 copy of the model's largest matrix.
    with patch.object(projection, "forward", stretch):
        expected = model(input_ids=_tokens(policy)[:1], use_cache=False).logits[0]
    hidden = policy.backbone(None, input_ids=_tokens(policy)[:1], use_cache=False).last_hidden_state[0]
    if not (
        seen and _agree(hidden, seen["input"]) and _agree(policy.token_head().finish(seen["output"][0])[:, 0], expected)
    ):
        raise InputError(f"model.path: {name} changes its logits in a way that rlsys does not know")


def _share_prefixes(policy: Policy, *, wanted: bool, objection: Callable[[], str | None] = lambda: None) -> None:
    """Puts the model on our attention where that is exact. Otherwise leaves it as it was, and says why."""
    model = policy.text_model
    if not wanted:
        policy.separate_because = "model.share_prefixes is false"
    elif other := set(getattr(model.config, "layer_types", None) or ()) - _ATTENTION_LAYERS:
        policy.separate_because = f"it has {', '.join(sorted(other))} layers"
    elif not model.is_backend_compatible():
        policy.separate_because = "its attention cannot be replaced"
    else:
        own = model.config._attn_implementation
        model.set_attn_implementation("eager")
        expected = model(input_ids=_tokens(policy), use_cache=False).last_hidden_state
        model.set_attn_implementation(IMPLEMENTATION)
        policy.separate_because = None
        policy.separate_because = _disagreement(policy, expected) or objection()
        if policy.separate_because is not None:
            model.set_attn_implementation(own)


def _check_images(policy: VisionLanguagePolicy, *, share: bool) -> None:
    """`_share_prefixes`, with an image in the comparison. Raises InputError where separate sequences differ too."""
    picture, given = tower.trial_picture(), {}
    try:
        inputs = tower.model_inputs(policy.processor, [[picture]], policy.model)
    except RunError as error:
        raise InputError(f"model.image_processor: {error}") from None
    with policy.text_model.register_forward_pre_hook(lambda _, __, own: given.update(own), with_kwargs=True):
        expected = policy.model.base_model(**inputs, use_cache=False).last_hidden_state[0]
    tokens = inputs["input_ids"][0].cpu().numpy().copy()
    shown = tokens == policy.processor.placeholder
    tokens[shown] = content_ids(picture.key, shown.sum())
    tree = replace(PrefixTree.build([tokens]), contents={picture.key: picture})

    def objection() -> str | None:
        mask = given.get("attention_mask")
        if not (mask is None or (isinstance(mask, Tensor) and mask.dim() == 2)):
            return "its images attend in a pattern of their own (model.kind: text shares prefixes, without images)"
        try:
            return None if _agree(policy(tree), expected) else "it treats an image in its own way"
        except (TypeError, AttributeError, KeyError, ValueError) as error:
            return f"its images do not pass through our code ({type(error).__name__}: {error})"

    _share_prefixes(policy, wanted=share, objection=objection)
    given.clear()
    if policy.separate_because and (reason := objection()):
        raise InputError(f"model.path: rlsys cannot run {type(policy.model).__name__}: {reason}")


def _disagreement(policy: Policy, expected: Tensor) -> str | None:
    tree = PrefixTree.build(list(_tokens(policy).cpu().numpy()))
    pattern = _Counting(policy.tree_attention(tree))
    try:
        hidden = policy.run(policy.tensor(tree.tokens), policy.tensor(tree.positions), pattern)
    except UnsupportedAttention as error:
        return str(error)
    except (TypeError, AttributeError) as error:
        return f"it does not run on our attention ({error})"
    if len(pattern.layers) != pattern.calls or pattern.calls < policy.model.config.get_text_config().num_hidden_layers:
        return "its layers do not each attend once"
    if not _agree(hidden[policy.tensor(np.stack(tree.paths))], expected):
        return "its hidden states on a prefix tree differ from its own"
    return None


class _Counting:
    def __init__(self, pattern: Pattern) -> None:
        self._pattern = pattern
        self.layers: set[nn.Module] = set()
        self.calls = 0

    def attend(self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, rule: LayerRule) -> Tensor:
        self.layers.add(layer)
        self.calls += 1
        return self._pattern.attend(layer, query, key, value, rule)


def _tokens(policy: Policy) -> Tensor:
    return policy.tensor(_SEQUENCES % policy.model.config.get_text_config().vocab_size)


def _agree(ours: Tensor, theirs: Tensor) -> bool:
    return ours.shape == theirs.shape and bool((ours - theirs).norm() <= _TOLERANCE * theirs.norm())
