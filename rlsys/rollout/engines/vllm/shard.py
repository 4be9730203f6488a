"""What rlsys adds to each of vLLM's workers. vLLM mixes `Shard` into its worker class, and calls it by name."""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.attention import is_deferred_attention_layer
from vllm.model_executor.model_loader.reload.layerwise import get_layerwise_info

from rlsys.utils.model_files import StoredTensor, read_tensors

_SEPARATOR = "@"


def request_id(number: int, temperature: float) -> str:
    """Returns the id for a request. It carries the temperature, as nothing else of ours reaches a shard's batch."""
    return f"{number}{_SEPARATOR}{float(temperature)!r}{_SEPARATOR}"  # vLLM appends to it


class Shard:
    """The methods that the engine calls on every tensor-parallel worker. In each, `self` is vLLM's worker."""

    def shape_logits(self: Any, classes: int | None) -> None:
        """Makes the model divide each request's logits by its temperature, and rule out all but the first `classes`.

        vLLM's raw log-probabilities then hold both. Its processed ones would follow top-p, top-k and min length too.
        """
        model = self.get_model()
        unshaped = model.compute_logits
        batch = _current_batch(self.model_runner)

        def shaped(*args: Any, **options: Any) -> Tensor | None:
            logits = unshaped(*args, **options)
            if logits is None:  # only one shard has them
                return None
            temperatures = [float(name.split(_SEPARATOR)[1]) for name in batch().req_ids]
            if len(set(temperatures)) == 1:
                logits = logits.float() / temperatures[0]
            else:
                logits = logits.float() / torch.tensor(temperatures, device=logits.device)[:, None]
            if classes is not None:
                logits[:, classes:] = -torch.inf
            return logits

        model.compute_logits = shaped

    def take_weights(
        self: Any, trained: Iterable[tuple[str, Tensor]], untrained: Iterable[StoredTensor], trains_vision: bool
    ) -> list[str]:
        """Loads the `trained` weights, and the `untrained` tensors of the model's files, such as a router's bias.

        Returns the parameters that got no value, of which vLLM would only warn. A frozen vision tower's do not count.
        """
        model = self.get_model()
        language = model.get_language_model() if hasattr(model, "get_language_model") else model
        language_ids = {id(parameter) for parameter in language.parameters()}
        wanted = [
            name for name, parameter in model.named_parameters() if trains_vision or id(parameter) in language_ids
        ]
        wanted = [name for name in wanted if not _is_derived(model, name)]
        load = model.load_weights
        loaded: set[str] = set()

        def recording(tensors: Iterable[tuple[str, Tensor]]) -> set[str] | None:
            names = load(tensors)
            if names is None:  # a few models do not tell
                loaded.update(wanted)
            else:
                loaded.update(name for name in wanted if name in names and not _is_bypassed(model, name))
            return names

        tensors: Iterable[tuple[str, Tensor]] = chain(trained, read_tensors(untrained))
        sinks: list[tuple[str, Tensor]] = []
        if type(model).__name__ == "GptOssForCausalLM":
            tensors = _for_gpt_oss(tensors, sinks)
        if self.device.type == "cpu":
            _forget_expert_kernels(model)
        model.load_weights = recording  # a reload does not return what it loaded
        try:
            self.reload_weights(weights_iterator=tensors)
        finally:
            model.load_weights = load
        if sinks:
            loaded.update(load(sinks))
        return [name for name in wanted if name not in loaded]

    def unused_adapters(self: Any, number: int) -> list[str]:
        """Returns the layers of the loaded adapter `number` that match none of the model's, which vLLM would ignore."""
        manager = self.model_runner.lora_manager._adapter_manager
        adapter = manager.get_adapter(number)
        used = {id(manager._get_lora_layer_weights(adapter, name)) for name in manager.modules}
        return [name for name, layer in adapter.loras.items() if id(layer) not in used]


def _current_batch(runner: Any) -> Callable[[], Any]:
    """Returns a function that gives the batch whose logits are being computed. It has a row for each of `req_ids`."""
    if hasattr(runner, "input_batch"):
        return lambda: runner.input_batch
    # vLLM's second model runner makes a batch for each step, and passes it to `sample`.
    sample = runner.sample
    batches = [None]

    def noting(hidden_states: Tensor, input_batch: Any, *args: Any, **options: Any) -> Any:
        batches[0] = input_batch
        return sample(hidden_states, input_batch, *args, **options)

    runner.sample = noting
    return lambda: batches[0]


def _is_bypassed(model: nn.Module, name: str) -> bool:
    """Returns whether a reload has seen no value for the layer of a parameter that the model says it has loaded.

    The model has then written past the parameter's loader, into a placeholder, and vLLM would keep the old weights.
    """
    info = get_layerwise_info(model.get_submodule(name.rpartition(".")[0]))
    return info.can_load() and not info.load_numel


def _for_gpt_oss(
    tensors: Iterable[tuple[str, Tensor]], sinks: list[tuple[str, Tensor]]
) -> Iterator[tuple[str, Tensor]]:
    """Yields gpt-oss's experts one by one, and moves its sinks to `sinks`. A reload would lose them as they are."""
    for name, tensor in tensors:
        layer, is_expert, part = name.partition(".experts.")
        if is_expert:
            yield from ((f"{layer}.experts.{number}.{part}", expert) for number, expert in enumerate(tensor))
        elif name.endswith(".sinks"):
            sinks.append((name, tensor))
        else:
            yield name, tensor


def _is_derived(model: nn.Module, name: str) -> bool:
    """Returns whether an attention layer computes this parameter from others after a load, as DeepSeek's `W_UV`."""
    path, _, attribute = name.rpartition(".")
    layer = model.get_submodule(path)
    built_with, _ = get_layerwise_info(layer).restore_metadata
    return is_deferred_attention_layer(layer) and attribute not in built_with


def _forget_expert_kernels(model: nn.Module) -> None:
    """Makes a reload set up each layer of experts as the first load did.

    vLLM's CPU build packs their weights only when it makes a kernel, and would read new ones as if they were packed.
    """
    for layer in model.modules():
        method: Any = getattr(layer, "quant_method", None)
        if hasattr(method, "moe_kernel"):
            method.moe_kernel = None
