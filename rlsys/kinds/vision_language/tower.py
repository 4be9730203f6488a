"""A vision tower's features, taken from the model's own forward pass, so that no architecture needs code of its own."""

import io
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from transformers.modeling_outputs import BaseModelOutputWithPast

from rlsys.data.images import open_picture
from rlsys.errors import RunError
from rlsys.kinds.vision_language.processor import Processor
from rlsys.model.tree.prefix_tree import content_key
from rlsys.trajectory import Picture


@dataclass(frozen=True)
class Features:
    """What the language model gets for one image."""

    rows: Tensor  # [positions, width]; a model that feeds several layers has their rows side by side
    # Where positions have three axes: each row's from the image's start, and last that of the token after it.
    places: np.ndarray | None  # [3, positions + 1]


def trial_picture(height: int = 56, width: int = 112) -> Picture:
    """Returns a picture of fixed random colours, for a forward pass that needs some image."""
    pixels = np.random.default_rng(0).integers(256, size=(4, 4, 3), dtype=np.uint8)
    stream = io.BytesIO()
    Image.fromarray(pixels).resize((width, height)).save(stream, "PNG")
    return Picture(content_key(stream.getvalue()), stream.getvalue())


def model_inputs(processor: Processor, rows: Sequence[Sequence[Picture]], model: Any) -> dict[str, Any]:
    """Returns the model's keyword arguments, on its device, for a batch in which each row holds some pictures."""
    try:
        inputs = processor.inputs([[open_picture(picture) for picture in row] for row in rows])
    except ValueError as error:
        raise RunError(f"{error}. Every node must see the images, unchanged") from None
    embeddings = model.get_input_embeddings().weight
    return {
        name: value.to(embeddings.device, embeddings.dtype if value.is_floating_point() else None)
        if isinstance(value, Tensor)
        else value
        for name, value in inputs.items()
    }


def encode(model: Any, processor: Processor, pictures: Sequence[Picture]) -> list[Features]:
    """Returns each picture's features, from one forward pass of the model with its language model left out."""
    inputs = model_inputs(processor, [[picture] for picture in pictures], model)
    with _listening(model) as language_inputs:
        # Not through `__call__`, whose ZeRO-3 hooks would wait for ranks that have no image for a frozen tower.
        embeds = model.base_model.forward(**inputs, use_cache=False).last_hidden_state
    is_image = inputs["input_ids"] == processor.placeholder
    deeper = language_inputs.get("deepstack_visual_embeds") or ()
    rows = torch.cat([embeds[is_image], *deeper], 1).split(is_image.sum(1).tolist())
    positions = language_inputs.get("position_ids")
    if positions is None or positions.dim() < 3:
        return [Features(image_rows, None) for image_rows in rows]
    image_or_next = is_image | is_image.roll(1, 1)
    places = (positions[-3:, row, image_or_next[row]].cpu().numpy() for row in range(len(rows)))
    return [Features(image_rows, axes - axes.min()) for image_rows, axes in zip(rows, places, strict=True)]


@dataclass
class ListenerOutput(BaseModelOutputWithPast):
    """What stands in for a language model's output. Whole models only pass on these further fields."""

    router_logits: Any = None
    shared_kv_states: Any = None


class _ZeroEmbeddings:
    """Stands in for a language model's table of embeddings."""

    def __init__(self, table: nn.Embedding) -> None:
        self.weight = table.weight.new_zeros(table.embedding_dim).expand(table.num_embeddings, -1)

    def __call__(self, ids: Tensor) -> Tensor:
        return self.weight.new_zeros(*ids.shape, self.weight.shape[1])


class _Listener(nn.Module):
    """Stands in for the language model, and records its inputs. It touches none of that model's weights."""

    def __init__(self, language: Any) -> None:
        super().__init__()
        self.inputs: dict[str, Any] = {}
        self.language = language
        self.embed_tokens = _ZeroEmbeddings(language.get_input_embeddings())

    def __getattr__(self, name: str) -> Any:
        language = self._modules["language"]
        return language if name == "language" else getattr(language, name)

    def get_input_embeddings(self) -> Any:
        return self.embed_tokens

    def get_per_layer_inputs(self, *_: Any) -> None:
        return None

    def forward(self, **inputs: Any) -> Any:
        self.inputs |= inputs
        return ListenerOutput(last_hidden_state=inputs["inputs_embeds"])


@contextmanager
def _listening(model: Any) -> Iterator[dict[str, Any]]:
    """Swaps the language model for a `_Listener`, and yields the dict in which that records its inputs."""
    children = model.base_model._modules
    language = model.get_decoder()
    name = next(name for name, child in children.items() if child is language)
    children[name] = listener = _Listener(language)
    try:
        yield listener.inputs
    finally:
        children[name] = language
