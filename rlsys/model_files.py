"""Finding a model's files, in a folder or on the Hugging Face hub."""

import hashlib
import json
import math
from collections import Counter
from pathlib import Path

from huggingface_hub import snapshot_download
from huggingface_hub.errors import HFValidationError, LocalEntryNotFoundError
from safetensors import SafetensorError, safe_open

from rlsys.errors import InputError

_WANTED = ["*.json", "model*.safetensors", "*.txt", "*.model", "*.jinja", "codec/*"]
_EXTRA_WEIGHTS = ["bits.safetensors", "instruction.safetensors"]
_SAMPLE_BYTES = 1 << 20


def locate_model(path: str, key: str = "model.path") -> Path:
    """The folder of a model. A hub model that is whole in the cache is used without asking the hub."""
    folder = Path(path) if Path(path).is_dir() else _from_hub(path, key)
    if missing := _missing(folder):
        raise InputError(f"{key}: {path} has no {missing}")
    return folder


def is_at_hand(path: str) -> bool:
    """Whether `locate_model` would need no download."""
    return Path(path).is_dir() or _cached(path, "model.path") is not None


def parameter_counts(folder: Path) -> Counter[str]:
    """By the type in which they are stored, such as BF16 or F32."""
    counts: Counter[str] = Counter()
    for file in _weight_files(folder):
        try:
            with safe_open(file, "numpy") as tensors:
                for tensor in map(tensors.get_slice, tensors.keys()):
                    counts[tensor.get_dtype()] += math.prod(tensor.get_shape())
        except SafetensorError as error:
            raise InputError(f"model.path: {file} is damaged: {error}") from error
    return counts


def model_fingerprint(folder: Path) -> str:
    """Tells models apart by their config and the head, middle and tail of each weight file: quick at any size."""
    digest = hashlib.sha256((folder / "config.json").read_bytes())
    for file in [*_weight_files(folder), *(folder / name for name in _EXTRA_WEIGHTS if (folder / name).exists())]:
        size = file.stat().st_size
        with file.open("rb") as stream:
            for offset in (0, size // 2, max(0, size - _SAMPLE_BYTES)):
                stream.seek(offset)
                digest.update(stream.read(_SAMPLE_BYTES))
    return digest.hexdigest()


def _cached(name: str, key: str) -> Path | None:
    try:
        cached = Path(snapshot_download(name, allow_patterns=_WANTED + _EXTRA_WEIGHTS, local_files_only=True))
        # Another program may have fetched the weights alone.
        needs_none = key == "world.vgg" or (cached / "world.json").exists()
        if not _missing(cached) and (needs_none or any(cached.glob("tokenizer*"))):
            return cached
    except HFValidationError:
        raise InputError(f"{key}: no folder {name}") from None
    except LocalEntryNotFoundError:
        pass
    return None


def _from_hub(name: str, key: str) -> Path:
    if cached := _cached(name, key):
        return cached
    try:
        return Path(snapshot_download(name, allow_patterns=_WANTED + _EXTRA_WEIGHTS))
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        raise InputError(f"{key}: {name} is not a folder, and the hub did not supply it: {cause}") from error


def _weight_files(folder: Path) -> list[Path]:
    index = folder / "model.safetensors.index.json"
    if not index.is_file():
        return [folder / "model.safetensors"]
    try:
        return [folder / name for name in sorted(set(json.loads(index.read_bytes())["weight_map"].values()))]
    except (ValueError, KeyError) as error:
        raise InputError(f"model.path: {index} is damaged: {error}") from error


def _missing(folder: Path) -> str | None:
    for file in [folder / "config.json", *_weight_files(folder)]:
        if not file.is_file() and (folder / "adapter_config.json").exists():
            return f"{file.name}: it is an adapter, which `rlsys export --merge` or peft makes into a model"
        if not file.is_file():
            return file.name + (" (pickled weights are not read)" if any(folder.glob("*.bin")) else "")
    return None
