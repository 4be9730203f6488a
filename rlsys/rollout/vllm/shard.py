"""What rlsys adds to each of vLLM's workers. vLLM mixes `Shard` into its worker class, and calls it by name."""

from collections.abc import Iterable
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor


class Shard:
    def shape_logits(self: Any, temperature: float, classes: int | None) -> None:
        """Puts the temperature and the choice of classes before vLLM's sampler, where its raw values are taken.

        Its processed log-probabilities would follow top-p, top-k and the minimum length too.
        """
        model = self.get_model()
        own = vars(self).setdefault("_own_logits", model.compute_logits)

        def shaped(*args: Any, **options: Any) -> Tensor | None:
            if (logits := own(*args, **options)) is None:  # only one shard has them
                return None
            logits = logits.float() / temperature
            if classes is not None:
                logits[:, classes:] = -torch.inf
            return logits

        model.compute_logits = shaped

    def take_weights(self: Any, weights: Iterable[tuple[str, Tensor]]) -> list[str]:
        """Returns the language model's parameters that got no new value, of which vLLM would only warn."""
        model, loaded = self.get_model(), set[str]()
        language = model.get_language_model() if hasattr(model, "get_language_model") else model
        ids, load = {id(parameter) for parameter in language.parameters()}, model.load_weights
        wanted = [name for name, parameter in model.named_parameters() if id(parameter) in ids]

        def recording(tensors: Iterable[tuple[str, Tensor]]) -> set[str] | None:
            names = load(tensors)
            loaded.update(wanted if names is None else names)  # a few models do not tell
            return names

        with patch.object(model, "load_weights", recording):
            self.reload_weights(weights_iterator=iter(weights))
        return [name for name in wanted if name not in loaded]

    def unused_adapters(self: Any, number: int) -> list[str]:
        """The layers of a loaded adapter that match none of the model's, which vLLM would pass over."""
        manager = self.model_runner.lora_manager._adapter_manager
        adapter = manager.get_adapter(number)
        used = {id(manager._get_lora_layer_weights(adapter, name)) for name in manager.modules}
        return [name for name, layer in adapter.loras.items() if id(layer) not in used]
