"""The typed config: its schema, presets and checks."""

from rlsys.config.loading import load_config, reload_config, to_yaml
from rlsys.config.schema import Config

__all__ = ["Config", "load_config", "reload_config", "to_yaml"]
