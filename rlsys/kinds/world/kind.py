"""How a world model differs from a language model. `Kind` says what each method takes and gives."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rlsys.config.options import changed_settings, refuse_changes
from rlsys.config.paths import PathSetting, function_or_folder
from rlsys.errors import InputError
from rlsys.kinds.base import Kind
from rlsys.kinds.world.commands import COMMANDS
from rlsys.kinds.world.config import WORLD, Layout, check_world

if TYPE_CHECKING:
    from datetime import datetime

    import numpy as np

    from rlsys.data.dataset import Attachments, Dataset
    from rlsys.model.policy import Policy
    from rlsys.rollout.candidates import TrajectoryFormat
    from rlsys.rollout.engines.vllm.text_loop import VllmLoop
    from rlsys.trajectory import Group, Measures, Pixels, Prompt, Request, Trajectory


# The keys of `data` that apply to episodes.
_EPISODE_KEYS = ("train", "eval", "eval_split", "prompts_per_step", "shuffle", "short_episodes", "retire_after")


class World(Kind):
    """A model that predicts the frames of a video from its first two frames and the actions taken."""

    settings = ("world", "eval.horizons", "eval.lpips", "eval.object_threshold", "eval.controls", "data.short_episodes")
    meaning_keys = ("world.codec", "world.frame_codes", "world.context_codes", "world.action_", "world.instruction_")
    settings_file = WORLD.file_name
    commands = COMMANDS
    measures = ("mae", "mse", "psnr", "ssim", "lpips", "object_iou", "repeated_frames")
    writes_text = False
    has_extra_heads = True
    has_codec_control = True
    eval_beams = 4
    eval_samples = 4

    def suits(self, folder: Path) -> bool:
        return bool(changed_settings(self.config, ["world"]))

    def check_settings(self) -> None:
        check_world(self.config.world)
        if any(horizon < 1 for horizon in self.config.eval.horizons):
            raise InputError(f"eval.horizons: each must be at least 1, not {self.config.eval.horizons}")

    def check_job(self) -> None:
        text_keys = ["rollout.max_new_tokens", "rollout.min_new_tokens", "rollout.stop"]
        refuse_changes(self.config, text_keys, "is for text; a world model predicts world.horizon frames")
        if any(isinstance(paths, list) for paths in (self.config.data.train, self.config.data.eval)):
            raise InputError("data: a mixture is of rows of prompts, and not of episodes")
        row_keys = [f"data.{key}" for key in vars(self.config.data) if key not in _EPISODE_KEYS]
        refuse_changes(self.config, row_keys, "is for rows of prompts, and not for episodes")

    def path_settings(self) -> list[PathSetting]:
        world = self.config.world
        return [
            PathSetting("world.vgg", world, "model"),
            PathSetting("world.instruction_encoder", world, "model"),
            PathSetting("world.cache", world, "output"),
            PathSetting("world.codec", world, function_or_folder(world.codec)),
        ]

    def vllm_obstacle(self) -> str | None:
        if self.config.world.instruction_encoder:
            return "vLLM has no cross-attention for world.instruction_encoder"
        return None

    def load_data(self, started: datetime) -> Dataset:
        from rlsys.kinds.world.rewards import check_measures
        from rlsys.kinds.world.scenes import load_scenes

        if self.config.data.eval:
            check_measures(self.config)
        return load_scenes(self.config, self.config.model.folder())

    def data_files(self, path: Path) -> Attachments | None:
        from rlsys.kinds.world.episodes import manifest_files

        return manifest_files(path, self.config.data)

    def demonstration(self, prompt: Prompt) -> Trajectory:
        import numpy as np

        from rlsys.kinds.world import memory

        assert prompt.scene and isinstance(prompt.target, np.ndarray)
        codes = prompt.target[None]
        no_logprobs = np.zeros(codes.shape, np.float32)
        return memory.videos(prompt.scene, codes, no_logprobs, Layout.of(self.config.world).recent)[0]

    def check_reference(self, reference: Kind) -> None:
        from rlsys.kinds.pixels.codec import check_same_codec

        WORLD.complete(self.config.world, reference.config.model.folder(), {})
        check_same_codec(self.config.model.folder(), reference.config.model.folder())

    def make_policy(self, model: Any, folder: Path) -> Policy:
        from rlsys.kinds.world.policy import WorldPolicy

        return WorldPolicy(model, self.config.world, folder)

    def trajectory_format(self) -> TrajectoryFormat[Any]:
        from rlsys.kinds.world.rollout import VideoFormat

        return VideoFormat(Layout.of(self.config.world).recent)

    def vllm_loop(self) -> VllmLoop:
        from rlsys.kinds.world.vllm_loop import VllmFrameLoop

        return VllmFrameLoop(Layout.of(self.config.world))

    def pixel_decoder(self) -> Callable[[Request, Group], Pixels] | None:
        from rlsys.kinds.world.codec import Codec
        from rlsys.kinds.world.rollout import decode_videos

        codec = Codec(self.config.world, self.config.model.folder())
        return partial(decode_videos, codec, Layout.of(self.config.world))

    def built_in_rewards(self) -> Mapping[str, Callable[..., Any]]:
        from rlsys.kinds.world.rewards import BUILT_IN

        return BUILT_IN

    def prepare_reward(self, name: str) -> Callable[..., Any]:
        from rlsys.kinds.world import rewards

        if name != "neg_lpips":
            return rewards.BUILT_IN[name]
        rewards.lpips(self.config.world.vgg)
        return partial(rewards.neg_lpips, self.config.world.vgg)

    def rewards_run_a_model(self) -> bool:
        return self.config.eval.lpips or any(reward.fn == "neg_lpips" for reward in self.config.rewards)

    def reward_models(self) -> list[Any]:
        from rlsys.kinds.world.rewards import lpips

        return [lpips(self.config.world.vgg)] if self.rewards_run_a_model() else []

    def drop_cached_models(self) -> None:
        from rlsys.kinds.world.lpips import load_lpips

        load_lpips.cache_clear()

    def reward_arguments(self, prompt: Prompt, group: Group, context: Any) -> dict[str, list[Any]]:
        from rlsys.kinds.world.rewards import video_arguments

        return video_arguments(_frames(prompt), group, background=context)

    def trial_pixels(self, prompt: Prompt) -> Pixels | None:
        frames = _frames(prompt)
        return [frames[2:], _still_video(frames[1], frames)]

    def measure(self, prompt: Prompt, group: Group, context: Any) -> Measures:
        from rlsys.kinds.world.rewards import measure, repeated_frames

        assert prompt.scene and group.pixels is not None
        real = _frames(prompt)
        repeated = repeated_frames(group, real[1:], prompt.scene.anchor)
        return {**measure(self.config, group.pixels, real[2:], background=context), "repeated_frames": repeated}

    def baseline_pixels(self, prompt: Prompt, context: Any) -> dict[str, np.ndarray]:
        frames = _frames(prompt)
        return {"last_frame": _still_video(frames[1], frames), "background": _still_video(context, frames)}

    def control_prompts(self, held_out: Sequence[Prompt]) -> dict[str, list[Prompt]]:
        from rlsys.kinds.world.scenes import with_shuffled_actions

        return {"shuffled_actions": with_shuffled_actions(held_out)} if len(held_out) > 1 else {}

    def describe_output(self, prompt: Prompt) -> str:
        scene = prompt.scene
        assert scene
        return f"{scene.horizon} frames of {len(scene.anchor)} codes, {self.config.world.recent} recent ones in memory"

    def prompt_pictures(self, prompt: Prompt) -> list[str | None]:
        from rlsys.reporting.pictures import strip

        return [strip(_frames(prompt)[2:])]

    def write_pictures(self, folder: Path, evaluated: Sequence[tuple[Prompt, Pixels]]) -> None:
        from rlsys.reporting.pictures import write_comparison_gif

        for number, (prompt, videos) in enumerate(evaluated, 1):
            write_comparison_gif(folder / f"{number:03}.gif", _frames(prompt), videos[0])


def _frames(prompt: Prompt) -> np.ndarray:
    """Returns a prompt's real frames: the two that the model sees, and then those that it is to predict."""
    from rlsys.kinds.world.episodes import read_clip

    assert prompt.clip
    return read_clip(prompt.clip)


def _still_video(image: np.ndarray, frames: np.ndarray) -> np.ndarray:
    """Returns a prediction for the real `frames` that shows one image throughout."""
    import numpy as np

    return np.broadcast_to(image, frames[2:].shape)
