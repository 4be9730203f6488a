"""The command `rlsys world convert`: RLVR-World's published model and tokenizer to one model folder."""

import json
import pickletools
import zipfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from rlsys.errors import blaming
from rlsys.kinds.world.codec import vocabulary_of
from rlsys.kinds.world.compressive import CompressiveCodec
from rlsys.kinds.world.config import WORLD, Layout, WorldConfig
from rlsys.kinds.world.policy import WorldPolicy
from rlsys.model.loading import load_model
from rlsys.reporting.terminal import Terminal
from rlsys.utils.files import new_folder, read_text, staged_folder

_TOKENIZER_CLASS = "CompressiveVQModelFSQ"
# Its config gives a codebook by its size in bits.
_LEVELS = {8: [8, 6, 5], 10: [8, 5, 5, 5], 12: [7, 5, 5, 5, 5], 14: [8, 8, 8, 6, 5], 16: [8, 8, 8, 5, 5, 5]}
# No tensor would show another value of these.
_FIXED = {"act_fn": "silu", "norm_type": "group", "context_length": 1, "in_channels": 3, "out_channels": 3}


def convert(model: Path, tokenizer: Path, destination: Path, *, action_ranges: Path | None) -> None:
    """Writes the `model` to `destination`, with the `tokenizer` as its codec. Refuses any missing or extra tensor."""
    with new_folder(destination) as folder:
        with blaming("--action-ranges"):
            ranges = _read_ranges(action_ranges) if action_ranges else None
        with blaming("TOKENIZER"):
            codec = _read_tokenizer(tokenizer)
        world = WorldConfig(action_ranges=ranges, fit_action_ranges=False)
        world = WORLD.complete(world, folder, vocabulary_of(codec))
        with blaming("MODEL"):
            llama = _read_model(model, Layout.of(world))
        with staged_folder(folder) as codec_folder:
            codec.save(codec_folder)
            WorldPolicy(llama, replace(world, codec=str(codec_folder)), folder).save_new(folder, model)
    terminal = Terminal()
    height, width = codec.size
    terminal.say(f"The model and its codec are in {destination}. Import its episodes with --size {width}x{height}.")
    if ranges is None:
        terminal.say("It has no action ranges, so a job must give those of its training in world.action_ranges.")


def _read_tokenizer(folder: Path) -> CompressiveCodec:
    file = folder / "config.json"
    config = _read_json(file)
    name = config.get("_class_name") if isinstance(config, dict) else None
    if name != _TOKENIZER_CLASS:
        raise ValueError(f"{file} describes a {name}, and not a {_TOKENIZER_CLASS} such as rt1-compressive-tokenizer")
    for key, value in _FIXED.items():
        if config.get(key, value) != value:
            raise ValueError(f"{file} has {key} {config[key]!r}, and only {value!r} is supported")
    try:
        codec = CompressiveCodec(
            height=config.get("resolution", 256),
            channels=config["block_out_channels"],
            layers=config["layers_per_block"],
            latents=config["latent_channels"],
            groups=config.get("norm_num_groups", 32),
            context_attention=config.get("mid_block_add_attention", True),
            attention_height=config.get("max_att_resolution", 32),
            patch=config.get("patch_size", 4),
            context_levels=_LEVELS[config.get("vq_fsq_levels", 12)],
            frame_levels=_LEVELS[config.get("dyn_fsq_levels", 12)],
        )
    except (KeyError, TypeError) as error:
        raise ValueError(f"{file} lacks a setting, or has an unknown value: {error}") from None
    tensors = _read_tensors(folder)
    _require_same_tensors(folder, tensors, codec)
    codec.load_state_dict(tensors)
    return codec


def _read_model(folder: Path, layout: Layout) -> Any:
    tensors = _read_tensors(folder)
    llama = load_model(folder, torch.float32)
    if llama.config.tie_word_embeddings:
        tensors.setdefault("lm_head.weight", llama.get_input_embeddings().weight)
    _require_same_tensors(folder, tensors, llama)
    if llama.config.vocab_size < layout.tokens:
        raise ValueError(
            f"{folder} has {llama.config.vocab_size:,} tokens, and this tokenizer needs {layout.tokens:,}; only a "
            "multi-step model, such as rt1-world-model-multi-step-base, goes with it"
        )
    return llama


def _read_tensors(folder: Path) -> dict[str, Tensor]:
    files = sorted(folder.glob("*.safetensors"))
    if not files:
        raise ValueError(f"{folder} is no folder with a .safetensors file; pickled weights are not read")
    tensors: dict[str, Tensor] = {}
    for file in files:
        try:
            of_file = load_file(file)
        except (SafetensorError, OSError) as error:
            raise ValueError(f"cannot read {file}: {error}; was it fetched without Git LFS?") from None
        if twice := tensors.keys() & of_file.keys():
            raise ValueError(f"{file} and another file beside it both have {min(twice)}; keep one set of weights")
        tensors |= of_file
    return tensors


def _require_same_tensors(folder: Path, tensors: Mapping[str, Tensor], module: nn.Module) -> None:
    expected = module.state_dict()
    shared = expected.keys() & tensors.keys()
    faults = {
        "missing": expected.keys() - shared,
        "extra": tensors.keys() - shared,
        "of another shape": {name for name in shared if tensors[name].shape != expected[name].shape},
    }
    if found := [f"{len(names)} {fault}, such as {min(names)}" for fault, names in faults.items() if names]:
        raise ValueError(f"the tensors in {folder} do not fit its config.json: {'; '.join(found)}")


def _read_ranges(file: Path) -> list[list[float]]:
    """Returns the [low, high] of each action value, from JSON or from a tensor that torch saved."""
    ranges = _saved_pairs(file) if file.suffix.lower() in (".pt", ".pth") else _read_json(file)
    try:
        return [[float(low), float(high)] for low, high in ranges]
    except (TypeError, ValueError):
        raise ValueError(f"{file} must hold a list with a [low, high] for each action value") from None


def _saved_pairs(file: Path) -> list[list[float]]:
    """Returns the one float32 tensor [values, 2] in a file of torch's. Its pickle is disassembled, and never run."""
    try:
        with zipfile.ZipFile(file) as archive:
            members = {name.partition("/")[2]: name for name in archive.namelist()}
            values = np.frombuffer(archive.read(members["data/0"]), "<f4")
            program = list(pickletools.genops(archive.read(members["data.pkl"])))
    except (OSError, KeyError, ValueError, zipfile.BadZipFile) as error:
        raise ValueError(f"cannot read {file} as a tensor that torch saved: {error}") from None
    names = [argument for code, argument, _ in program if code.name == "GLOBAL"]
    numbers = [argument for code, argument, _ in program if code.name.startswith("BININT")]
    # The storage's length, the offset, the shape and the strides.
    if "torch FloatStorage" not in names or numbers != [len(values), 0, len(values) // 2, 2, 2, 1]:
        raise ValueError(f"{file} holds something other than one float32 tensor [values, 2]; give the ranges as JSON")
    return values.reshape(-1, 2).tolist()


def _read_json(file: Path) -> Any:
    try:
        return json.loads(read_text(file))
    except json.JSONDecodeError as error:
        raise ValueError(f"{file} is not valid JSON ({error})") from None
