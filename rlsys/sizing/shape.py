"""The sizes of a model, from its config.json. No weight is read or downloaded."""

from dataclasses import dataclass
from typing import Any, Self

import torch
import transformers
from torch import nn
from transformers.pytorch_utils import Conv1D

from rlsys.config.schema import LoraConfig, ModelConfig
from rlsys.errors import InputError
from rlsys.model.lora import expert_weights
from rlsys.model.model_config import context_length, whole_config
from rlsys.utils.model_files import locate_config


@dataclass(frozen=True)
class ModelShape:
    """What memory and arithmetic depend on. Widths are numbers for each token in one layer."""

    parameters: int
    tower: int  # of those, the ones outside the language model and its head
    active: int  # that multiply each token, which leaves out embeddings and the experts that it does not reach
    largest_layer: int  # parameters
    largest_tensor: int
    layers: int
    cached_layers: int  # that keep keys and values
    width: int
    query_width: int
    key_width: int
    mlp_width: int  # of all the experts that a token reaches
    routes: int  # those experts; 0 in a dense model
    heads: int
    key_heads: int
    classes: int
    context: int | None
    matrices: tuple[tuple[str, int], ...]  # each linear layer's name, with the sum of its two sizes
    expert_sizes: int  # that sum over all the experts' matrices

    @classmethod
    def read(cls, path: str, key: str, model: ModelConfig) -> Self:
        """Returns the shape of the model that the config's `key` names. Raises InputError if it cannot be built."""
        config = whole_config(locate_config(path, key, model.revisions))
        built = _on_meta_device(config, key, with_tower=model.kind != "text")
        language = built.get_decoder()
        text = config.get_text_config()
        layers = max((part for part in language.modules() if isinstance(part, nn.ModuleList)), key=_count)
        experts = [language.get_parameter(name) for name in expert_weights(language)]
        routes = (getattr(text, "num_experts_per_tok", 0) or getattr(text, "top_k_experts", 1)) if experts else 0
        unreached = sum(stack.numel() * (len(stack) - routes) // len(stack) for stack in experts)
        head = built.get_output_embeddings().weight
        heads = getattr(text, "num_attention_heads", 1)
        key_heads = getattr(text, "num_key_value_heads", None) or heads
        head_size = getattr(text, "qk_head_dim", None) or getattr(text, "head_dim", None) or head.shape[1] // heads
        attention = 2 * head.shape[1] * (heads + key_heads) * head_size
        mlp = max(0, (_count(layers) - unreached) // len(layers) - attention)
        layer_types = getattr(text, "layer_types", None) or ["full_attention"] * len(layers)
        linears = ((name, part) for name, part in language.named_modules() if type(part) in (nn.Linear, Conv1D))
        return cls(
            parameters=_count(built),
            tower=_count(built) - sum(weight.numel() for weight in {*language.parameters(), head}),
            active=_count(layers) - unreached + head.numel(),
            largest_layer=max(map(_count, layers)),
            largest_tensor=max(weight.numel() for weight in built.parameters()),
            layers=len(layers),
            cached_layers=sum(layer_type in ("full_attention", "sliding_attention") for layer_type in layer_types),
            width=head.shape[1],
            query_width=heads * head_size,
            key_width=key_heads * head_size,
            mlp_width=mlp // (3 * head.shape[1]),
            routes=routes,
            heads=heads,
            key_heads=key_heads,
            classes=len(head),
            context=context_length(text),
            matrices=tuple((name.rpartition(".")[2], sum(part.weight.shape)) for name, part in linears),
            expert_sizes=sum(len(stack) * sum(stack.shape[1:]) for stack in experts),
        )

    def adapters(self, lora: LoraConfig) -> int:
        """Returns the number of parameters that LoRA adds."""
        sizes = sum(size for name, size in self.matrices if name in lora.targets or not lora.targets)
        reaches_experts = not lora.targets if lora.experts is None else lora.experts
        return lora.rank * (sizes + self.expert_sizes * reaches_experts)


def _on_meta_device(config: Any, key: str, *, with_tower: bool) -> Any:
    family = transformers.AutoModelForCausalLM
    if with_tower and type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        family = transformers.AutoModelForImageTextToText
    elif type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise InputError(f"{key}: a {config.model_type} model is no language model, so its memory cannot be planned")
    with torch.device("meta"):
        return family.from_config(config, trust_remote_code=False)


def _count(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())
