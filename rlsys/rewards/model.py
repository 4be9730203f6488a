"""A Hugging Face sequence classifier with one output, as a reward."""

import math
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from rlsys.errors import InputError
from rlsys.model.chat import encoding
from rlsys.model.chat.template import ChatTemplate
from rlsys.trajectory import Messages, message_text
from rlsys.utils.model_files import FLOAT_TYPES, locate_model, parameter_counts

Ids = tuple[int, ...]


class RewardModel:
    """The reward model at `path`. Only `load` reads its weights, so that a driver can hold one cheaply."""

    def __init__(self, path: str, key: str, revisions: Mapping[str, str], batch_tokens: int = 4096) -> None:
        import transformers

        self._folder = locate_model(path, key, revisions)
        self._key = key
        config = transformers.AutoConfig.from_pretrained(self._folder, trust_remote_code=False)
        if config.num_labels != 1 or not any("SequenceClassification" in name for name in config.architectures or ()):
            raise InputError(f"{key}: {path} is not a model for sequence classification with one output")
        self._tokenizer = transformers.AutoTokenizer.from_pretrained(self._folder, trust_remote_code=False)
        self._chat = ChatTemplate(self._tokenizer)
        self._model: Any = None
        self._batch_tokens = batch_tokens
        self._pad_id = config.get_text_config().pad_token_id
        self._ignores_padding = False
        self._scores: dict[Ids, float] = {}  # since the last `prepare`
        self._configured_dtype = config.dtype
        self._positions = getattr(config, "max_position_embeddings", None)

    def __call__(self, prompts: Sequence[str | Messages], completions: Sequence[Any]) -> list[float]:
        """Returns each completion's score, which is the one that it would get alone."""
        sequences = list(map(self._checked_ids, prompts, completions))
        self._score_new(sequences)
        return [self._scores[sequence] for sequence in sequences]

    def prepare(self, groups: Iterable[tuple[Sequence[str | Messages], Sequence[Any]]]) -> None:
        """Scores together the prompts and completions of the calls that follow. A fault is left to its own call."""
        self._scores.clear()
        sequences = []
        for prompts, completions in groups:
            with suppress(Exception):
                sequences += list(map(self._checked_ids, prompts, completions))
        self._score_new(sequences)

    def _checked_ids(self, prompt: str | Messages, completion: Any) -> Ids:
        ids = tuple(self._encode(prompt, completion))
        if self._positions and len(ids) > self._positions:
            raise ValueError(
                f"prompt and completion have {len(ids)} tokens, and {self._key} reads {self._positions}; "
                "lower rollout.max_new_tokens or data.max_prompt_tokens"
            )
        return ids

    def _score_new(self, sequences: Iterable[Ids]) -> None:
        """Scores those that it has not yet, longest first, in batches of up to the job's tokens for a pass."""
        waiting = deque(sorted(set(sequences) - self._scores.keys(), key=lambda ids: (-len(ids), ids)))
        while waiting:
            batch = [waiting.popleft()]
            length = len(batch[0])
            while waiting and (len(batch) + 1) * length <= self._batch_tokens:
                if len(waiting[0]) < length and not self._ignores_padding:
                    break
                batch.append(waiting.popleft())
            self._scores.update(zip(batch, self._forward(batch), strict=True))

    def _forward(self, batch: Sequence[Ids]) -> list[float]:
        """Returns the scores of one pass, with padding on the right."""
        import torch

        # A decoder is read at the last token that is not its pad token. One that has none gets one that ends no row.
        pad = self._pad_id
        if pad is None:
            pad = min(set(range(len(batch) + 1)) - {ids[-1] for ids in batch})
        self._model.config.pad_token_id = self._model.config.get_text_config().pad_token_id = pad
        length = max(map(len, batch))
        tokens = torch.tensor([[*ids, *[pad] * (length - len(ids))] for ids in batch], device=self._model.device)
        mask = torch.tensor([[place < len(ids) for place in range(length)] for ids in batch], device=tokens.device)
        with torch.inference_mode():
            return self._model(input_ids=tokens, attention_mask=mask.long()).logits[:, 0].float().tolist()

    def _probe_padding(self) -> bool:
        """Returns whether a score stays the same beside a longer sequence, as it does in all but a few models."""
        from rlsys.model.probes import Float32Arithmetic

        short = tuple(self._encode("a", "b"))
        with Float32Arithmetic():
            return math.isclose(
                self._forward([short])[0], self._forward([short, short * 3])[0], rel_tol=1e-3, abs_tol=1e-4
            )

    def _encode(self, prompt: str | Messages, completion: Any) -> list[int]:
        """Returns the ids of the whole exchange, ended as in the training of such models."""
        if isinstance(prompt, str):
            text = prompt + self._chat.assistant_text(completion)
        elif self._chat.source:
            return encoding.encode(self._tokenizer, self._chat.render(_conversation(prompt, completion), {}))
        else:
            text = self._chat.assistant_text("\n".join(map(message_text, _conversation(prompt, completion))))
        # An encoder puts [CLS] and [SEP] around a text, and a decoder is trained on texts that end with EOS.
        plain, wrapped = encoding.encode(self._tokenizer, "a"), self._tokenizer.encode("a")
        start = wrapped.index(plain[0])
        before, after = wrapped[:start], wrapped[start + len(plain) :]
        ids = encoding.encode(self._tokenizer, text)
        end = self._tokenizer.eos_token_id
        if ids[: len(before)] != before:
            ids = before + ids
        return ids + (after or ([] if end is None else [end]))

    def gpu_dtype(self) -> Any:
        """Returns the type that the config names, or else that of most weights. transformers would take the first's."""
        import torch

        counts = parameter_counts(self._folder)
        return self._configured_dtype or getattr(torch, FLOAT_TYPES[max(FLOAT_TYPES, key=counts.__getitem__)])

    def load(self) -> None:
        """Loads the weights onto this worker's device: in `gpu_dtype` on a GPU, and otherwise in float32."""
        import torch
        import transformers

        from rlsys.utils.tensors import local_device

        transformers.utils.logging.disable_progress_bar()
        options = {
            "dtype": self.gpu_dtype() if torch.cuda.is_available() else "float32",
            "trust_remote_code": False,
        }
        self._model = transformers.AutoModelForSequenceClassification.from_pretrained(self._folder, **options)
        self._model.eval().to(local_device())
        self._ignores_padding = self._probe_padding()


def _conversation(prompt: Messages, completion: Messages) -> Messages:
    """Returns both as one list. A reply that continues an assistant's prefill is one turn with it."""
    *earlier, last = prompt
    if last["role"] != "assistant" or last.get("tool_calls"):
        return prompt + completion
    reply, *later = completion
    return [*earlier, last | reply | {"content": message_text(last) + reply["content"]}, *later]
