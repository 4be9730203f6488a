"""What makes a run the same run: all that decides its weights and logs, and nothing else."""

import json
from collections.abc import Mapping
from typing import Any

from rlsys.config import Config
from rlsys.config.options import leaves
from rlsys.config.secrets import find_secrets, without_secrets
from rlsys.functions import file_of, is_url, split_spec

# What an identity holds for a resume to read, and not to compare: the first start, the hub's commits, and the reader.
RECORDED = ("started", "revisions", "reader")
_FUNCTION_KEYS = ("fn", "advantage", "surrogate", "tools")
_MEANING: tuple[str, ...] = ("model.kind", "model.train_vision", "interleaved.", "world.codec", "world.frame_codes")
_MEANING += ("world.context_codes", "world.action_", "world.instruction_", "lora.")


def run_identity(config: Config, contents: Mapping[str, str | None]) -> dict[str, Any]:
    """The settings that may not change, and `contents`: the fingerprints of model and data, by config key."""
    identity: dict[str, Any] = {"rewards": len(config.rewards)}
    secrets = find_secrets(config)  # which may change
    for key, spec, value in leaves(config):
        if spec.name in _FUNCTION_KEYS and value:
            value = list(map(_wherever, value)) if isinstance(value, list) else _wherever(value)
        if not spec.metadata["may_change"]:
            identity[key] = without_secrets(value, secrets) if isinstance(value, dict) else value
    if config.optimizer.decay != "constant":
        identity["run.steps"] = config.run.steps
    identity |= {key: {"content": fingerprint} for key, fingerprint in contents.items()}
    return json.loads(json.dumps(identity))


def _wherever(spec: str) -> str:
    """A project may move, and so may a server."""
    if is_url(spec):
        return "a server"
    return f"{file.name}:{split_spec(spec)[1]}" if (file := file_of(spec)) else spec


def meaning(identity: Mapping[str, Any]) -> dict[str, Any]:
    """The part that says what a checkpoint's tensors, and the tokens that they know, stand for."""
    return {key: value for key, value in identity.items() if key.startswith(_MEANING)}


def differences(stored: Mapping[str, Any], current: Mapping[str, Any]) -> list[str]:
    """In words. A key that only one side has comes with another that differs, or with a later release."""
    return [
        f"{key} has other content"
        if isinstance(value, dict) and "content" in value
        else f"{key} was {json.dumps(stored[key])} and is now {json.dumps(value)}"
        for key, value in current.items()
        if key in stored and stored[key] != value and key not in RECORDED
    ]
