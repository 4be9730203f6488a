"""A policy whose weights are still in the model's files, for a process that must never hold them all."""

import re
from collections.abc import Collection, Iterator
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from rlsys.config.schema import Config
from rlsys.errors import InputError
from rlsys.model.loading import make_policy, model_from_config
from rlsys.model.stored import StoredLayout


class HollowPolicy:
    """Has a `policy` on the CPU in which the model's own parameters are placeholders, which take no memory.

    Buffers, adapters and the layers that a kind adds have their values. `names` holds for each of the model's own
    parameters its name there, which adapters and a frozen tower change in the policy. Raises InputError if the files
    lack a tensor.
    """

    def __init__(self, config: Config, dtype: torch.dtype) -> None:
        self.layout = StoredLayout(config)
        self._folder = config.model.folder()
        with register_module_parameter_registration_hook(cast(Any, _on_meta_device)):
            model = model_from_config(config, dtype)
        _replace_with_placeholders(model, dtype)
        self._untie_if_stored_apart(model)
        self.names = {parameter: name for name, parameter in model.named_parameters()}
        self._tensors = model.state_dict(keep_vars=True)
        self._require_stored(model)
        self.buffers = {name: tensor for name, tensor in self._tensors.items() if not isinstance(tensor, nn.Parameter)}
        # A kind scales the layers that it adds by the embeddings.
        needed = [model.get_input_embeddings().weight] if config.kind.has_extra_heads else []
        for tensor, value in self.stored_values([*self.buffers.values(), *needed]):
            tensor.data = value.to(torch.float32 if _stays_float32(model, tensor) else tensor.dtype, copy=True)
        self.policy = make_policy(model, config)

    def stored_values(self, tensors: Collection[Tensor]) -> Iterator[tuple[Tensor, Tensor]]:
        """Yields each of the model's `tensors` with its value, in the stored type and where possible still mapped."""
        wanted = set(tensors)
        for name, value in self.layout.read({name for name, tensor in self._tensors.items() if tensor in wanted}):
            tensor = self._tensors[name]
            if tensor not in wanted:  # it is tied, and stored twice
                continue
            if value.shape != tensor.shape:
                raise InputError(
                    f"model.path: {self._folder} holds {name} as {list(value.shape)}, and by its config that is "
                    f"{list(tensor.shape)}"
                )
            wanted.remove(tensor)
            yield tensor, value

    def _require_stored(self, model: Any) -> None:
        stored = {tensor for name, tensor in self._tensors.items() if self.layout.holds(name)}
        optional = model._keys_to_ignore_on_load_missing or ()
        missing = sorted(
            name
            for name, tensor in self._tensors.items()
            if tensor not in stored and (tensor in self.names or not any(re.search(key, name) for key in optional))
        )
        if missing:
            raise InputError(
                f"model.path: {self._folder} lacks {len(missing)} of the model's weights, such as {missing[0]}"
            )

    def _untie_if_stored_apart(self, model: Any) -> None:
        """Does as transformers, where the config ties the head to the embeddings and the files give it other values."""
        head = model.get_output_embeddings()
        named = model.named_parameters(remove_duplicate=False)
        names = {name for name, parameter in named if parameter is head.weight and self.layout.holds(name)}
        if len(names) == 2 and not torch.equal(*(value for _, value in self.layout.read(names))):
            head.weight = nn.Parameter(head.weight.detach())


def unrounded_weights(config: Config) -> Iterator[tuple[str, Tensor]]:
    """Yields the float32 starting value of each trained parameter that bf16 may have rounded, by name."""
    hollow = HollowPolicy(config, torch.float32)
    names: dict[Tensor, str] = {parameter: name for name, parameter in hollow.policy.trained_parameters().items()}
    yield from ((name, parameter) for parameter, name in names.items() if parameter not in hollow.names)
    rounded = [own for own, name in hollow.names.items() if own in names and not hollow.layout.is_in_bf16(name)]
    for parameter, value in hollow.stored_values(rounded):
        yield names[parameter], value.float()


def _on_meta_device(module: nn.Module, name: str, parameter: nn.Parameter) -> nn.Parameter:
    return parameter if parameter.is_meta else nn.Parameter(parameter.to("meta"))


def _replace_with_placeholders(model: nn.Module, dtype: torch.dtype) -> None:
    """One zero on the CPU stands for all of a parameter. On the meta device, peft would drop its adapters' values."""
    for parameter in model.parameters():
        placeholder = nn.Parameter(torch.zeros((), dtype=dtype).expand(parameter.shape))
        torch.utils.swap_tensors(parameter, placeholder)


def _stays_float32(model: Any, tensor: Tensor) -> bool:
    """Returns whether `tensor` is a buffer that transformers loads in float32 whatever the model's type."""
    name = next((name for name, buffer in model.named_buffers() if buffer is tensor), "")
    return any(re.search(pattern, name) for pattern in model._keep_in_fp32_modules_strict or ())
