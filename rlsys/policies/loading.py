"""From `model.path` to a checked policy on this process's device."""

from pathlib import Path
from typing import Any

import torch
import transformers

from rlsys.arrays import local_device
from rlsys.config import Config
from rlsys.errors import InputError
from rlsys.model_files import locate_model
from rlsys.policies.policy import Policy
from rlsys.policies.probes import check_head, share_prefixes
from rlsys.policies.world import WorldPolicy


def load_policy(config: Config) -> Policy:
    device, model = local_device(), config.model
    native = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    bf16 = model.precision == "bf16" or (model.precision == "auto" and native)
    policy = read_policy(config, torch.bfloat16 if bf16 else torch.float32).to(device)
    check_head(policy)
    policy.separate_because = share_prefixes(policy) if model.share_prefixes else "model.share_prefixes is false"
    return policy


def read_policy(config: Config, dtype: torch.dtype) -> Policy:
    """As it is stored: on the CPU, and unchecked."""
    folder = locate_model(config.model.path)
    model = _load_model(folder, dtype)
    return WorldPolicy(model, config.world, folder) if config.is_world else Policy(model)


def _load_model(folder: Path, dtype: torch.dtype) -> Any:
    transformers.utils.logging.disable_progress_bar()
    try:
        model, report = transformers.AutoModelForCausalLM.from_pretrained(
            folder,
            dtype=dtype,
            use_safetensors=True,
            trust_remote_code=False,
            use_kernels=False,  # newer versions of transformers would fetch kernels from the hub
            output_loading_info=True,
        )
    except (ValueError, OSError, RuntimeError) as error:
        cause = str(error).partition("\n")[0]
        raise InputError(f"model.path: {folder} does not load as a causal language model: {cause}") from error
    # Each actor would draw its own random values for them.
    if missing := sorted(report["missing_keys"]):
        raise InputError(f"model.path: {folder} lacks {len(missing)} of the model's weights, such as {missing[0]}")
    return model
