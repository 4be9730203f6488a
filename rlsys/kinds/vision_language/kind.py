"""How a vision-language model differs from a language model. `Kind` says what each method takes and gives."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

from rlsys.errors import InputError
from rlsys.kinds.base import Kind

if TYPE_CHECKING:
    from datetime import datetime

    from rlsys.data.dataset import Dataset
    from rlsys.data.tables.table import Row
    from rlsys.model.policy import Policy
    from rlsys.model.tokenizer import Tokenizer
    from rlsys.rollout.engines.vllm.text_loop import VllmLoop
    from rlsys.trajectory import Prompt


class VisionLanguage(Kind):
    """A model that reads text and images, and writes text."""

    settings = ("model.train_vision", "model.image_processor")
    meaning_keys = ("model.train_vision",)
    sees_images = True
    reads_image_files = True

    def suits(self, folder: Path) -> bool:
        import transformers

        from rlsys.model.model_config import whole_config

        return type(whole_config(folder)) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING

    def check_job(self) -> None:
        if self.config.lora.rank and self.config.model.train_vision:
            raise InputError(
                "lora.rank: adapters are for a language model alone, and model.train_vision trains more than that"
            )

    def load_data(self, started: datetime) -> Dataset:
        from rlsys.data.mixture import load_rows
        from rlsys.kinds.vision_language.rows import ImageRowReader

        return load_rows(ImageRowReader(self.config, self.load_tokenizer(started)))

    def images_in_row(self, row: Row) -> list[Any]:
        from rlsys.kinds.vision_language.rows import image_cells

        return image_cells(row, self.config)

    def load_tokenizer(self, now: datetime | None = None) -> Tokenizer:
        from rlsys.kinds.vision_language.processor import Processor

        model = self.config.model
        return Processor(model.folder(), model.image_processor, now, self.config.data.chat_template_args)

    def make_policy(self, model: Any, folder: Path) -> Policy:
        from rlsys.kinds.vision_language.policy import VisionLanguagePolicy

        return VisionLanguagePolicy(model, self.config.model, folder)

    def probe_attention(self, policy: Policy) -> None:
        from rlsys.kinds.vision_language.policy import VisionLanguagePolicy
        from rlsys.kinds.vision_language.probes import check_images

        assert isinstance(policy, VisionLanguagePolicy)
        check_images(policy, share=self.config.model.share_prefixes)
        if self.config.model.train_vision and policy.separate_because and self.config.cluster.learner.workers > 1:
            raise InputError(
                f"model.train_vision: needs shared prefixes, or one learner rank, and {policy.separate_because}"
            )

    def vllm_loop(self) -> VllmLoop:
        from rlsys.kinds.vision_language.vllm_loop import VllmImageLoop

        return VllmImageLoop(self.config)

    def prompt_pictures(self, prompt: Prompt) -> list[str | None]:
        from rlsys.data.images import open_picture
        from rlsys.reporting.pictures import thumbnail

        return [thumbnail(open_picture(picture)) for picture in prompt.pictures]
