"""Finding a model's files, in a folder or on the Hugging Face hub."""

import hashlib
import json
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safetensors import SafetensorError, safe_open

from rlsys.errors import InputError
from rlsys.utils.files import files_fingerprint

if TYPE_CHECKING:
    from torch import Tensor

_CONFIG = "config.json"
WEIGHTS = "model.safetensors"
WEIGHT_INDEX = "model.safetensors.index.json"
_EXTRA_WEIGHTS = ("bits.safetensors", "instruction.safetensors")
_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
# Each is asked for by name, because a mirror need not serve a list of a model's files.
_OPTIONAL_FILES = (
    "generation_config.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/tool_use.jinja",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "vocab.txt",
    "merges.txt",
    "tekken.json",
    "spiece.model",
    "spm.model",
    "sentencepiece.bpe.model",
    "video_preprocessor_config.json",
    *_PROCESSOR_FILES,
    "codec/codec.json",
    "codec/codec.safetensors",
    *_EXTRA_WEIGHTS,
    "interleaved.json",
    "world.json",
    "tokenizer.model",
    "tokenizer.json",
    "tokenizer_config.json",
)
_SAMPLE_BYTES = 1 << 20
# torch's names for the unquantised types, by those of safetensors.
FLOAT_TYPES = {"BF16": "bfloat16", "F16": "float16", "F32": "float32", "F64": "float64"}
# As transformers, older versions of compressed-tensors, and MLX write it.
_QUANTISATION_KEYS = ("quantization_config", "compression_config", "quantization")
_QUANTISED_REMEDY = (
    "rlsys needs weights in bf16, fp16 or fp32: name the checkpoint that this one was made from, "
    "or a copy that you have dequantised and saved"
)


@dataclass(frozen=True)
class StoredTensor:
    """A tensor in a safetensors file, as the file's header describes it."""

    file: Path
    name: str
    dtype: str  # as safetensors names it, such as BF16
    numel: int


def locate_model(path: str, key: str = "model.path", revisions: Mapping[str, str] | None = None) -> Path:
    """Returns the folder of a model that is named by its folder or its hub name. Raises InputError, naming `key`.

    `revisions` gives a branch, tag or commit for hub names. A model that is whole in the cache is used without asking
    the hub. A model whose config says that it is quantised is refused, before its weights are downloaded.
    """
    revision = (revisions or {}).get(path)
    folder = Path(path) if Path(path).is_dir() else _cached(path, key, revision) or _download(path, key, revision)
    if missing := _missing(folder):
        raise InputError(f"{key}: {path} has no {missing}")
    _refuse_quantised_config(folder / _CONFIG, path, key)
    return folder


def locate_config(path: str, key: str, revisions: Mapping[str, str]) -> Path:
    """Does as `locate_model`, for a folder that need hold only the model's config.json."""
    if not Path(path).is_dir():
        _require_hub_name(path, key)
    file = (
        Path(path, _CONFIG)
        if Path(path).is_dir()
        else fetch_file(path, _CONFIG, key, revisions.get(path), required=True)
    )
    if file is None or not file.is_file():
        raise InputError(f"{key}: {path} has no {_CONFIG}")
    _refuse_quantised_config(file, path, key)
    return file.parent


def hub_commit(path: str, key: str, revisions: Mapping[str, str]) -> str | None:
    """Returns the commit at which `locate_model` finds a hub model, or None for a folder."""
    return None if Path(path).is_dir() else locate_model(path, key, revisions).name


def is_model_local(path: str, revisions: Mapping[str, str]) -> bool:
    """Returns whether `locate_model` would need no download."""
    return Path(path).is_dir() or _cached(path, "model.path", revisions.get(path)) is not None


def stored_tensors(folder: Path, key: str = "model.path") -> list[StoredTensor]:
    """Lists the tensors of a model's files from their headers. Raises InputError, naming `key`."""
    stored = []
    for file in _weight_files(folder):
        try:
            with safe_open(file, "numpy") as tensors:
                for name in tensors.offset_keys():
                    tensor = tensors.get_slice(name)
                    stored.append(StoredTensor(file, name, tensor.get_dtype(), math.prod(tensor.get_shape())))
        except SafetensorError as error:
            raise InputError(f"{key}: {file} is damaged: {error}") from error
    return stored


def read_tensors(stored: Iterable[StoredTensor]) -> Iterator[tuple[str, "Tensor"]]:
    """Yields each tensor with its name. They are mapped from their files, so only what is used is read."""
    for file, in_file in groupby(stored, lambda tensor: tensor.file):
        with safe_open(file, "pt") as tensors:
            yield from ((tensor.name, tensors.get_tensor(tensor.name)) for tensor in in_file)


def parameter_counts(folder: Path) -> Counter[str]:
    """Returns how many parameters the model in `folder` has of each stored type, such as BF16 or F32."""
    counts: Counter[str] = Counter()
    for tensor in stored_tensors(folder):
        counts[tensor.dtype] += tensor.numel
    return counts


def refuse_quantised_tensors(folder: Path, key: str) -> None:
    """Raises InputError for quantised weights, which some tools write without saying so in the config."""
    for tensor in stored_tensors(folder, key):
        if tensor.name.endswith("weight") and tensor.dtype not in FLOAT_TYPES:
            raise InputError(f"{key}: {folder} is quantised ({tensor.name} is {tensor.dtype}). {_QUANTISED_REMEDY}")


def model_fingerprints(folder: Path, key: str) -> dict[str, str]:
    """Returns two fingerprints of the model that the config's `key` names, by their names in a run's identity.

    One covers every byte of the weights. The other covers the config and three pieces of each file, and is the only
    one that version 0.1 stored.
    """
    files = [*_weight_files(folder), *(folder / name for name in _EXTRA_WEIGHTS if (folder / name).exists())]
    sampled = hashlib.sha256((folder / _CONFIG).read_bytes())
    for file in files:
        size = file.stat().st_size
        with file.open("rb") as stream:
            for offset in (0, size // 2, max(0, size - _SAMPLE_BYTES)):
                stream.seek(offset)
                sampled.update(stream.read(_SAMPLE_BYTES))
    return {key: sampled.hexdigest(), f"{key} (all weights)": files_fingerprint(files)}


def _cached(name: str, key: str, revision: str | None) -> Path | None:
    """Returns the model's folder in the hub's cache, if all that a job needs of it is there."""
    from huggingface_hub import try_to_load_from_cache

    _require_hub_name(name, key)
    config = try_to_load_from_cache(name, _CONFIG, revision=revision)
    if not isinstance(config, str):
        return None
    folder = Path(config).parent
    # Another program may have fetched the weights alone.
    reads_text = key != "world.vgg" and not (folder / "world.json").exists()
    lacks_tokenizer = reads_text and not any(folder.glob("tokenizer*"))
    reads_images = b'"vision_config"' in Path(config).read_bytes()
    lacks_processor = reads_images and not any((folder / file).exists() for file in _PROCESSOR_FILES)
    return None if _missing(folder) or lacks_tokenizer or lacks_processor else folder


def _require_hub_name(name: str, key: str) -> None:
    from huggingface_hub.errors import HFValidationError
    from huggingface_hub.utils import validate_repo_id

    try:
        validate_repo_id(name)
    except HFValidationError:
        raise InputError(f"{key}: no folder {name}") from None


def _download(name: str, key: str, revision: str | None) -> Path:
    """Fetches one commit's files, and returns their folder. Weights come last, so a partial copy never looks whole."""
    config = fetch_file(name, _CONFIG, key, revision, required=True)
    assert config is not None
    _refuse_quantised_config(config, name, key)
    folder = config.parent
    commit = folder.name
    for file in _OPTIONAL_FILES:
        fetch_file(name, file, key, commit)
    if not fetch_file(name, WEIGHTS, key, commit) and fetch_file(name, WEIGHT_INDEX, key, commit):
        for shard in _weight_files(folder):
            fetch_file(name, shard.relative_to(folder).as_posix(), key, commit, required=True)
    return folder


def fetch_file(name: str, file: str, key: str, revision: str | None, *, required: bool = False) -> Path | None:
    """Returns one file of a hub model, or None for an optional one that the hub, or offline the cache, lacks."""
    from huggingface_hub import is_offline_mode
    from transformers.utils import cached_file

    try:
        path = cached_file(name, file, revision=revision)
    except Exception as error:
        causes = list(_causes(error))
        statuses = [cause.response.status_code for cause in causes if getattr(cause, "response", None) is not None]
        # transformers reports a missing file without a cause, and a mirror's plain 404 as a lost connection.
        absent = len(causes) == 1 or statuses[:1] == [404] or is_offline_mode()
        if absent and isinstance(error, OSError) and not required:
            return None
        reason = " ".join(str(error).split())[:600] + (f" (status {statuses[0]})" if statuses else "")
        raise InputError(f"{key}: {name} is not a folder, and the hub did not supply its {file}: {reason}") from error
    if path is None:  # as transformers reports a missing config
        raise InputError(f"{key}: {name} is not a folder, and on the hub it has no {file}")
    return Path(path)


def _refuse_quantised_config(file: Path, path: str, key: str) -> None:
    """Raises InputError if a model's config, or one inside it such as `text_config`, describes a quantisation."""

    def check(section: dict[str, Any]) -> dict[str, Any]:
        for entry in _QUANTISATION_KEYS:
            settings = section.get(entry)
            if settings and isinstance(settings, dict):
                method = f": {settings['quant_method']}" if "quant_method" in settings else ""
                raise InputError(f"{key}: {path} is quantised (its {_CONFIG} has {entry}{method}). {_QUANTISED_REMEDY}")
        return section

    try:
        json.loads(file.read_bytes(), object_hook=check)
    except (json.JSONDecodeError, UnicodeDecodeError) as error:
        raise InputError(f"{key}: cannot read the config in {file.parent}: {error}") from error


def _causes(error: BaseException | None) -> Iterator[Any]:
    while error is not None:
        yield error
        error = error.__cause__


def _weight_files(folder: Path) -> list[Path]:
    index = folder / WEIGHT_INDEX
    if not index.is_file():
        return [folder / WEIGHTS]
    try:
        return [folder / name for name in sorted(set(json.loads(index.read_bytes())["weight_map"].values()))]
    except (ValueError, KeyError) as error:
        raise InputError(f"model.path: {index} is damaged: {error}") from error


def _missing(folder: Path) -> str | None:
    """Returns the name of the first file that the model lacks, with a hint where there is one, or None."""
    for file in [folder / _CONFIG, *_weight_files(folder)]:
        if not file.is_file() and (folder / "adapter_config.json").exists():
            return (
                f"{file.name}: it is an adapter, which only `model.path` can be; `rlsys export --merge` makes a model"
            )
        if not file.is_file():
            return file.name + (" (pickled weights are not read)" if file.name == WEIGHTS else "")
    return None
