"""Writing a checkpoint as a model folder, a few tensors at a time."""

import json
import re
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor
from transformers import GenerationConfig

from rlsys.config.schema import Config
from rlsys.learner.storage import policy_buckets
from rlsys.model.hollow import HollowPolicy
from rlsys.model.precision import TYPES
from rlsys.model.weights import checked_tensors
from rlsys.utils.files import digest, place_folder, staged_folder, write_json
from rlsys.utils.model_files import WEIGHT_INDEX, WEIGHTS

SHARD_BYTES = 2 << 30
_SHARD_NAME = re.compile(r"model-\d+-of-\d+\.safetensors")


@torch.no_grad()
def export_model(
    config: Config, checkpoint: Path | None, destination: Path, *, merge: bool = False, precision: str = "fp32"
) -> None:
    """Writes a checkpoint, or else the starting model, for `from_pretrained`. It holds about one file's tensors.

    The default is float32, because bf16 rounds small updates away. In a `destination` that exists, only an earlier
    export is replaced.
    """
    hollow = HollowPolicy(config, torch.float32)
    policy = hollow.policy
    dtype = TYPES[precision]
    with staged_folder(destination) as folder:
        if policy.adapters and not merge:
            for name, value in _checkpoint_tensors(hollow, checkpoint):
                policy.get_parameter(name).data = value.to(dtype)
        else:
            _write_shards(hollow.layout.as_stored(_model_weights(hollow, checkpoint, dtype)), folder)
            policy.adapters = None
            _set_dtype(policy.model.config, dtype)
        policy.save_without_weights(folder, config.model.folder())
        if config.kind.writes_text:
            _list_end_tokens(folder, policy.model.config, config.kind.load_tokenizer().end_ids)
        _clear_earlier_export(folder, destination)
        place_folder(folder, destination, last=WEIGHT_INDEX)


def _checkpoint_tensors(hollow: HollowPolicy, checkpoint: Path | None) -> Iterator[tuple[str, Tensor]]:
    if checkpoint:
        for tensors in checked_tensors(hollow.policy.trained_parameters(), policy_buckets(checkpoint)):
            yield from tensors.items()


def _model_weights(hollow: HollowPolicy, checkpoint: Path | None, dtype: torch.dtype) -> Iterator[dict[str, Tensor]]:
    """Yields the model's own tensors by name, merged with any adapters. It loads all other trained ones in place."""
    untrained: dict[Tensor, str] = dict(hollow.names.items())
    for name, value in _checkpoint_tensors(hollow, checkpoint):
        parameter = hollow.policy.get_parameter(name)
        if parameter in untrained:
            yield {untrained.pop(parameter): value.to(dtype)}
        else:
            parameter.copy_(value)
    adapters = hollow.policy.adapters
    for weight, stored in hollow.stored_values(untrained):
        yield {untrained[weight]: (adapters.merged(weight, stored.float()) if adapters else stored).to(dtype)}
    yield hollow.buffers


def _write_shards(buckets: Iterable[dict[str, Tensor]], folder: Path) -> None:
    """Writes the tensors into files of up to SHARD_BYTES, with an index if there are several."""
    names_by_file = []
    total = 0
    for number, shard in enumerate(_shards(buckets)):
        save_file(shard, folder / str(number), {"format": "pt"})
        names_by_file.append(list(shard))
        total += sum(tensor.nbytes for tensor in shard.values())
        shard.clear()
    if len(names_by_file) == 1:
        (folder / "0").rename(folder / WEIGHTS)
        return
    weight_map: dict[str, str] = {}
    for number, names in enumerate(names_by_file):
        file_name = f"model-{number + 1:05}-of-{len(names_by_file):05}.safetensors"
        (folder / str(number)).rename(folder / file_name)
        weight_map |= dict.fromkeys(names, file_name)
    write_json(folder / WEIGHT_INDEX, {"metadata": {"total_size": total}, "weight_map": weight_map})


def _shards(buckets: Iterable[dict[str, Tensor]]) -> Iterator[dict[str, Tensor]]:
    shard: dict[str, Tensor] = {}
    size = 0
    for name, tensor in (named for tensors in buckets for named in tensors.items()):
        if shard and size + tensor.nbytes > SHARD_BYTES:
            yield shard
            shard = {}
            size = 0
        shard[name] = tensor.clone(memory_format=torch.contiguous_format)  # it may be a view of another
        size += tensor.nbytes
    yield shard


def _set_dtype(model_config: Any, dtype: torch.dtype) -> None:
    model_config.dtype = dtype
    for name in model_config.sub_configs:
        if section := getattr(model_config, name, None):
            _set_dtype(section, dtype)


def _clear_earlier_export(export: Path, destination: Path) -> None:
    """Prepares a folder for the files of a new `export`, such that it never holds weights of two models."""
    for file in export.rglob("*"):
        earlier = destination / file.relative_to(export)
        is_weights = file.suffix == ".safetensors" or file.name == WEIGHT_INDEX
        # These are the same in every export of a run, unless the user has edited one.
        if not is_weights and earlier.is_file() and earlier.read_bytes() != file.read_bytes():
            shutil.copyfile(earlier, earlier.with_name(f"{earlier.name}.kept-{digest(earlier)['crc32']:08x}"))
    index = destination / WEIGHT_INDEX
    if index.exists():
        shards = set(json.loads(index.read_bytes())["weight_map"].values())
        index.unlink()
        for shard in filter(_SHARD_NAME.fullmatch, shards):
            (destination / shard).unlink(missing_ok=True)
    if (export / WEIGHT_INDEX).exists():
        (destination / WEIGHTS).unlink(missing_ok=True)  # transformers would prefer it to the shards


def _list_end_tokens(folder: Path, model_config: Any, end_ids: list[int]) -> None:
    """Adds the run's end tokens to those of the exported generation config, so that `generate` stops where it did."""
    file = folder / "generation_config.json"
    if file.exists():
        settings = json.loads(file.read_bytes())
    else:
        settings = GenerationConfig.from_model_config(model_config).to_diff_dict()
        settings.pop("_from_model_config", None)  # with it, transformers would prefer the model's config again
    listed = settings.get("eos_token_id")
    if not isinstance(listed, list):
        listed = [] if listed is None else [listed]
    if unlisted := [token for token in end_ids if token not in listed]:
        write_json(file, settings | {"eos_token_id": listed + unlisted})
