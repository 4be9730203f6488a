"""The type that `model.precision` stands for on this process's hardware."""

from typing import Literal

import torch

from rlsys.config.schema import Config
from rlsys.model.compiling import MIN_WIDTH
from rlsys.model.model_config import whole_config
from rlsys.utils.tensors import local_device

TYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}


def resolve_precision(config: Config) -> Literal["fp32", "bf16"]:
    """Returns `model.precision`. `auto` is bf16 on hardware that has it, but on a CPU not for a narrow model.

    There, the products of a narrow model are too small to win back the time of the casts.
    """
    if config.model.precision != "auto":
        return config.model.precision
    if not has_native_bf16():
        return "fp32"
    if local_device().type == "cuda":
        return "bf16"
    width = getattr(whole_config(config.model.folder()).get_text_config(), "hidden_size", 0)
    return "bf16" if width >= MIN_WIDTH else "fp32"


def compute_type(config: Config) -> torch.dtype:
    """Returns the type of `resolve_precision`."""
    return TYPES[resolve_precision(config)]


def has_native_bf16() -> bool:
    """Returns whether this process's device has bf16 products. Emulated ones are 4 to 90 times slower than float32."""
    if local_device().type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    capabilities = torch.cpu.get_capabilities()
    return bool(capabilities.get("avx512_bf16") or capabilities.get("amx_bf16"))
