"""A world model as a policy: it chooses among the frame codes alone, and may read an instruction."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.torch import save_file
from torch import nn

from rlsys.errors import InputError
from rlsys.kinds.pixels.codec import bundle_codec
from rlsys.kinds.world.config import WORLD, WorldConfig
from rlsys.kinds.world.instructions import KEY, CrossAttention, Runs, feature_width
from rlsys.model.head import Head
from rlsys.model.policy import Policy
from rlsys.model.weights import load_extra_weights
from rlsys.trajectory import VISUAL
from rlsys.utils.tensors import seeded

_WEIGHTS = "instruction.safetensors"


class WorldPolicy(Policy):
    """A causal model that predicts frame codes. The nulls of `world` must have been filled in."""

    def __init__(self, model: Any, world: WorldConfig, folder: Path) -> None:
        super().__init__(model)
        self._world = world
        self.factors = {VISUAL: 1}
        self.instruction = nn.ModuleDict()
        if world.instruction_encoder:
            self._feature_width = feature_width(world.instruction_encoder)
            self._add_cross_attention(folder)

    def heads(self, temperature: float = 1.0) -> dict[str, Head]:
        assert self._world.frame_codes
        return {VISUAL: self.token_head(temperature).first(self._world.frame_codes)}

    def backbone(self, instructions: np.ndarray | None, **inputs: Any) -> Any:
        if self.instruction and instructions is not None:
            inputs["instruction_runs"] = Runs.of(instructions, self._feature_width, next(self.model.parameters()))
        return super().backbone(None, **inputs)

    def _add_cross_attention(self, folder: Path) -> None:
        world = self._world
        layers = self.layers()
        assert world.instruction_layers and world.instruction_width and world.instruction_heads
        if max(world.instruction_layers) >= len(layers):
            raise InputError(f"world.instruction_layers: the model has only the layers 0 to {len(layers) - 1}")
        with seeded(0):  # every actor must start from the same weights
            for index in world.instruction_layers:
                module = CrossAttention(
                    self.width, self._feature_width, world.instruction_width, world.instruction_heads
                )
                self.instruction[str(index)] = module.to(self.model.dtype)
                layers[index].register_forward_pre_hook(partial(_read_instruction, module), with_kwargs=True)
        trained = WORLD.read(folder).instruction_encoder is not None
        load_extra_weights(self.instruction, folder / _WEIGHTS, KEY, trained=trained)

    def _save_companions(self, folder: Path, source: Path) -> None:
        unused = dict.fromkeys(key for key in vars(self._world) if key.startswith("instruction_"))
        WORLD.write(self._world if self.instruction else replace(self._world, **unused), folder)  # type: ignore[arg-type]
        if self.instruction:
            save_file(self.instruction.state_dict(), folder / _WEIGHTS)
        bundle_codec(self._world, source, folder)


def _read_instruction(module: CrossAttention, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A layer's forward pre-hook, which adds the cross-attention to the hidden states that the layer gets."""
    if (runs := kwargs.pop("instruction_runs", None)) is None:
        return None
    return (module(args[0], runs), *args[1:]), kwargs
