"""From the settings as a user gives them to the schema's: without Python objects, and with one list of rewards."""

import os
import re
from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf

from rlsys.config.data import SourceConfig
from rlsys.errors import InputError
from rlsys.utils.functions import names_rows_function, split_spec
from rlsys.utils.given_objects import GivenObjects

_FUNCTION_KEY = re.compile(r"(.*\.)?rewards\.\d+\.fn|env\.(agent|fn|tools\.\d+)|algorithm\.(advantage|surrogate)")
_REWARD_KEY = re.compile(r"(data\.\w+\.\d+\.)?rewards\.\d+")
_DATA_KEY = re.compile(r"data\.(train|eval)(\.\d+\.path)?")


def without_objects(value: Any, objects: GivenObjects, key: str = "") -> Any:
    """Returns the settings at `key` with a name in place of each function or set of rows, which go into `objects`."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if _REWARD_KEY.fullmatch(key) and callable(value):
        value = {"fn": value}
    if _FUNCTION_KEY.fullmatch(key) and not isinstance(value, str | None):
        return objects.add(value, re.sub(r"\.(\d+)", r"[\1]", key), is_data=False)
    if _DATA_KEY.fullmatch(key) and not isinstance(value, str | None) and not _lists_sources(value):
        return objects.add(value, key, is_data=True)
    if isinstance(value, DictConfig):
        return value
    if isinstance(value, Mapping):
        return {name: without_objects(item, objects, f"{key}.{name}".lstrip(".")) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [without_objects(item, objects, f"{key}.{index}") for index, item in enumerate(value)]
    return value


def _lists_sources(value: Any) -> bool:
    """A list of rows has prompts, and one of sources has only the keys of a source."""
    keys = {"rewards", *(spec.name for spec in fields(SourceConfig))}
    if OmegaConf.is_list(value):
        return True
    is_list = isinstance(value, list | tuple) and bool(value)
    return is_list and all(isinstance(item, Mapping) and "path" in item and item.keys() <= keys for item in value)


def settle_sources(settings: DictConfig, overridden: set[str]) -> None:
    """Names each source, and moves its `rewards` to the end of the job's, in place. `overridden` follows them."""
    plain: Any = OmegaConf.to_container(settings)
    rewards_in_training: dict[str, list[Any]] = {}
    for which in ("train", "eval"):
        sources = plain["data"].get(which) if isinstance(plain.get("data"), dict) else None
        if not isinstance(sources, list):
            continue
        for index, source in enumerate(sources):
            key = f"data.{which}[{index}]"
            source = sources[index] = {"path": source} if isinstance(source, str) else source
            if not isinstance(source, dict) or not isinstance(source.get("path"), str):
                raise InputError(f"{key}: must be a source such as {{path: a.jsonl, weight: 2}}")
            source["name"] = source.get("name") or _default_name(source["path"])
            own = source.pop("rewards", [])
            if not isinstance(own, list) or not all(isinstance(reward, dict) for reward in own):
                raise InputError(f"{key}.rewards: must be a list such as [{{fn: exact_match}}]")
            if which == "train":
                rewards_in_training[source["name"]] = own
            elif source["name"] in rewards_in_training:
                if own and own != rewards_in_training[source["name"]]:
                    raise InputError(
                        f"{key}: has the name of a training source, and so its rewards; give it another name"
                    )
                continue
            rewards = plain.setdefault("rewards", [])
            if own and isinstance(rewards, list):
                if overridden & {f"data.{which}", f"data.{which}.{index}.rewards"}:
                    overridden.update(f"rewards.{len(rewards) + number}" for number in range(len(own)))
                rewards += [reward | {"source": source["name"]} for reward in own]
                settings.rewards = rewards
        settings.data[which] = sources


def _default_name(path: str) -> str:
    return re.sub(r"[^\w.-]", "_", split_spec(path)[1] if names_rows_function(path) else Path(path).stem)
