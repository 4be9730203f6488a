"""Reinforcement-learning post-training for autoregressive policies, on Ray and DeepSpeed."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from rlsys.errors import InputError, RunError

if TYPE_CHECKING:
    from rlsys import objectives
    from rlsys.api import TrainResult, check, evaluate, export, train
    from rlsys.config import Config
    from rlsys.config.loading import load_config
    from rlsys.environments import Environment, Reply
    from rlsys.policies.interleaved import BitLayers
    from rlsys.rewards.function import RewardFunction
    from rlsys.vision.image_codec import ImageCodec
    from rlsys.vision.video_codec import VideoCodec

__version__ = "0.1.0"

__all__ = [
    "BitLayers",
    "Config",
    "Environment",
    "ImageCodec",
    "InputError",
    "Reply",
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
    "BitLayers": "policies.interleaved",
    "Config": "config",
    "Environment": "environments",
    "Reply": "environments",
    "ImageCodec": "vision.image_codec",
    "load_config": "config.loading",
    "RewardFunction": "rewards.function",
    "VideoCodec": "vision.video_codec",
}


def __getattr__(name: str) -> Any:
    """Imports on first use, so that `import rlsys` loads none of the heavy libraries."""
    if name not in __all__:
        raise AttributeError(f"module 'rlsys' has no attribute {name!r}")
    if name == "objectives":
        return import_module("rlsys.objectives")
    return getattr(import_module(f"rlsys.{_HOMES.get(name, 'api')}"), name)
