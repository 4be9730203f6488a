"""Which keys of a config name files."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from rlsys.config.options import field_name_of
from rlsys.config.schema import Config
from rlsys.kinds import kind_classes
from rlsys.utils.functions import file_of, is_function_spec, names_rows_function, split_spec

DATA_SUFFIXES = (".jsonl", ".ndjson", ".json", ".parquet", ".arrow", ".csv", ".tsv")

# `data` or a `model` may be a hub name. A `folder` is as large as a model, and an `output` is written to.
PathRole = Literal["data", "function", "model", "folder", "output"]


@dataclass(frozen=True)
class PathSetting:
    """A setting that may hold a path."""

    key: str
    section: Any  # the part of the config that holds it
    role: PathRole

    @property
    def name(self) -> str:
        return field_name_of(self.key.rpartition(".")[2])

    @property
    def value(self) -> str | None:
        return getattr(self.section, self.name)


def map_paths(config: Config, change: Callable[[str, PathRole, str], str]) -> None:
    """Replaces each path of the config by `change(key, role, path)`. Of `file.py:function`, the path is the file."""

    def changed(key: str, role: PathRole, value: str) -> str:
        if role != "function":
            return change(key, role, value)
        if (file := file_of(value)) is None:
            return value
        return change(key, role, str(file)) + value.removeprefix(split_spec(value)[0])

    config.env.tools = [changed(f"env.tools.{index}", "function", spec) for index, spec in enumerate(config.env.tools)]
    for setting in _path_settings(config):
        if setting.value is not None:
            setattr(setting.section, setting.name, changed(setting.key, setting.role, setting.value))


def function_specs(config: Config) -> list[str]:
    """Returns every `file.py:function` and `module:function` of the config."""
    values = [setting.value for setting in _path_settings(config) if setting.role == "function"]
    return [spec for spec in (*values, *config.env.tools) if spec and is_function_spec(spec)]


def function_or_folder(value: str | None) -> PathRole:
    """Returns the role of a setting that takes either, such as a codec."""
    return "function" if is_function_spec(value or "") else "folder"


def _path_settings(config: Config) -> list[PathSetting]:
    """Returns all of them, apart from the list `env.tools`."""
    rewards = list(enumerate(config.rewards))
    return [
        PathSetting("run.dir", config.run, "output"),
        PathSetting("run.from", config.run, "folder"),
        *_data_settings(config, "train"),
        *_data_settings(config, "eval"),
        PathSetting("lora.start", config.lora, "folder"),
        PathSetting("model.path", config.model, "model"),
        PathSetting("algorithm.reference.model", config.algorithm.reference, "model"),
        *(setting for kind in kind_classes().values() for setting in kind(config).path_settings()),
        PathSetting("algorithm.advantage", config.algorithm, "function"),
        PathSetting("algorithm.surrogate", config.algorithm, "function"),
        PathSetting("env.agent", config.env, "function"),
        PathSetting("env.fn", config.env, "function"),
        *(PathSetting(f"rewards.{index}.fn", reward, "function") for index, reward in rewards),
        *(PathSetting(f"rewards.{index}.model", reward, "model") for index, reward in rewards),
    ]


def _data_settings(config: Config, which: str) -> list[PathSetting]:
    def role(path: str) -> PathRole:
        return "function" if names_rows_function(path) else "data"

    if isinstance(path := getattr(config.data, which), str):
        return [PathSetting(f"data.{which}", config.data, role(path))]
    sources = enumerate(config.data.sources(which))
    return [PathSetting(f"data.{which}.{index}.path", source, role(source.path)) for index, source in sources]
