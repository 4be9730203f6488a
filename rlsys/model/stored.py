"""Maps between a model's stored tensors and its parameters, which transformers renames, fuses and splits on load."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from copy import deepcopy
from functools import reduce

import torch
from torch import Tensor, nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
    revert_weight_conversion,
)

from rlsys.config.schema import Config
from rlsys.errors import InputError
from rlsys.model.loading import empty_model
from rlsys.utils.model_files import StoredTensor, read_tensors, stored_tensors


class StoredLayout:
    """The names and layout of the tensors in the policy's files. Constructing it reads only their headers."""

    def __init__(self, config: Config) -> None:
        self._model = model = empty_model(config)
        state = model.state_dict()
        conversions = get_model_conversion_mapping(model)
        renamings = [conversion for conversion in conversions if isinstance(conversion, WeightRenaming)]
        converters = [conversion for conversion in conversions if isinstance(conversion, WeightConverter)]
        self._converters = {pattern: converter for converter in converters for pattern in converter.source_patterns}
        # By the name in the model: the stored tensors that make it, each with its converter's pattern or None.
        self._sources: dict[str, dict[StoredTensor, str | None]] = defaultdict(dict)
        # For each parameter that is a part of a stored tensor: the name of that tensor's first part.
        self._split_from: dict[str, str] = {}
        for stored in sorted(stored_tensors(config.model.folder()), key=lambda tensor: dot_natural_key(tensor.name)):
            name, pattern = rename_source_key(stored.name, renamings, converters, model.base_model_prefix, state)
            if name not in state and stored.name in state:
                name, pattern = stored.name, None
            self._sources[name][stored] = pattern
            parts = self._converters[pattern].target_patterns if pattern else []
            if len(parts) > 1:
                self._split_from |= {name.replace(parts[0], part): name for part in parts}
        # As `from_pretrained` leaves it. Without this, transformers would revert to the architecture's usual layout.
        model._weight_conversions = [conversion for conversion in conversions if conversion.was_used()]
        self._reverse_renamings = [rule.reverse_transform() for rule in reversed(renamings) if rule.was_used()]

    def untrained_tensors(self, trained: Mapping[str, str]) -> list[StoredTensor]:
        """Returns the stored tensors that go into none of the `trained` parameters, given as by `first_names`.

        Raises InputError for a parameter that is not found in the files: its old value could be among those returned.
        """
        in_files = {trained[name] for name in (*self._sources, *self._split_from) if name in trained}
        if missing := sorted(set(trained.values()) - in_files):
            raise InputError(f"model.path: no tensor in the model's files is known to hold {missing[0]}")
        return [stored for name, sources in self._sources.items() if name not in trained for stored in sources]

    def stored_name(self, name: str) -> str:
        """Returns a tensor's `name`, from the model or its adapter, with the layers named as in the files."""
        return rename_source_key(name, self._reverse_renamings, [], reverse=True)[0]

    def as_stored(self, buckets: Iterable[Mapping[str, Tensor]]) -> Iterator[dict[str, Tensor]]:
        """Yields the `buckets` in the files' names and layout. The parts of one stored tensor go out together."""
        unseen = dict(self._split_from)
        waiting: dict[str, Tensor] = {}
        for bucket in buckets:
            waiting |= bucket
            unseen = {name: first for name, first in unseen.items() if name not in bucket}
            incomplete = set(unseen.values())
            ready = {name: waiting.pop(name) for name in list(waiting) if self._split_from.get(name) not in incomplete}
            if ready:
                yield revert_weight_conversion(self._model, ready)

    def holds(self, name: str) -> bool:
        """Returns whether the files hold the model's tensor of that `name`."""
        return self._split_from.get(name, name) in self._sources

    def is_in_bf16(self, name: str) -> bool:
        """Returns whether all that the files hold of the model's tensor of that `name` is bf16."""
        return all(stored.dtype == "BF16" for stored in self._sources.get(self._split_from.get(name, name), ()))

    def read(self, names: Collection[str]) -> Iterator[tuple[str, Tensor]]:
        """Yields the model's tensors with these `names` one by one, in the stored type. Most are only mapped."""
        needed = {self._split_from.get(name, name) for name in names}
        for name, sources in self._sources.items():
            if name in needed:
                yield from ((part, value) for part, value in self._convert(name, sources) if part in names)

    def _convert(self, name: str, sources: Mapping[StoredTensor, str | None]) -> Iterator[tuple[str, Tensor]]:
        """Yields the model's tensors that the `sources` of `name` make."""
        tensors = dict(read_tensors(sources))
        first, pattern = next(iter(sources.items()))
        if pattern is None:
            yield name, tensors[first.name]
            return
        dtype = reduce(torch.promote_types, (tensor.dtype for tensor in tensors.values()))
        converter = deepcopy(self._converters[pattern])
        for stored, pattern in sources.items():
            converter.add_tensor(name, stored.name, pattern, tensors[stored.name].to(dtype))
        for part, value in converter.convert(name, model=self._model, config=self._model.config).items():
            yield part, (value[0] if isinstance(value, list) else value).contiguous()


def first_names(model: nn.Module) -> dict[str, str]:
    """Maps each name of a parameter to the one that `named_parameters` gives it. They differ for a tied weight."""
    first = {parameter: name for name, parameter in model.named_parameters()}
    return {name: first[parameter] for name, parameter in model.named_parameters(remove_duplicate=False)}
