"""A vision-language model as a policy. On the prefix tree its language model runs alone, on each image's features."""

import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlsys.config.schema import ModelConfig
from rlsys.errors import InputError
from rlsys.kinds.vision_language import tower
from rlsys.kinds.vision_language.processor import Processor
from rlsys.model.policy import Policy
from rlsys.model.tree.kept_prefix import Link
from rlsys.model.tree.prefix_tree import PrefixTree, keys_and_rows
from rlsys.trajectory import Picture
from rlsys.utils.tensors import to_array, to_tensor

_CACHE_BYTES = 1 << 30
_IMAGES_AT_ONCE = 4
_WRITTEN_WITH_WEIGHTS = ("config.json", "adapter_config.json", "generation_config.json", "model.safetensors.index.json")


class VisionLanguagePolicy(Policy):
    """A vision tower before a language model. The tower is frozen unless `model.train_vision` is set."""

    def __init__(self, model: Any, config: ModelConfig, folder: Path) -> None:
        super().__init__(model)
        self.processor = Processor(folder, config.image_processor)
        # The tower is all that is not the language model: the encoder and the projection after it.
        self._tower = {name: child for name, child in model.base_model.named_children() if child is not self.text_model}
        self._tower_parameters = dict(model.base_model.named_parameters(recurse=False))
        if not self._tower or self.text_model not in model.base_model.children() or model.config.is_encoder_decoder:
            raise InputError(f"model.path: {type(model).__name__} is not a vision tower before a language model")
        self._frozen = not config.train_vision
        self._features: dict[int, tower.Features] = {}  # of the images that are held
        self._cache: dict[int, Picture] = {}  # pictures with a frozen tower's features, least recently used first
        self._cached_bytes = 0
        if self._frozen:
            # Out of the model's parameters, so that it is not optimised, partitioned, published or checkpointed.
            for name, part in (self._tower | self._tower_parameters).items():
                delattr(model.base_model, name)
                vars(model.base_model)[name] = part.requires_grad_(False)

    @property
    def text_model(self) -> Any:
        return self.model.get_decoder()

    @property
    def has_layer_embeddings(self) -> bool:
        """Whether each layer embeds the tokens once more, as in the small models of Gemma 4."""
        config = self.text_model.config
        return config.model_type == "gemma4_text" and bool(config.hidden_size_per_layer_input)

    def move(self, device: torch.device) -> None:
        super().move(device)
        for child in self._tower.values():
            child.to(device)
        for parameter in self._tower_parameters.values():
            parameter.data = parameter.data.to(device)

    @contextmanager
    def holding(self, contents: Mapping[int, Any]) -> Iterator[None]:
        """Encodes each image once, however many forward passes run inside."""
        outer = self._features
        try:
            if self.shares_prefixes:
                new = [picture for key, picture in contents.items() if key not in outer]
                self._features = outer | self._encoded(new)
            with super().holding(contents):
                yield
        finally:
            self._features = outer

    def portable(self, picture: Picture) -> Picture:
        """Returns a held picture for the other roles: with a frozen tower, as features that spare them the pixels."""
        if not (self._frozen and self.shares_prefixes):
            return picture
        features = self._features[picture.key]
        return replace(picture, source=b"", features=(to_array(features.rows), features.places))

    def forward(self, tree: PrefixTree, link: Link | None = None) -> Tensor:
        if not self._trains_tower or tree.contents:
            return super().forward(tree, link)
        # Every rank must run the tower in every pass, and give its parameters a gradient.
        trial = tower.trial_picture()
        unused = tower.encode(self.model, self.processor, [trial])[0].rows
        return super().forward(tree, link) + 0 * unused.sum()

    def positions(self, tree: PrefixTree) -> np.ndarray:
        placed = self._image_offsets(tree.tokens)
        if placed is None:
            return tree.positions
        offsets, extra = placed
        # What a node takes beyond one position moves all its descendants.
        moved = np.zeros(len(tree) + 1, np.int64)
        moved[1:] += extra
        np.subtract.at(moved, tree.ends, extra)
        return tree.positions + moved.cumsum()[:-1] + offsets

    def shift(self, prompt: np.ndarray) -> int:
        placed = self._image_offsets(prompt)
        return 0 if placed is None else int(placed[1].sum())

    def backbone(self, instructions: np.ndarray | None, **inputs: Any) -> Any:
        if not self.shares_prefixes:
            return self._whole_model_pass(**inputs)
        ids = inputs.pop("input_ids")
        embeds = self.model.get_input_embeddings()(ids.clamp(min=0))
        is_image = ids < 0
        if self._features and is_image.any():
            keys, rows = keys_and_rows(ids[is_image].cpu().numpy())
            distinct_keys, inverse = np.unique(keys, return_inverse=True)
            tables = [self._features[key].rows for key in distinct_keys.tolist()]
            picked = torch.cat(tables)[self.tensor(np.cumsum([0, *map(len, tables)])[inverse] + rows)]
            first, *deeper = picked.split(embeds.shape[-1], 1)
            embeds = embeds.index_put((is_image,), first)
            if deeper:
                inputs |= {"visual_pos_masks": is_image, "deepstack_visual_embeds": deeper}
        if self.has_layer_embeddings:
            tokens = ids.masked_fill(is_image, self.text_model.config.pad_token_id)
            inputs["per_layer_inputs"] = self.text_model.get_per_layer_inputs(tokens, None)
        return self.text_model(inputs_embeds=embeds, **inputs)

    @property
    def _trains_tower(self) -> bool:
        return not self._frozen and self.model.get_input_embeddings().weight.requires_grad

    def _encoded(self, pictures: list[Picture]) -> dict[int, tower.Features]:
        """Returns each picture's features by its key: those that it carries, cached ones, or else new ones."""
        by_key = {}
        for picture in pictures:
            if cached := self._cache.get(picture.key, picture).features:
                by_key[picture.key] = tower.Features(to_tensor(cached[0]).to(self.device, self.model.dtype), cached[1])
                if picture.key in self._cache:
                    self._cache[picture.key] = self._cache.pop(picture.key)
        new = [picture for picture in pictures if picture.key not in by_key]
        batch_size = max(1, len(new)) if self._trains_tower else _IMAGES_AT_ONCE
        for batch in (new[start : start + batch_size] for start in range(0, len(new), batch_size)):
            for picture, features in zip(batch, tower.encode(self.model, self.processor, batch), strict=True):
                by_key[picture.key] = features
                if self._frozen:
                    self._remember(
                        replace(picture, source=b"", features=(to_array(features.rows).copy(), features.places))
                    )
        return by_key

    def _remember(self, picture: Picture) -> None:
        self._cache[picture.key] = picture
        self._cached_bytes += _bytes(picture)
        while self._cached_bytes > _CACHE_BYTES:
            self._cached_bytes -= _bytes(self._cache.pop(next(iter(self._cache))))

    def _image_offsets(self, tokens: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
        """Returns each token's offset from its plain position, [3, tokens], and the positions it takes beyond one.

        Returns None if the tokens hold no image, or one that is not held or whose positions have only one axis.
        """
        indices = np.flatnonzero(tokens < 0)
        keys, rows = keys_and_rows(tokens[indices])
        offsets, extra = np.zeros((3, len(tokens)), np.int64), np.zeros(len(tokens), np.int64)
        for key in np.unique(keys).tolist():
            places = self._features[key].places if key in self._features else None
            if places is None:
                return None
            of_image = keys == key
            last = places.shape[1] - 2
            offsets[:, indices[of_image]] = places[:, rows[of_image]]
            extra[indices[of_image]] = np.where(rows[of_image] == last, places[0, -1], 0) - 1
        return (offsets, extra) if len(indices) else None

    def _whole_model_pass(self, input_ids: Tensor, **inputs: Any) -> Any:
        """Runs the whole model on separate sequences, which encodes an image once for each sequence."""
        base = self.model.base_model
        is_image = input_ids < 0
        rows = [keys_and_rows(ids[ids < 0]) for ids in input_ids.cpu().numpy()]
        pictures = [[self.contents[key] for key in keys[index == 0].tolist()] for keys, index in rows if len(keys)]
        if pictures:
            image_inputs = tower.model_inputs(self.processor, pictures, self.model)
            inputs |= {
                name: value for name, value in image_inputs.items() if name not in ("input_ids", "attention_mask")
            }
            inputs |= {name: is_image.long() for name in image_inputs if name.endswith("token_type_ids")}
        # Models with three axes keep the prompt's shift on themselves, where another prompt would overwrite it.
        cache = inputs.get("cache") or inputs.get("past_key_values")
        if hasattr(base, "rope_deltas"):
            base.rope_deltas = getattr(cache, "rope_deltas", None)
        output = base(input_ids=input_ids.masked_fill(is_image, self.processor.placeholder), **inputs)
        if inputs.get("use_cache") and getattr(base, "rope_deltas", None) is not None:
            (output.get("cache") or output["past_key_values"]).rope_deltas = base.rope_deltas[:1]
        return output

    def _save_companions(self, folder: Path, source: Path) -> None:
        for file in source.iterdir():
            if file.suffix in (".json", ".txt", ".model", ".jinja") and file.name not in _WRITTEN_WITH_WEIGHTS:
                shutil.copyfile(file, folder / file.name)
        self.processor.save_settings(folder)


def _bytes(picture: Picture) -> int:
    return picture.features[0].nbytes if picture.features else 0
