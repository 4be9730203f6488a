"""What a model's config.json says."""

from pathlib import Path
from typing import Any

import transformers

from rlsys.errors import InputError


def read_config(folder: Path, *, vision: bool = False) -> Any:
    """Returns the language model's config. Raises InputError unless it is causal, or with `vision` reads images."""
    config = whole_config(folder)
    known = transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING if vision else transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    if type(config) not in known:
        wanted = "vision-language" if vision else "causal language"
        raise InputError(f"model.path: {folder} holds a {config.model_type} model, not a {wanted} model")
    return config.get_text_config()


def whole_config(folder: Path) -> Any:
    """Returns the config in `folder`, with any vision tower's. Raises InputError if it cannot be read."""
    try:
        return transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:
        cause = str(error).partition("\n")[0]
        raise InputError(f"model.path: cannot read the config in {folder}: {cause}") from error


def context_length(config: Any) -> int | None:
    """Returns the most tokens that a sequence may have, or None where the model's config sets no limit."""
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":
        # Past this length its frequencies switch for a whole pass, so a score would depend on its neighbours.
        return rope.get("original_max_position_embeddings") or config.original_max_position_embeddings
    return getattr(config, "max_position_embeddings", None)


def vocabulary_size(folder: Path) -> int:
    """Returns the number of classes of a model's head, with any padding."""
    return whole_config(folder).get_text_config().vocab_size
