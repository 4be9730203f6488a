"""Letting a run of an earlier release go on: with the defaults that it began with, and with today's readers."""

from collections.abc import Mapping
from dataclasses import asdict, replace
from datetime import datetime
from pathlib import Path
from typing import Any

import yaml

from rlsys.config.algorithm import REFERENCE_KEY
from rlsys.config.paths import DATA_SUFFIXES
from rlsys.config.schema import Config
from rlsys.utils.folders import users_files
from rlsys.utils.redaction import HIDDEN

# Rises when a release makes other rows or tokens of the same files. A run of 0.1 has none in its identity.
READER_VERSION = 2
# The fingerprints that depend on the reader's version.
READER_KEYS = ("data.train", "data.eval", "completion_images", "the tokenised data")

# What release 0.1 gave to the keys of `algorithm` whose defaults have changed since, for some preset or for all.
_DEFAULTS_OF_0_1 = {
    "importance_cap": None,
    "gae_lambda": 0.95,
    "value_lr": "policy",
    "reduction": "trajectory",
    "clip_low": 0.2,
    "clip_high": 0.2,
}


def with_later_keys(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a stored identity with the keys for which a default of today does not say what its release did."""
    has_critic = stored.get("algorithm.advantage") == "gae"
    value_lr = _DEFAULTS_OF_0_1["value_lr"] if has_critic else None
    experts = False if stored.get("lora.rank") else None
    later = {"algorithm.value_lr": value_lr, REFERENCE_KEY: {"content": None}, "lora.experts": experts}
    return {**later, "sync.streaming": False, "lora.start": {"content": None}, **stored}


def with_lora_experts(config: Config, continued: Mapping[str, Any]) -> Config:
    """Returns the config with `lora.experts` filled in, as the run has it whose identity is `continued`, if any."""
    lora = config.lora
    if lora.experts is not None or not lora.rank:
        return config
    experts = with_later_keys(continued)["lora.experts"] if continued else not lora.targets
    return replace(config, lora=replace(lora, experts=experts))


def hidden_alike(value: Any, other: Any) -> Any:
    """Returns `value`, hidden wherever `other` is. Release 0.1 stored some secrets, and parts of others."""
    if isinstance(other, str) and HIDDEN in other:
        return HIDDEN
    if isinstance(value, dict) and isinstance(other, dict):
        return {key: hidden_alike(item, other.get(key)) for key, item in value.items()}
    if isinstance(value, list) and isinstance(other, list) and len(value) == len(other):
        return [hidden_alike(*pair) for pair in zip(value, other, strict=True)]
    return HIDDEN if isinstance(value, str) and HIDDEN in value else value


def with_stored_defaults(config: Config, stored: Mapping[str, Any]) -> Config:
    """Returns the config with the former default for each key that it leaves out, where the `stored` run has that."""
    if stored.get("algorithm.name") != config.algorithm.name:
        return config
    stored = with_later_keys(stored)
    kept: dict[str, Any] = {}
    for name, former in _DEFAULTS_OF_0_1.items():
        key = f"algorithm.{name}"
        value = getattr(config.algorithm, name)
        is_left_out = value is not None and config.origin.defaults.get(key) == value
        if is_left_out and stored.get(key) == former:
            kept[name] = former
    return replace(config, algorithm=replace(config.algorithm, **kept))


def is_from_older_reader(stored: Mapping[str, Any], config_file: Path, config: Config) -> bool:
    """Returns whether the `stored` fingerprints come from an earlier reader, of files that have not changed since.

    Those fingerprints cannot be made again, so the files' names and dates, and the settings in `config_file`, decide.
    """
    if stored.get("reader", 1) == READER_VERSION or _read_episodes(stored) or not config_file.exists():
        return False
    if not isinstance(config.data.train, str):
        return False
    current = asdict(config.data)
    for key, value in yaml.safe_load(config_file.read_bytes())["data"].items():
        is_same = Path(value).name == Path(current[key]).name if key == "train" else value == current[key]
        if not is_same and key not in ("eval", "eval_split"):  # held-out data may change
            return False
    sources = [config.model.folder(), Path(config.data.train)]
    files = [file for source in sources for file in (users_files(source) if source.is_dir() else [source])]
    started = datetime.fromisoformat(stored["started"]).timestamp() + 1  # it is stored in whole seconds
    run_dir = config_file.parent
    return all(file.stat().st_mtime < started for file in files if file.exists() and not file.is_relative_to(run_dir))


def eval_is_trained(identity: Mapping[str, Any], data: Mapping[str, Any]) -> bool:
    """Returns whether a run evaluates on its training rows. For 0.1, its fingerprints and its config's `data` tell."""
    if "eval_is_trained" in identity:
        return identity["eval_is_trained"]
    # Episodes have one manifest for both, whose splits may not overlap.
    if not data.get("eval") or _read_episodes(identity):
        return False
    if identity.get("data.train") == identity.get("data.eval"):
        return True
    # A large training set has another kind of fingerprint. In a single file, splits choose nothing.
    is_file = Path(data["eval"]).suffix.lower() in DATA_SUFFIXES
    same_split = data.get("eval_split") == (data.get("train_split") or "train")
    return data.get("train") == data["eval"] and (is_file or same_split)


def _read_episodes(identity: Mapping[str, Any]) -> bool:
    """Returns whether a run of 0.1 read episodes, as against rows."""
    return identity.get("model.kind") == "world"
