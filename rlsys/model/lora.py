"""Low-rank adapters on a policy's language model, through peft."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers.pytorch_utils import Conv1D

from rlsys.config.adapters import ADAPTER_WEIGHTS
from rlsys.config.schema import Config
from rlsys.errors import InputError
from rlsys.utils.imports import import_extra
from rlsys.utils.tensors import seeded


class Adapters:
    """Adds LoRA adapters to the `language` part of `model`, in place.

    Nothing is merged while it trains, so the base weights are never rounded.
    """

    def __init__(self, model: Any, language: nn.Module, config: Config) -> None:
        peft = import_extra("peft", "lora")
        lora = config.lora
        layers = {name: layer for name, layer in language.named_modules() if type(layer) in (nn.Linear, Conv1D)}
        known = sorted({name.rpartition(".")[2] for name in layers})
        if unknown := [name for name in lora.targets if name not in known]:
            raise InputError(f"lora.targets: the model has no linear layer {unknown[0]!r}; it has {', '.join(known)}")
        prefix = next(name for name, module in model.named_modules() if module is language)
        experts = expert_weights(language) if lora.experts else []
        self._model = model
        settings = peft.LoraConfig(
            r=lora.rank,
            lora_alpha=lora.alpha,
            # With the prefix, because a vision tower has layers of the same names.
            target_modules=rf"{re.escape(prefix)}\.(.*\.)?({'|'.join(lora.targets or known)})",
            target_parameters=[f"{prefix}.{name}" for name in experts] or None,
            fan_in_fan_out=any(type(layer) is Conv1D for layer in layers.values()),
        )
        with seeded(config.run.seed):  # every actor must start from the same weights
            self._wrapper = peft.get_peft_model(model, settings, autocast_adapter_dtype=False).eval()
        self._expert_layers: list[Any] = [layer for layer in model.modules() if type(layer).__name__ == "ParamWrapper"]
        self._adapted: dict[torch.Tensor, Any] = {  # by a parameter of the model, peft's layer for it
            getattr(layer.get_base_layer(), getattr(layer, "parameter_name", "weight")): layer
            for layer in model.modules()
            if hasattr(layer, "get_delta_weight")
        }
        # peft takes the name of a shared expert's layer to mean the routed experts too.
        self.has_experts = bool(self._expert_layers)
        self._base_experts: dict[nn.Module, torch.Tensor] = {}
        if lora.start and model.device.type != "meta":
            self._load(Path(lora.start, ADAPTER_WEIGHTS))
        settings.base_model_name_or_path = config.model.path
        settings.revision = config.model.revisions.get(config.model.path)

    def _load(self, file: Path) -> None:
        """Takes an adapter's weights. A layer that it lacks stays as it is, without any effect."""
        try:
            report = import_extra("peft", "lora").set_peft_model_state_dict(self._wrapper, load_file(file))
        except RuntimeError as error:
            raise InputError(
                f"lora.start: {file} does not fit the model: {' '.join(str(error).split())[:300]}"
            ) from None
        if report.unexpected_keys:
            raise InputError(f"lora.start: {file} holds {report.unexpected_keys[0]}, for which the model has no layer")

    def borrowed_parameters(self) -> dict[nn.Module, list[torch.Tensor]]:
        """Returns the layers that adapt experts, each with the parameters that it reads without calling their owner."""
        return {layer: list(layer.parameters()) for layer in self._expert_layers}

    def recompute_experts(self) -> None:
        """Makes the backward pass add the adapters to the experts again, or each pass would keep a copy of them all."""
        inner = {layer.base_layer for layer in self._expert_layers}
        for layer in set(self._expert_layers) - inner:
            layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)

    @torch.no_grad()
    def fold_experts(self) -> None:
        """Adds the adapters into the experts' weights for decoding, where peft would add them for each token.

        Call it again whenever the adapters change. It holds the base weights in main memory, so they are never rounded.
        """
        for layer in self._expert_layers:
            weight = layer.get_param()
            if layer not in self._base_experts:
                self._base_experts[layer] = weight.to("cpu", copy=True)
                layer.forward = layer.base_layer.__call__
            weight.copy_(self._base_experts[layer]).add_(layer.get_delta_weight("default"))

    @torch.no_grad()
    def merged(self, parameter: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
        """Returns `value`, which is that of one of the model's own parameters, with any adapter of that added."""
        layer = self._adapted.get(parameter)
        return value if layer is None else (value + layer.get_delta_weight("default")).to(value.dtype)

    def merged_weights(self) -> Iterator[tuple[str, torch.Tensor]]:
        """Yields each of the model's own parameters with its adapter added, by its name without adapters."""
        for name, weight in self._model.named_parameters():
            if ".lora_" not in name:
                yield name.replace(".base_layer", ""), self.merged(weight, weight.detach())

    @contextmanager
    def disabled(self) -> Iterator[None]:
        """Within the block, the model is the base model."""
        # peft's own switch would also freeze the adapters, and ZeRO has planned by which parameters are trained.
        for layer in self._adapted.values():
            layer._disable_adapters = True
        try:
            yield
        finally:
            for layer in self._adapted.values():
                layer._disable_adapters = False

    def save(self, folder: Path, weights: dict[str, torch.Tensor] | None = None) -> None:
        """Writes the adapters to a folder for peft or vLLM, or in their place `weights`, named as in the model."""
        named = weights and {f"base_model.model.{name}": tensor for name, tensor in weights.items()}
        self._wrapper.save_pretrained(str(folder), state_dict=named, save_embedding_layers=False)
        (folder / "README.md").unlink(missing_ok=True)  # an empty model card


def expert_weights(language: nn.Module) -> list[str]:
    """Returns the names of the parameters that each stack one matrix of all the experts of a layer."""
    stacks = (name for name, weight in language.named_parameters() if weight.dim() == 3)
    return [name for name in stacks if name.split(".")[-2].endswith("experts")]
