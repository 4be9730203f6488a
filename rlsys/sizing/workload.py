"""A job as the planner sees it: its models' shapes, and a step in which every sequence is as long as it may be."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

from rlsys.config.algorithm import REFERENCE_KEY
from rlsys.config.schema import Config
from rlsys.sizing.shape import ModelShape


@dataclass(frozen=True)
class Workload:
    """A job on a type of `device`, which decides the size of some buffers."""

    config: Config
    shapes: Mapping[str, ModelShape]  # by a model's path
    device: str = "cuda"

    @classmethod
    def of(cls, config: Config, device: str = "cuda") -> Self:
        """Reads the configs of the job's models. Raises InputError."""
        paths = {f"rewards[{index}].model": reward.model for index, reward in enumerate(config.rewards)}
        paths |= {REFERENCE_KEY: config.algorithm.reference.model, "model.path": config.model.path}
        shapes = {path: ModelShape.read(path, key, config.model) for key, path in paths.items() if path}
        return cls(config, shapes, device)

    @property
    def policy(self) -> ModelShape:
        return self.shapes[self.config.model.path]

    @property
    def reference(self) -> ModelShape:
        return self.shapes[self.config.algorithm.reference.model or self.config.model.path]

    @property
    def precision(self) -> str:
        return "fp32" if self.config.model.precision == "fp32" else "bf16"

    @property
    def value_bytes(self) -> int:
        """The size of a weight or an activation."""
        return 4 if self.precision == "fp32" else 2

    @property
    def trained(self) -> int:
        """The number of parameters that are trained, and published."""
        if self.config.lora.rank:
            return self.policy.adapters(self.config.lora)
        return self.policy.parameters - (0 if self.config.model.train_vision else self.policy.tower)

    @property
    def group_size(self) -> int:
        return 1 if self.config.algorithm.supervised else self.config.rollout.group_size

    @property
    def new_tokens(self) -> int:
        """The most tokens that follow a prompt."""
        return self.config.env.max_tokens if self.config.env.is_on else self.config.rollout.max_new_tokens

    @property
    def prompt_tokens(self) -> int:
        room = (self.policy.context or math.inf) - self.new_tokens
        return int(max(1, min(self.config.data.max_prompt_tokens, room)))

    @property
    def sequence_tokens(self) -> int:
        return self.prompt_tokens + self.new_tokens

    @property
    def group_tokens(self) -> int:
        """The tokens that a pass over one group computes."""
        if not self.config.model.share_prefixes:
            return self.group_size * self.sequence_tokens
        return self.prompt_tokens + self.group_size * self.new_tokens

    @property
    def step_tokens(self) -> int:
        return self.config.data.prompts_per_step * self.group_tokens

    def live_tokens(self, workers: int) -> int:
        """Returns the most tokens whose activations one of that many `workers` holds at once.

        A prompt that several passes continue is held beside them.
        """
        budget = self.config.model.micro_batch_tokens
        tokens = budget + self.prompt_tokens * (self.group_tokens > budget)
        share = math.ceil(self.config.data.prompts_per_step / workers) * self.group_tokens
        return max(self.sequence_tokens, min(tokens, share))
