"""The start-up comparison with the model's own forward pass, for a prompt that holds an image."""

import inspect
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_any

from rlsys.errors import InputError, RunError
from rlsys.kinds.vision_language import tower
from rlsys.kinds.vision_language.policy import VisionLanguagePolicy
from rlsys.model.probes import is_missing_on_stand_in, share_prefixes, tensors_agree
from rlsys.model.tree.attention import CAUSAL, TwoWayImages
from rlsys.model.tree.prefix_tree import PrefixTree, content_ids

# The tensors that a language model gets on a prefix tree, from `VisionLanguagePolicy.backbone`.
_TREE_INPUTS = {"inputs_embeds", "position_ids", "attention_mask", "visual_pos_masks", "deepstack_visual_embeds"}


def check_images(policy: VisionLanguagePolicy, *, share: bool) -> None:
    """Does as `share_prefixes`, with an image in the comparison. Raises InputError if separate sequences differ too."""
    picture = tower.trial_picture()
    try:
        inputs = tower.model_inputs(policy.processor, [[picture]], policy.model)
    except RunError as error:
        raise InputError(f"model.image_processor: {error}") from None
    language_inputs: dict[str, Any] = {}
    language_outputs: list[Any] = []

    def record(module: nn.Module, args: Any, kwargs: dict[str, Any], output: Any) -> None:
        language_inputs.update(kwargs)
        language_outputs.append(output)

    with policy.text_model.register_forward_hook(record, with_kwargs=True):
        expected = policy.model.base_model(**inputs, use_cache=False).last_hidden_state[0]
    tokens = inputs["input_ids"][0].cpu().numpy().copy()
    is_image = tokens == policy.processor.placeholder
    tokens[is_image] = content_ids(picture.key, is_image.sum())
    tree = replace(PrefixTree.build([tokens]), contents={picture.key: picture})

    def objection() -> str | None:
        two_way = _two_way_images(language_inputs.get("attention_mask"), torch.from_numpy(is_image))
        if two_way is None:
            return "its images attend in a pattern of their own (model.kind: text shares prefixes, without images)"
        policy.two_way_images = two_way
        if reason := _unsupported_input(policy, language_inputs):
            return reason
        try:
            hidden = policy(tree)
        except AttributeError as error:
            # `tower.encode` answers in the language model's place, with hidden states alone.
            if not any(is_missing_on_stand_in(error, tower.ListenerOutput, output) for output in language_outputs):
                raise
            return f"it reads {error.name} from its language model"
        return None if tensors_agree(hidden, expected) else "it treats an image in its own way"

    share_prefixes(policy, wanted=share, objection=objection)
    if policy.separate_because and not tensors_agree(policy(tree), expected):
        raise InputError(
            f"model.path: rlsys cannot run {type(policy.model).__name__}: it treats an image in its own way"
        )


def _two_way_images(masks: Any, is_image: Tensor) -> TwoWayImages | None:
    """Returns in which layers the model's `masks` let an image see all of itself, or None if they let more be seen."""
    if masks is None or (isinstance(masks, Tensor) and masks.dim() == 2):
        return CAUSAL
    if not isinstance(masks, dict) or masks.keys() - {"full_attention", "sliding_attention"}:
        return None
    within_image = (is_image[:, None] & is_image).triu(1)
    two_way = {}
    for layer_type, mask in masks.items():
        if mask is None:  # plainly causal
            continue
        later = (mask if mask.dtype == torch.bool else mask == 0)[0, 0].cpu().triu(1)
        if later.any() and not torch.equal(later, within_image):
            return None
        two_way[layer_type.removesuffix("_attention")] = bool(later.any())
    return TwoWayImages(**two_way)


def _unsupported_input(policy: VisionLanguagePolicy, inputs: dict[str, Any]) -> str | None:
    """Returns why a prefix tree cannot give the language model the `inputs` that its whole model gave it, or None."""
    language_model = policy.text_model
    if inputs.get("inputs_embeds") is None:
        return "its language model does not get images as embeddings"
    others = inspect.signature(language_model.forward).parameters.keys() - _TREE_INPUTS
    if policy.has_layer_embeddings:
        others.remove("per_layer_inputs")
    if extra := sorted(name for name in others if tree_any(torch.is_tensor, inputs.get(name))):
        return f"its language model also takes {', '.join(extra)}"
    rope = getattr(language_model.config, "rope_parameters", None) or {}
    axes = len(rope.get("mrope_section") or ())
    if axes > 3:
        return f"its positions have {axes} axes"
    return None
