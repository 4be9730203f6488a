"""A peft adapter as `model.path`: the job is then LoRA on that adapter's base model, and goes on with its weights."""

import json
import math
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from rlsys.config.schema import Config, LoraConfig
from rlsys.errors import InputError

ADAPTER_WEIGHTS = "adapter_model.safetensors"
_SETTINGS = "adapter_config.json"
_UNSUPPORTED = ["use_dora", "modules_to_save", "lora_bias", "layer_replication"]
_UNSUPPORTED += ["trainable_token_indices", "alora_invocation_tokens", "use_qalora"]
_PATTERNS = ("rank_pattern", "alpha_pattern")
_WEIGHT = re.compile(r".*\.(\w+)\.lora_[AB]\.weight")


def resolve_adapter(config: Config) -> None:
    """Fills in `model.path` and `lora`, in place, if the job names an adapter. Raises InputError for a bad one."""
    folder = Path(config.model.path)
    names_adapter = (folder / _SETTINGS).is_file() and not (folder / "config.json").exists()
    if names_adapter and config.lora.start:
        raise InputError("lora.start: model.path is an adapter too, and must be the base model")
    if not names_adapter and (not config.lora.start or config.lora.rank):
        return
    key = "model.path" if names_adapter else "lora.start"
    folder = folder if names_adapter else Path(str(config.lora.start))
    settings, lora = read_adapter(folder, key)
    # `experts: true` means any that there are, and a run's saved config has it for a dense model too.
    for name in ("rank", "alpha", "targets", *["experts"] * bool(lora.experts)):
        if getattr(config.lora, name) not in (getattr(LoraConfig(), name), getattr(lora, name)):
            raise InputError(f"lora.{name}: the adapter in {folder} has {getattr(lora, name)}; leave the key out")
    config.lora = replace(lora, start=str(folder))
    if names_adapter:
        config.model.path = _base_model(settings, folder)
        if settings.get("revision"):
            config.model.revisions.setdefault(config.model.path, settings["revision"])


def read_adapter(folder: Path, key: str) -> tuple[dict[str, Any], LoraConfig]:
    """Returns an adapter's own settings, and the section `lora` that has room for it. Raises InputError, with `key`."""
    if not (folder / ADAPTER_WEIGHTS).is_file():
        raise InputError(f"{key}: {folder} has no {ADAPTER_WEIGHTS} (pickled weights are not read)")
    try:
        settings = json.loads((folder / _SETTINGS).read_bytes())
        with safe_open(folder / ADAPTER_WEIGHTS, "numpy") as tensors:
            names = tensors.keys()
        if settings["peft_type"] != "LORA":
            raise InputError(f"{key}: {folder} is of the type {settings['peft_type']}, and only LoRA can go on")
        rank = int(settings["r"])
        alpha = float(settings["lora_alpha"]) * (math.sqrt(rank) if settings.get("use_rslora") else 1)
    except InputError:
        raise
    except (OSError, ValueError, KeyError, TypeError, SafetensorError) as error:
        raise InputError(f"{key}: cannot read the adapter in {folder}: {type(error).__name__}: {error}") from None
    others = [name for name in _UNSUPPORTED if settings.get(name)]
    # peft itself gives experts whose two matrices are one tensor twice the rank.
    others += [name for name in _PATTERNS if any("gate_up_proj" not in layer for layer in settings.get(name) or ())]
    others += [name for name in names if not _WEIGHT.fullmatch(name)]
    # These initialisations change the base weights too.
    others += re.findall("^(?:pissa|olora|corda|loftq).*", str(settings.get("init_lora_weights")))
    if others:
        raise InputError(
            f"{key}: {folder} is more than plain LoRA ({others[0]}); merge it with peft, and name the merged model"
        )
    linears = (name for name in names if not re.search(r"\.experts\.(base_layer\.)*lora_", name))
    targets = sorted({_WEIGHT.sub(r"\1", name) for name in linears})
    return settings, LoraConfig(rank, alpha, targets, experts=bool(settings.get("target_parameters")))


def _base_model(settings: dict[str, Any], folder: Path) -> str:
    base = settings.get("base_model_name_or_path")
    if not base:
        raise InputError(f"model.path: {folder} does not name its base model; name that there, and this in lora.start")
    return str(Path(base).absolute()) if Path(base).is_dir() else base
