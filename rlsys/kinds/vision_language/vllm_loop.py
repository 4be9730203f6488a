"""Sampling with vLLM from prompts that hold images."""

from typing import Any

import numpy as np

from rlsys.data.images import open_picture
from rlsys.errors import RunError
from rlsys.kinds.vision_language.processor import Processor
from rlsys.rollout.engines.vllm.text_loop import Sampled, VllmTextLoop
from rlsys.trajectory import Request, Trajectory


class VllmImageLoop(VllmTextLoop):
    """The `VllmLoop` for prompts with images. vLLM expands each image itself, so its tokens are checked."""

    _tokenizer: Processor

    def engine_arguments(self) -> dict[str, Any]:
        return super().engine_arguments() | {
            "skip_tokenizer_init": False,
            "language_model_only": False,
            "mm_processor_kwargs": self._tokenizer.settings,
            "limit_mm_per_prompt": {"video": 0, "audio": 0},
        }

    def _prompt(self, request: Request) -> dict[str, Any]:
        if request.marked is None:
            return super()._prompt(request)
        try:
            images = [open_picture(picture) for picture in request.pictures]
        except ValueError as error:
            raise RunError(f"{error}. Every node must see the images, unchanged") from None
        return {"prompt_token_ids": request.marked.tolist(), "multi_modal_data": {"image": images}}

    def _trajectory(self, request: Request, answer: Sampled) -> Trajectory:
        vllm_ids = answer.prompt
        if vllm_ids != np.where(request.tokens < 0, self._tokenizer.placeholder, request.tokens).tolist():
            raise RunError(
                f"vLLM lays out the images of prompt {request.prompt_id!r} in other tokens ({len(vllm_ids)}) than the "
                f"learner does ({len(request.tokens)}); set rollout.engine=torch"
            )
        return super()._trajectory(request, answer)
