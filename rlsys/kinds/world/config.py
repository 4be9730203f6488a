"""The `world` section, and the part of it that is saved beside a model."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from rlsys.config.options import option
from rlsys.config.saved import SavedSection
from rlsys.errors import InputError
from rlsys.utils.formats import WORLD_FORMAT

# What a null stands for where the model's folder does not say: the published recipe.
_PUBLISHED: dict[str, Any] = {
    "recent": 6,
    "frame_codes": 4375,
    "context_codes": 4375,
    "action_bins": 256,
    "action_ranges": None,
    "fit_action_ranges": True,
    "instruction_encoder": None,
    "instruction_layers": [3, 7, 11],
    "instruction_width": 256,
    "instruction_heads": 4,
}


@dataclass
class WorldConfig:
    """A world model's codec, vocabulary, memory and instruction encoder."""

    codec: str | None = option(
        None, "A codec's folder, or a `file.py:function` that returns your own. null: the model's.", may_change=True
    )
    codec_args: dict[str, Any] = option(dict, "Keyword arguments for that function.", may_change=True)
    horizon: int = option(10, "Frames predicted after the two real ones.", at_least=1)
    recent: int | None = option(None, "Predicted frames that stay in memory. null: as saved, else 6.", at_least=1)
    clip_stride: int | None = option(None, "Train on a clip every this many frames. null: only the first.", at_least=1)
    frame_codes: int | None = option(None, "Classes of a frame's code. null: the codec's, else 4,375.", at_least=2)
    context_codes: int | None = option(None, "Classes of a context code, whose ids follow; likewise.", at_least=1)
    action_bins: int | None = option(None, "Bins of an action value. null: as saved, else 256.", at_least=2)
    action_ranges: list[list[float]] | None = option(
        None,
        "For each action value, [low, high] or three or more discrete values. null: as saved, else from the episodes.",
    )
    fit_action_ranges: bool | None = option(
        None, "Whether missing ranges may be taken from the episodes. null: as saved, else true.", may_change=True
    )
    instruction_encoder: str | None = option(
        None, "A T5 model, by hub name or folder. null: as saved, else instructions are not read.", may_change=True
    )
    instruction_layers: list[int] | None = option(None, "Cross-attention comes before these. null: 3, 7 and 11.")
    instruction_width: int | None = option(None, "Its inner width. null: 256.", at_least=1)
    instruction_heads: int | None = option(None, "Its heads. null: 4.", at_least=1)
    vgg: str = option("timm/vgg16.tv_in1k", "The VGG-16 of LPIPS, by hub name or folder.", may_change=True)
    cache: str | None = option(None, "Where encoded episodes are kept. null: `~/.cache/rlsys`.", may_change=True)


@dataclass(frozen=True)
class Layout:
    """A world model's vocabulary and memory, with nothing left open. Ids run: frame codes, context codes, bins."""

    frame_codes: int
    context_codes: int
    action_bins: int
    recent: int
    action_ranges: list[list[float]] = field(default_factory=list)

    @classmethod
    def of(cls, world: WorldConfig) -> "Layout":
        """Returns the layout of a `world` section whose nulls have been filled in."""
        assert world.frame_codes and world.context_codes and world.action_bins and world.recent, "make a plan first"
        return cls(world.frame_codes, world.context_codes, world.action_bins, world.recent, world.action_ranges or [])

    @property
    def tokens(self) -> int:
        return self.frame_codes + self.context_codes + self.action_bins


def is_discrete(action_range: Sequence[float]) -> bool:
    """Whether an entry of `action_ranges` lists values that each have a bin, as against a [low, high]."""
    return len(action_range) > 2


def check_world(world: WorldConfig) -> None:
    """Raises InputError for action ranges, instruction layers or instruction heads that are not valid."""
    for entry in world.action_ranges or ():
        ascending = entry == (sorted(set(entry)) if is_discrete(entry) else sorted(entry))
        if len(entry) < 2 or not all(map(math.isfinite, entry)) or not ascending:
            raise InputError(
                f"world.action_ranges: each must be a finite [low, high], or discrete values that ascend, not {entry}"
            )
        if world.action_bins and len(entry) > world.action_bins:
            raise InputError(
                f"world.action_ranges: lists {len(entry)} discrete values, and world.action_bins is {world.action_bins}"
            )
    layers = world.instruction_layers
    if layers is not None and (not layers or min(layers) < 0 or len(set(layers)) < len(layers)):
        raise InputError(f"world.instruction_layers: must be different layers, counted from 0, not {layers}")
    if (world.instruction_width or 0) % (world.instruction_heads or 1):
        raise InputError(f"world.instruction_heads: must divide the width, {world.instruction_width}")


WORLD = SavedSection(
    "world", WorldConfig, WORLD_FORMAT, _PUBLISHED, ("recent", "instruction_encoder", "fit_action_ranges"), check_world
)
