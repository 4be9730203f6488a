"""From `model.path` to a checked policy on this process's device."""

import logging
from pathlib import Path
from typing import Any

import torch
import transformers

from rlsys.config.schema import Config
from rlsys.errors import InputError
from rlsys.model.lora import Adapters
from rlsys.model.model_config import whole_config
from rlsys.model.onednn import route_linears
from rlsys.model.policy import Policy
from rlsys.model.probes import probe
from rlsys.utils.tensors import local_device


def load_policy(config: Config) -> Policy:
    """Returns the policy on this process's device. Raises InputError for a model that rlsys would score wrongly."""
    device = local_device()
    policy = read_policy(config, compute_type(config))
    policy.move(device)
    if device.type == "cpu":  # it would advise kernels that only GPUs have
        logging.getLogger("transformers.integrations.hub_kernels").setLevel(logging.ERROR)
    route_linears(policy)  # on a CPU, oneDNN can be faster
    probe(policy, config.kind)
    # This is set after `probe`, whose checks would otherwise compile float32 kernels that nothing else uses.
    policy.compiles = config.model.compile and device.type == "cuda"
    return policy


def compute_type(config: Config) -> torch.dtype:
    """Returns the type that `model.precision` selects. `auto` is bf16 only on a GPU that has it natively."""
    native = local_device().type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    precision = config.model.precision
    return torch.bfloat16 if precision == "bf16" or (precision == "auto" and native) else torch.float32


def read_policy(config: Config, dtype: torch.dtype) -> Policy:
    """Returns the policy on the CPU, with any adapters and unchecked. `config` must be as `make_plan` fills it in."""
    folder = config.model.folder()
    return _make_policy(load_model(folder, dtype, vision=config.kind.sees_images), config, folder)


def empty_policy(config: Config) -> Policy:
    """Returns the policy on the meta device: the names and shapes of its parameters, without their values."""
    with torch.device("meta"):
        return _make_policy(empty_model(config), config, config.model.folder())


def empty_model(config: Config) -> Any:
    """Returns the transformers model on the meta device, without adapters. A kind that sees images gets its tower."""
    auto_class = _auto_class(vision=config.kind.sees_images)
    with torch.device("meta"):
        return auto_class.from_config(whole_config(config.model.folder()), trust_remote_code=False)


def _make_policy(model: Any, config: Config, folder: Path) -> Policy:
    policy = config.kind.make_policy(model, folder)
    if config.lora.rank:
        policy.adapters = Adapters(model, policy.text_model, config)
    return policy


def load_model(folder: Path, dtype: torch.dtype, *, vision: bool = False) -> Any:
    """Returns the transformers model in `folder`. Raises InputError if it does not load or lacks weights."""
    auto_class = _auto_class(vision=vision)
    transformers.utils.logging.disable_progress_bar()
    try:
        model, report = auto_class.from_pretrained(
            folder,
            dtype=dtype,
            use_safetensors=True,
            trust_remote_code=False,
            use_kernels=False,  # newer versions of transformers would fetch kernels from the hub
            output_loading_info=True,
        )
    except (ValueError, OSError, RuntimeError) as error:
        cause = str(error).partition("\n")[0]
        raise InputError(f"model.path: {folder} does not load with {auto_class.__name__}: {cause}") from error
    # Each actor would fill missing weights with different random values.
    if missing := sorted(report["missing_keys"]):
        raise InputError(f"model.path: {folder} lacks {len(missing)} of the model's weights, such as {missing[0]}")
    return model


def _auto_class(*, vision: bool) -> Any:
    return transformers.AutoModelForImageTextToText if vision else transformers.AutoModelForCausalLM
