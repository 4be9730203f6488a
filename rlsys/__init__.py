"""Reinforcement-learning post-training for autoregressive policies, on Ray and DeepSpeed."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from rlsys.errors import InputError, RunError

if TYPE_CHECKING:
    from rlsys import objectives
    from rlsys.api import TrainResult, check, evaluate, export, train
    from rlsys.config import Config, load_config
    from rlsys.rewards.function import RewardFunction
    from rlsys.vision.codec import VideoCodec

__version__ = "0.1.0"

__all__ = [
    "Config",
    "InputError",
    "RewardFunction",
    "RunError",
    "TrainResult",
    "VideoCodec",
    "check",
    "evaluate",
    "export",
    "load_config",
    "objectives",
    "train",
]

_HOMES = {
    "Config": "config",
    "load_config": "config",
    "RewardFunction": "rewards.function",
    "VideoCodec": "vision.codec",
}


def __getattr__(name: str) -> Any:
    """Imports on first use, so that `import rlsys` loads none of the heavy libraries."""
    if name not in __all__:
        raise AttributeError(f"module 'rlsys' has no attribute {name!r}")
    if name == "objectives":
        return import_module("rlsys.objectives")
    return getattr(import_module(f"rlsys.{_HOMES.get(name, 'api')}"), name)
