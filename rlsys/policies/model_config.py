"""What a model's config.json says."""

from pathlib import Path
from typing import Any

import transformers

from rlsys.errors import InputError


def read_config(folder: Path) -> Any:
    """That of the language model."""
    try:
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:
        cause = str(error).partition("\n")[0]
        raise InputError(f"model.path: cannot read the config in {folder}: {cause}") from error
    if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise InputError(f"model.path: {folder} holds a {config.model_type} model, not a causal language model")
    return config.get_text_config()


def context_length(config: Any) -> int | None:
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":
        # Past this length its frequencies switch for a whole pass, so a score would depend on its neighbours.
        return rope.get("original_max_position_embeddings") or config.original_max_position_embeddings
    return getattr(config, "max_position_embeddings", None)
