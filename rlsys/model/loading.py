"""From `model.path` to a checked policy on this process's device."""

import logging
from pathlib import Path
from typing import Any

import torch
import transformers

from rlsys.config.schema import Config
from rlsys.errors import InputError
from rlsys.model.compiling import why_no_cpu_compiler, why_too_narrow
from rlsys.model.lora import Adapters
from rlsys.model.model_config import whole_config
from rlsys.model.policy import Policy
from rlsys.model.precision import compute_type
from rlsys.model.probes import probe
from rlsys.model.products import route_linears
from rlsys.utils.tensors import local_device


def load_policy(config: Config) -> Policy:
    """Returns the policy on this process's device. Raises InputError for a model that rlsys would score wrongly."""
    return ready_policy(read_policy(config, compute_type(config)), config)


def ready_policy(policy: Policy, config: Config) -> Policy:
    """Moves a policy to this process's device, checks it, chooses its kernels, and returns it."""
    device = local_device()
    policy.move(device)
    if device.type == "cpu":  # it would advise kernels that only GPUs have
        logging.getLogger("transformers.integrations.hub_kernels").setLevel(logging.ERROR)
    route_linears(policy)  # on a CPU, oneDNN can be faster
    probe(policy, config.kind)
    # These are set after `probe`, whose checks would otherwise compile float32 kernels that nothing else uses.
    policy.uncompiled_because = _why_uncompiled(policy, config)
    policy.uses_flex_attention = policy.compiles and device.type == "cuda"
    return policy


def _why_uncompiled(policy: Policy, config: Config) -> str | None:
    if not config.model.compile:
        return "model.compile is false"
    if torch._dynamo.config.disable:
        return "TORCH_COMPILE_DISABLE is set"
    return None if policy.device.type == "cuda" else why_too_narrow(policy.width) or why_no_cpu_compiler()


def read_policy(config: Config, dtype: torch.dtype) -> Policy:
    """Returns the policy on the CPU, with any adapters and unchecked. `config` must be as `make_plan` fills it in."""
    return make_policy(load_model(config.model.folder(), dtype, vision=config.kind.sees_images), config)


def empty_policy(config: Config) -> Policy:
    """Returns the policy on the meta device: the names and shapes of its parameters, without their values."""
    with torch.device("meta"):
        return make_policy(empty_model(config), config)


def empty_model(config: Config) -> Any:
    """Returns the transformers model on the meta device, without adapters. A kind that sees images gets its tower."""
    with torch.device("meta"):
        return model_from_config(config, torch.float32)


def model_from_config(config: Config, dtype: torch.dtype) -> Any:
    """Returns a new transformers model of the policy's architecture. It reads no weights."""
    auto_class = _auto_class(vision=config.kind.sees_images)
    return auto_class.from_config(whole_config(config.model.folder()), dtype=dtype, trust_remote_code=False)


def make_policy(model: Any, config: Config) -> Policy:
    """Returns the job's policy around a transformers `model`, with any adapters."""
    policy = config.kind.make_policy(model, config.model.folder())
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
