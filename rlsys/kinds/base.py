"""All that the rest of rlsys asks of a kind of policy. The defaults are those of a language model.

Config and commands need a kind too, and must not import torch. So a method imports what it needs when it is called.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

if TYPE_CHECKING:
    from datetime import datetime
    from pathlib import Path

    import numpy as np

    from rlsys.config.paths import PathSetting
    from rlsys.config.schema import Config
    from rlsys.data.dataset import Attachments, Dataset
    from rlsys.data.tables.table import Row
    from rlsys.kinds.commands import Command
    from rlsys.model.policy import Policy
    from rlsys.model.tokenizer import Tokenizer
    from rlsys.rollout.candidates import TrajectoryFormat
    from rlsys.rollout.engines.vllm.text_loop import VllmLoop
    from rlsys.trajectory import Group, Measures, Pixels, Prompt, Request, Trajectory


class Kind:
    """A kind of policy, for the job of `config`. It holds nothing else, so it is cheap to make."""

    settings: ClassVar[tuple[str, ...]] = ()  # the keys and sections of the config that only this kind reads
    meaning_keys: ClassVar[tuple[str, ...]] = ()  # the starts of those that say what its tensors and tokens stand for
    settings_file: ClassVar[str | None] = None  # in a model's folder, it marks the model as of this kind
    commands: ClassVar[Mapping[str, Command]] = {}  # by name, those of `rlsys KIND NAME`
    measures: ClassVar[tuple[str, ...]] = ()  # the names that `measure` may give

    sees_images: ClassVar[bool] = False  # its prompts may hold images, and its model has a vision tower
    reads_image_files: ClassVar[bool] = False  # its rows of data may name some
    writes_text: ClassVar[bool] = True
    has_extra_heads: ClassVar[bool] = False  # it is more than a stock language model, and makes more than text
    has_codec_control: ClassVar[bool] = False  # each held-out prompt has a target, which `pixel_decoder` decodes
    eval_beams: ClassVar[int] = 1  # the default of `eval.beams`
    eval_samples: ClassVar[int] = 0  # the default of `eval.samples`

    def __init__(self, config: Config) -> None:
        self.config = config

    # Config

    def suits(self, folder: Path) -> bool:
        """Whether `model.kind: auto` may mean this kind, for a model folder that has no kind's `settings_file`."""
        return False

    def check_settings(self) -> None:
        """Raises InputError for a fault among its `settings`. It is called whatever the job's kind is."""

    def check_job(self) -> None:
        """Raises InputError for shared settings that a job of this kind cannot honour."""

    def path_settings(self) -> list[PathSetting]:
        """Returns those of its `settings` that name a file or folder."""
        return []

    def vllm_obstacle(self) -> str | None:
        """Returns why vLLM cannot generate for this job, or None if the kind is no obstacle."""
        if self.has_extra_heads:
            return f"vLLM has no head for the steps of model.kind {self.config.model.kind}"
        return None

    # Data

    def load_data(self, started: datetime) -> Dataset:
        """Returns the job's checked prompts, and its config with all that follows from them filled in."""
        from rlsys.data.mixture import load_rows
        from rlsys.data.rows import RowReader

        return load_rows(RowReader(self.config, self.load_tokenizer(started)))

    def data_files(self, path: Path) -> Attachments | None:
        """Returns the files of the data at `path` if it is in a format of this kind, or None for a table of rows."""
        return None

    def images_in_row(self, row: Row) -> list[Any]:
        """Returns the cells of a row that it reads as an image or a list of images."""
        return []

    def demonstration(self, prompt: Prompt) -> Trajectory:
        """Returns a prompt's supervised target, laid out as if the policy had made it."""
        from rlsys.trajectory import Segment, Trajectory

        assert isinstance(prompt.target, Segment)
        return Trajectory((prompt.target,))

    # Model

    def load_tokenizer(self, now: datetime | None = None) -> Tokenizer:
        """Returns the policy's tokenizer. `now` is the time that its chat template is told."""
        from rlsys.model.tokenizer import Tokenizer

        return Tokenizer(self.config.model.folder(), now, self.config.data.chat_template_args)

    def check_reference(self, reference: Kind) -> None:
        """Raises ValueError, with the cause, unless the model of `reference` can score this policy's trajectories."""
        config = self.config
        new_tokens = config.env.max_tokens if config.env.is_on else config.rollout.max_new_tokens
        self.load_tokenizer().check_alike(reference.load_tokenizer(), config.data.max_prompt_tokens + new_tokens)

    def make_policy(self, model: Any, folder: Path) -> Policy:
        """Returns the policy around a transformers `model`, which was loaded from `folder`."""
        from rlsys.model.policy import Policy

        return Policy(model)

    def probe_attention(self, policy: Policy) -> None:
        """Puts the policy on the prefix tree if that is wanted, and gives the model's own numbers."""
        from rlsys.model.probes import share_prefixes

        share_prefixes(policy, wanted=self.config.model.share_prefixes)

    # Rollout

    def trajectory_format(self) -> TrajectoryFormat[Any]:
        """Returns what tells the torch engine's token loop what a step is."""
        from rlsys.rollout.completions import Completions
        from rlsys.rollout.text_format import TextFormat

        return TextFormat(Completions(self.load_tokenizer(), self.config.rollout))

    def vllm_loop(self) -> VllmLoop:
        """Returns what generates its trajectories in vLLM."""
        from rlsys.rollout.engines.vllm.text_loop import VllmTextLoop

        return VllmTextLoop(self.config)

    def pixel_decoder(self) -> Callable[[Request, Group], Pixels] | None:
        """Returns a function that decodes a group's pixels after generation, if its format leaves that to be done."""
        return None

    # Rewards and evaluation. A `context` is the `Dataset.reward_context` that `load_data` gave.

    def built_in_rewards(self) -> Mapping[str, Callable[..., Any]]:
        """Returns the rewards that a config may name without a file or module."""
        from rlsys.rewards.text import BUILT_IN

        return BUILT_IN

    def prepare_reward(self, name: str) -> Callable[..., Any]:
        """Returns one of `built_in_rewards`, ready to call. Raises InputError for a library or model that it lacks."""
        from rlsys.utils.imports import import_extra

        if name == "math":
            import_extra("math_verify", "math")
        return self.built_in_rewards()[name]

    def rewards_run_a_model(self) -> bool:
        """Whether a built-in reward or a measure runs a model, so that reward workers can use a GPU."""
        return False

    def reward_models(self) -> list[Any]:
        """Loads and returns those models, so that a reward worker can offload them."""
        return []

    def drop_cached_models(self) -> None:
        """Frees the models that checking the rewards and measures has loaded in this process."""

    def reward_arguments(self, prompt: Prompt, group: Group, context: Any) -> dict[str, list[Any]]:
        """Returns the arguments that it adds to those of a reward function, each with an item for each trajectory."""
        return {}

    def trial_pixels(self, prompt: Prompt) -> Pixels | None:
        """Returns the pixels of two made-up trajectories, a good one and a bad one, on which rewards are tried."""
        return None

    def measure(self, prompt: Prompt, group: Group, context: Any) -> Measures:
        """Returns the `measures` of a held-out group with pixels, which stand beside its rewards."""
        return {}

    def baseline_pixels(self, prompt: Prompt, context: Any) -> dict[str, np.ndarray]:
        """Returns, by the name of a control, the pixels of a prediction that needs no model."""
        return {}

    def control_prompts(self, held_out: Sequence[Prompt]) -> dict[str, list[Prompt]]:
        """Returns, by the name of a control, misleading copies of the prompts, on which the model should do worse."""
        return {}

    # Reporting

    def describe_output(self, prompt: Prompt) -> str:
        """Returns what one trajectory for `prompt` holds, in words for the printed plan."""
        config = self.config
        if config.algorithm.supervised:
            return "completions"
        turns = f" in each of up to {config.env.max_turns} turns" if config.env.is_on else ""
        return f"up to {config.rollout.max_new_tokens} new tokens{turns}"

    def prompt_pictures(self, prompt: Prompt) -> list[str | None]:
        """Returns what the report shows beside a prompt, each as a PNG in base64."""
        return []

    def write_pictures(self, folder: Path, evaluated: Sequence[tuple[Prompt, Pixels]]) -> None:
        """Writes the pixels that an evaluation made for some prompts into `folder`."""
