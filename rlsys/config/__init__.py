"""The typed config: its schema, presets and checks. Only `loading` needs OmegaConf."""

from rlsys.config.schema import Config

__all__ = ["Config"]
