"""From a YAML file and `key=value` overrides to a checked Config, and back to YAML."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, cast

import yaml
from omegaconf import DictConfig, ListConfig, OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from rlsys.config.adapters import resolve_adapter
from rlsys.config.algorithm import ROLLOUT_PRESETS, complete_algorithm, preset_for
from rlsys.config.checks import check_config, complete_config
from rlsys.config.data import SourceConfig
from rlsys.config.options import field_name_of, key_of
from rlsys.config.origin import origin_of
from rlsys.config.paths import DATA_SUFFIXES, PathRole, map_paths
from rlsys.config.preparing import settle_sources, without_objects
from rlsys.config.schema import Config, RewardConfig
from rlsys.config.secrets import (
    ENVIRONMENT_VARIABLE,
    credentials_in_environment,
    credentials_in_urls,
    escaped,
    hiding_secrets,
    with_secrets_as,
)
from rlsys.config.yaml_values import parse_document, parse_override, type_of
from rlsys.errors import InputError
from rlsys.examples import recipes
from rlsys.utils.files import read_text
from rlsys.utils.given_objects import GivenObjects

_PRESET = "_preset"  # on a loaded algorithm section: the preset that filled it in
_KEYS_OF_RESOLVED_PRESET = {"name", "clip_low", "clip_mode", "gamma"}  # options of parts that exclude each other
_QUOTE_IT = "if it is meant as text, put it in quotes"


def load_config(source: str | os.PathLike[str] | Mapping[str, Any], overrides: Sequence[str] = ()) -> Config:
    """Returns the checked config of a YAML file, a shipped recipe's name or a mapping, with `key=value` overrides.

    Paths in a file are relative to that file. Run folders, and paths in overrides and mappings, are relative to the
    current folder. A mapping may hold functions and rows in place of their names. Raises InputError, naming the key.

        config = load_config("quickstart", ["run.steps=20", "algorithm.name=dr_grpo"])
    """
    return _load(source, overrides)


def load_with_objects(source: Config | str | os.PathLike[str] | Mapping[str, Any], given: Mapping[str, Any]) -> Config:
    """Returns a checked config in which the `given` values, by dotted key, replace those of `source`.

    A `Config` is copied, since its owner may have changed it since it was loaded.
    """
    if not isinstance(source, Config):
        return _load(source, (), given=given)
    _refuse_renaming(vars(source.algorithm).get(_PRESET), source)
    settings = with_secrets_as(source, lambda secret: _all_escaped(secret.value), escaped)
    config = _load(settings, (), given=given, earlier=source.origin.objects)
    return replace(config, origin=replace(source.origin, objects=config.origin.objects))


def load_for_cluster(source: str, overrides: Sequence[str]) -> Config:
    """Returns a config as `load_config` does, but refuses a relative run folder, which a cluster could not find."""
    return _load(source, overrides, remote=True)


def load_saved(file: Path) -> Config:
    """Returns a run folder's config, for work that needs none of its secrets: those that are not set stay out."""

    def without_unset(value: Any, place: str) -> Any:
        if isinstance(value, dict):
            return {key: without_unset(item, f"{place}.{key}") for key, item in value.items()}
        if isinstance(value, list):
            return [without_unset(item, f"{place}.{index}") for index, item in enumerate(value)]
        if isinstance(value, str) and any(name not in os.environ for name in ENVIRONMENT_VARIABLE.findall(value)):
            return {} if type_of(place, Config) == dict[str, Any] else "secret"
        return value

    config = _load(without_unset(OmegaConf.to_container(_read(file)), ""), ())
    _follow_run_folder(config, config.run.dir, file.absolute().parent, set())
    return config


def default_config(preset: str) -> Config:
    """Returns the defaults of every key under a preset. It names no model, data or reward, and is not checked."""
    config = _build_config(
        OmegaConf.create({"model": {"path": ""}, "data": {"train": ""}, "algorithm": {"name": preset}})
    )
    complete_algorithm(config.algorithm)
    return config


def _load(
    source: str | os.PathLike[str] | Mapping[str, Any],
    overrides: Sequence[str],
    *,
    remote: bool = False,
    given: Mapping[str, Any] | None = None,
    earlier: GivenObjects | None = None,
) -> Config:
    if isinstance(overrides, str):
        raise TypeError(f"overrides must be a list of key=value strings, as in [{overrides!r}]")
    objects = GivenObjects(earlier)
    file = None if isinstance(source, Mapping) else _find(Path(source))
    try:
        settings = _read(file) if file else DictConfig(without_objects(dict(source), objects))  # type: ignore[arg-type]
        for key, value in (given or {}).items():
            OmegaConf.update(settings, key, without_objects(value, objects, key), merge=False)
        written = " ".join([str(OmegaConf.to_container(settings)), *overrides])
        from_environment = {os.environ.get(name, "") for name in ENVIRONMENT_VARIABLE.findall(written)}
    except OmegaConfBaseException as error:
        raise _as_input_error(error) from None
    # Until the config is whole, its secrets can only be guessed at.
    guessed = (
        credentials_in_environment()
        | credentials_in_urls(written)
        | {text for text in from_environment if len(text) > 3}
    )
    with hiding_secrets(guessed):
        try:
            resolved = _resolved_preset(settings)
            stored_dir = OmegaConf.select(settings, "run.dir") if file and _is_run_folder_config(file) else None
            overridden = {key for override in overrides for key in _apply_override(settings, override)}
            overridden.update(given or ())
            settle_sources(settings, overridden)
            config = _build_config(settings)
        except OmegaConfBaseException as error:
            raise _as_input_error(error) from None
    _refuse_renaming(resolved, config)
    for key, folder in {"run.dir": config.run.dir, "run.from": config.run.from_}.items():
        if remote and folder and not Path(folder).is_absolute():
            raise InputError(f"{key}: {folder} is relative; name a folder on storage that all nodes share")
    if stored_dir and "run.from" in overridden and "run.from_step" not in overridden:
        config.run.from_step = None  # the saved one is a step of another run
    _anchor_paths(config, file.parent if file else Path.cwd(), overridden)
    if file and stored_dir:
        _follow_run_folder(config, stored_dir, file.resolve().parent, overridden)
    resolve_adapter(config)
    complete_config(config)
    check_config(config)
    vars(config.algorithm)[_PRESET] = config.algorithm.name
    origin = origin_of(OmegaConf.to_container(settings), config)  # type: ignore[arg-type]
    return replace(config, origin=replace(origin, objects=objects))


def to_yaml(config: Config) -> str:
    """Returns YAML that loads back as the same config, given the environment variables that hold its secrets."""
    return OmegaConf.to_yaml(OmegaConf.create(with_secrets_as(config, lambda secret: secret.reference, escaped)))


def _is_run_folder_config(file: Path) -> bool:
    return file.resolve().name == "config.yaml" and file.resolve().with_name("run.json").exists()


def _follow_run_folder(config: Config, stored_dir: str, folder: Path, overridden: set[str]) -> None:
    """Points the paths within `stored_dir` at `folder`, since a run's folder may have been copied or moved."""

    def moved(key: str, role: PathRole, value: str) -> str:
        stays = _is_overridden(key, overridden) or not Path(value).is_relative_to(stored_dir)
        return value if stays else str(folder / Path(value).relative_to(stored_dir))

    if os.path.realpath(stored_dir) != os.path.realpath(folder):
        map_paths(config, moved)
        config.run.dir = config.run.dir if _is_overridden("run.dir", overridden) else str(folder)


def _is_overridden(key: str, overridden: set[str]) -> bool:
    return any(f"{key}.".startswith(f"{prefix}.") for prefix in overridden)


def _resolved_preset(settings: DictConfig) -> str | None:
    """Returns the preset's name if every one of its keys is written out, as in a run folder's config."""
    section = settings.get("algorithm")
    is_resolved = isinstance(section, DictConfig) and set(section) >= _KEYS_OF_RESOLVED_PRESET
    return section.name if is_resolved else None


def _refuse_renaming(resolved: str | None, config: Config) -> None:
    if resolved not in (None, config.algorithm.name):
        raise InputError(
            f"algorithm.name: this config spells out every key of {resolved}, so {config.algorithm.name} would be only "
            "a label; choose the preset when you load the original config"
        )


def _find(path: Path) -> Path:
    if path.is_file():
        return path.absolute()
    if str(path) in recipes():
        return recipes()[str(path)]
    raise InputError(f"{path} is neither a config file nor a shipped recipe ({', '.join(recipes())})")


def _read(file: Path) -> DictConfig:
    try:
        text = read_text(file)
    except ValueError as error:
        raise InputError(str(error)) from None
    try:
        values = parse_document(text, Config)
        if not isinstance(values, dict):
            raise InputError(f"{file}: a config is a YAML mapping, with keys such as model, data and rewards")
        return OmegaConf.create(values)
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        where = f", line {mark.line + 1}" if mark else ""
        hint = "; indent with spaces, not tabs" if "'\\t'" in str(error) else ""
        if "\N{NO-BREAK SPACE}" in text:
            hint += "; the file holds no-break spaces, which are no spaces to YAML"
        raise InputError(f"{file}{where}: not valid YAML: {getattr(error, 'problem', error)}{hint}") from None
    except RecursionError:
        raise InputError(f"{file}: is nested too deeply") from None


def _apply_override(settings: DictConfig, override: str) -> list[str]:
    """Applies `key=value`, and returns the keys that it set, with list indices written as in `rewards.0.fn`."""
    parts = re.fullmatch(r"((?:\\=|[^=])+)=(.*)", override, re.DOTALL)  # OmegaConf's keys may hold `\=`
    if not parts:
        raise InputError(f"{_key_in(override)} is not an override; write key=value, as in run.steps=20")
    key, text = parts.groups()
    try:
        value = parse_override(key, text, Config)
        OmegaConf.update(settings, key, value, merge=value != {})
    except (yaml.YAMLError, OmegaConfBaseException, ValueError, TypeError, IndexError) as error:
        cause = getattr(error, "problem", None) or str(error).partition("\n")[0]
        hint = f"; {_QUOTE_IT}" if isinstance(error, yaml.YAMLError) else ""
        raise InputError(f"{key}: cannot apply the override: {cause}{hint}") from None
    except RecursionError:
        raise InputError(f"{key}: is nested too deeply") from None
    key = re.sub(r"\[(\d+)\]", r".\1", key)
    return [f"{key}.{inner}" for inner in value] if isinstance(value, dict) and value else [key]


def _key_in(override: str) -> str:
    """Returns as much of a malformed override as is surely no secret."""
    key = re.match(r"[a-z_]{1,12}(\.[\w\[\]]+)*(?=$|[:\s])", override)
    return repr(key[0]) if key else "an argument without `=`"


@cache
def _schema(section: type) -> DictConfig:
    """Returns a dataclass's keys and defaults, which must not be changed. `OmegaConf.merge` works on a copy."""
    return OmegaConf.structured(section)


def _build_config(settings: DictConfig) -> Config:
    plain: Any = OmegaConf.to_container(settings)
    schema = _schema(Config)
    _check_sections(plain, OmegaConf.to_container(schema), "")
    # OmegaConf loses the index of a list item from its messages, so rewards are checked one by one first.
    for index, reward in enumerate(plain.get("rewards", [])):
        if not isinstance(reward, dict):
            raise InputError(
                f"rewards[{index}]: must be a mapping such as {{fn: exact_match}}, not {_safe_repr(reward)}"
            )
        try:
            _check_sections(reward, {"args": {}}, f"rewards[{index}].")
            OmegaConf.merge(_schema(RewardConfig), reward)
        except OmegaConfBaseException as error:
            raise _as_input_error(error, f"rewards[{index}].") from None
    # OmegaConf cannot make a list of sections where a text may stand too.
    listed = [which for which in ("train", "eval") if isinstance(plain.get("data", {}).get(which), list)]
    mixtures = {which: _build_sources(settings.data[which], f"data.{which}") for which in listed}
    for which in listed:
        plain["data"][which] = ""
    algorithm = settings.get("algorithm", {})
    choices = {key: algorithm[key] for key in ("name", "advantage", "surrogate") if key in algorithm}
    if isinstance(plain.get("run"), dict):
        plain["run"] = {field_name_of(key): value for key, value in plain["run"].items()}
    preset = {"algorithm": preset_for(choices), "rollout": ROLLOUT_PRESETS.get(choices.get("name", ""), {})}
    config = OmegaConf.to_object(OmegaConf.merge(schema, preset, plain))
    assert isinstance(config, Config)
    vars(config.data).update(mixtures)
    return config


def _build_sources(written: ListConfig, key: str) -> list[Any]:
    sources = []
    for index, source in enumerate(cast(list[Any], OmegaConf.to_container(written, resolve=True))):
        try:
            _check_sections(source, {"args": {}}, f"{key}[{index}].")
            sources.append(OmegaConf.to_object(OmegaConf.merge(_schema(SourceConfig), _all_escaped(source))))
        except OmegaConfBaseException as error:
            raise _as_input_error(error, f"{key}[{index}].") from None
    return sources


def _check_sections(settings: dict[Any, Any], schema: Any, prefix: str) -> None:
    """Refuses what OmegaConf would report without its key, or let pass: the stop string `Q:` is a mapping to YAML."""
    for key, value in settings.items():
        expected = schema.get(key)
        interpolated = isinstance(value, str) and value.startswith("${")
        if isinstance(expected, dict | list) and not isinstance(value, type(expected)) and not interpolated:
            wanted = "a list, in [brackets]" if isinstance(expected, list) else "a mapping of keys to values"
            raise InputError(f"{prefix}{key}: must be {wanted}, not {_safe_repr(value)}")
        takes_texts = isinstance(value, list) and type_of(f"{prefix}{key}", Config) == list[str]
        if takes_texts and not all(isinstance(text, str) for text in value):
            raise InputError(f"{prefix}{key}: YAML reads this as {value}; put each string in quotes")
        if isinstance(expected, dict) and isinstance(value, dict):
            _check_sections(value, expected, f"{prefix}{key}.")


def _safe_repr(value: Any) -> str:
    """Returns a short word or a number as it is, and of any other value only its type, since it may hold a secret."""
    return (
        repr(value)
        if re.fullmatch(r"[a-z_]{0,16}|[\d.-]{1,6}|None|True|False", str(value))
        else f"this {type(value).__name__}"
    )


def _as_input_error(error: OmegaConfBaseException, prefix: str = "") -> InputError:
    cause = "is required" if isinstance(error, MissingMandatoryValue) else str(error).partition("\n")[0]
    cause = re.sub(r"^Key '.*' not in '\w+'", "unknown key", cause)
    cause = re.sub(
        r"of type '\w+' is incompatible with .*int, float, Literal.auto.*", "is not a plain number or auto", cause
    )
    if re.match(r"Cannot convert '\w+' to string|Incompatible value 'None' for field of type 'str'", cause):
        cause += f"; {_QUOTE_IT}"
    if unset := re.search(r"Environment variable '(\w+)' not found", cause):
        cause = f"the environment variable {unset[1]} is not set"
        if unset[1].startswith("RLSYS_SECRET_"):
            cause += ". A run's config has such names in place of its secrets; set them, or use the original job file"
    key = ".".join(map(key_of, str(error.full_key or "config").split(".")))
    return InputError(f"{prefix}{key}: {cause}")


def _anchor_paths(config: Config, folder: Path, overridden: set[str]) -> None:
    """Makes paths absolute: against the config file's folder, unless they came from the command line."""

    def anchored(key: str, role: PathRole, value: str) -> str:
        from_current_folder = key in ("run.dir", "run.from") or _is_overridden(key, overridden)
        path = os.path.normpath((Path.cwd() if from_current_folder else folder) / os.path.expanduser(value))  # noqa: PTH111
        if role == "data":
            on_hub = re.fullmatch(r"\w[\w.-]*/[\w.-]+", value) and not value.lower().endswith(DATA_SUFFIXES)
            return value if on_hub and not Path(path).parent.exists() else path
        hub_name = role == "model" and not Path(path).is_dir() and not value.startswith((".", "~"))
        return value if hub_name else path

    map_paths(config, anchored)


def _all_escaped(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _all_escaped(item) for key, item in value.items()}
    return list(map(_all_escaped, value)) if isinstance(value, list) else escaped(value)
