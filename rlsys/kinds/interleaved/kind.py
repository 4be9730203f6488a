"""How a policy that also draws differs from a language model. `Kind` says what each method takes and gives."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rlsys.config.options import changed_settings
from rlsys.config.paths import PathSetting, function_or_folder
from rlsys.errors import InputError
from rlsys.kinds.base import Kind
from rlsys.kinds.commands import CODEC_OPTIONS, COUNT, Command, Option
from rlsys.kinds.interleaved.config import INTERLEAVED, check_interleaved

if TYPE_CHECKING:
    from datetime import datetime

    from rlsys.data.dataset import Dataset
    from rlsys.data.tables.table import Row
    from rlsys.model.policy import Policy
    from rlsys.rollout.candidates import TrajectoryFormat
    from rlsys.trajectory import Group, Pixels, Prompt


_COMMANDS = {
    "codec": Command(
        "rlsys.kinds.interleaved.preparation:codec",
        "train the built-in BSQ codec on a folder of images",
        arguments={"images": Path},
        options={
            "size": Option(COUNT, 64, "to which images are scaled, across and down"),
            "bits": Option(COUNT, 16, "a step"),
            **CODEC_OPTIONS,
        },
    ),
    "model": Command(
        "rlsys.kinds.interleaved.preparation:model",
        "let a causal language model draw with a codec",
        arguments={"base": str, "codec": str},
        options={
            "begin-token": Option(str, "<image>", "which starts an image"),
            "end-token": Option(str, "</image>", "which is forced after it"),
        },
    ),
}


class Interleaved(Kind):
    """A causal model that writes text, and draws images as steps of bits."""

    settings = ("interleaved",)
    meaning_keys = ("interleaved.",)
    settings_file = INTERLEAVED.file_name
    commands = _COMMANDS
    reads_image_files = True
    has_extra_heads = True

    def suits(self, folder: Path) -> bool:
        return bool(changed_settings(self.config, ["interleaved"]))

    def check_settings(self) -> None:
        check_interleaved(self.config.interleaved)

    def check_job(self) -> None:
        if self.config.rollout.searches or self.config.eval_beams > 1:
            key = "rollout.proposer" if self.config.rollout.searches else "eval.beams"
            raise InputError(f"{key}: a step of bits has too many outcomes to search; an interleaved policy is sampled")

    def path_settings(self) -> list[PathSetting]:
        section = self.config.interleaved
        return [
            PathSetting("interleaved.codec", section, function_or_folder(section.codec)),
            PathSetting("interleaved.layers", section, "function"),
        ]

    def load_data(self, started: datetime) -> Dataset:
        from rlsys.data.mixture import load_rows
        from rlsys.kinds.interleaved.rows import DrawingRowReader

        return load_rows(DrawingRowReader(self.config, self.load_tokenizer(started)))

    def images_in_row(self, row: Row) -> list[Any]:
        return [row.values.get("completion_images")] if self.config.algorithm.supervised else []

    def check_reference(self, reference: Kind) -> None:
        from rlsys.kinds.pixels.codec import check_same_codec

        super().check_reference(reference)
        INTERLEAVED.complete(self.config.interleaved, reference.config.model.folder(), {})
        check_same_codec(self.config.model.folder(), reference.config.model.folder())

    def make_policy(self, model: Any, folder: Path) -> Policy:
        from rlsys.kinds.interleaved.policy import InterleavedPolicy

        return InterleavedPolicy(model, self.config.interleaved, folder)

    def trajectory_format(self) -> TrajectoryFormat[Any]:
        from rlsys.kinds.interleaved.codec import BitCodec
        from rlsys.kinds.interleaved.policy import image_rule
        from rlsys.kinds.interleaved.rollout import InterleavedFormat
        from rlsys.rollout.completions import Completions

        config = self.config
        completions = Completions(self.load_tokenizer(), config.rollout)
        codec = BitCodec(config.interleaved, config.model.folder())
        rule = image_rule(config.interleaved, completions.tokenizer)
        return InterleavedFormat(completions, rule, codec)

    def reward_arguments(self, prompt: Prompt, group: Group, context: Any) -> dict[str, list[Any]]:
        from rlsys.rewards.arguments import read_only

        return {} if group.pixels is None else {"drawn_images": list(map(read_only, group.pixels))}

    def trial_pixels(self, prompt: Prompt) -> Pixels | None:
        import numpy as np

        return [np.zeros((0, 8, 8, 3), np.float32)] * 2

    def write_pictures(self, folder: Path, evaluated: Sequence[tuple[Prompt, Pixels]]) -> None:
        from rlsys.reporting.pictures import grid

        grid([pixels for _, pixels in evaluated]).save(folder / "grid.png")
