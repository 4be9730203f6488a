"""Letting a run go on whose unchanged files a later release reads otherwise than the one that began it."""

from collections.abc import Mapping
from dataclasses import asdict
from datetime import datetime
from pathlib import Path
from typing import Any

import yaml

from rlsys.config import Config
from rlsys.folders import users_files

# Rises when a release makes other rows or tokens of the same files. A run of 0.1 has none in its identity.
READER_VERSION = 2
OF_READING = ("data.train", "data.eval", "the tokenised data")  # the fingerprints that depend on it


def is_read_anew(stored: Mapping[str, Any], config_file: Path, config: Config) -> bool:
    """Whether the `stored` identity has fingerprints from an earlier reader, of files that have not changed since.

    Those fingerprints cannot be made again, so the files' names and dates, and the settings in `config_file`, decide.
    """
    if stored.get("reader", 1) == READER_VERSION or config.is_world or not config_file.exists():
        return False
    given = asdict(config.data)
    for key, value in yaml.safe_load(config_file.read_bytes())["data"].items():
        is_path = key in ("train", "eval") and value and given[key]
        if Path(value).name != Path(given[key]).name if is_path else value != given[key]:
            return False
    sources = [config.model.folder(), *(Path(path) for path in (config.data.train, config.data.eval) if path)]
    files = [file for source in sources for file in (users_files(source) if source.is_dir() else [source])]
    started = datetime.fromisoformat(stored["started"]).timestamp() + 1  # it is stored in whole seconds
    in_the_run = config_file.parent
    return all(
        file.stat().st_mtime < started for file in files if file.exists() and not file.is_relative_to(in_the_run)
    )
