"""A Hugging Face sequence classifier with one output, as a reward."""

from collections.abc import Sequence
from typing import Any

from rlsys.errors import InputError
from rlsys.trajectory import Messages


class RewardModel:
    """It is loaded only by `wake`, so that a driver can hold one."""

    def __init__(self, path: str, key: str) -> None:
        import transformers

        from rlsys.model_files import locate_model

        self._folder, self._key = locate_model(path, key), key
        config = transformers.AutoConfig.from_pretrained(self._folder, trust_remote_code=False)
        if config.num_labels != 1 or not any("SequenceClassification" in name for name in config.architectures or ()):
            raise InputError(f"{key}: {path} is not a model for sequence classification with one output")
        self._tokenizer = transformers.AutoTokenizer.from_pretrained(self._folder, trust_remote_code=False)
        self._model: Any = None
        self._positions = getattr(config, "max_position_embeddings", None)

    def __call__(self, prompts: Sequence[str | Messages], completions: Sequence[Any]) -> list[float]:
        """One sequence at a time, so that no score depends on padding."""
        import torch

        scores = []
        for prompt, completion in zip(prompts, completions, strict=True):
            whole, chat = prompt + completion, not isinstance(prompt, str) and bool(self._tokenizer.chat_template)
            if not isinstance(whole, str):
                render = self._tokenizer.apply_chat_template
                whole = render(whole, tokenize=False) if chat else "\n".join(message["content"] for message in whole)
            ids = self._tokenizer(whole, add_special_tokens=not chat, return_tensors="pt")["input_ids"]
            if self._positions and ids.shape[1] > self._positions:
                raise ValueError(
                    f"prompt and completion have {ids.shape[1]} tokens, and {self._key} reads {self._positions}; "
                    "lower rollout.max_new_tokens or data.max_prompt_tokens"
                )
            with torch.inference_mode():
                scores.append(float(self._model(input_ids=ids.to(self._model.device)).logits[0, 0]))
        return scores

    def wake(self) -> None:
        import torch
        import transformers

        from rlsys.arrays import local_device

        if self._model is None:
            transformers.utils.logging.disable_progress_bar()
            options = {"dtype": "auto" if torch.cuda.is_available() else torch.float32, "trust_remote_code": False}
            self._model = transformers.AutoModelForSequenceClassification.from_pretrained(self._folder, **options)
        self._model.eval().to(local_device())

    def rest(self) -> None:
        self._model.cpu()
