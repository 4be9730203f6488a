"""Reinforcement-learning post-training for autoregressive policies, on Ray and DeepSpeed.

import rlsys

config = rlsys.load_config("job.yaml", ["run.steps=20"])
rlsys.check(config)  # validates the job, without starting Ray
result = rlsys.train(config)
print(result.model_dir)  # a folder that `from_pretrained` loads
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from rlsys.errors import InputError, RunError

if TYPE_CHECKING:
    from rlsys.api import TrainResult, check, evaluate, export, train
    from rlsys.config.loading import load_config
    from rlsys.config.schema import Config
    from rlsys.kinds.interleaved.codec import ImageCodec
    from rlsys.kinds.interleaved.policy import BitLayers
    from rlsys.kinds.world.codec import VideoCodec
    from rlsys.rewards.function import RewardFunction
    from rlsys.rollout.agents.environments import Environment, Reply

__version__ = "0.2.0"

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

# The module that defines each name, where that is not `api`.
_MODULES = {
    "BitLayers": "kinds.interleaved.policy",
    "Config": "config.schema",
    "Environment": "rollout.agents.environments",
    "Reply": "rollout.agents.environments",
    "ImageCodec": "kinds.interleaved.codec",
    "load_config": "config.loading",
    "RewardFunction": "rewards.function",
    "VideoCodec": "kinds.world.codec",
}


def __getattr__(name: str) -> Any:
    """Imports on first use, so that `import rlsys` loads none of the heavy libraries."""
    if name not in __all__:
        raise AttributeError(f"module 'rlsys' has no attribute {name!r}")
    if name == "objectives":
        return import_module("rlsys.objectives")
    return getattr(import_module(f"rlsys.{_MODULES.get(name, 'api')}"), name)
