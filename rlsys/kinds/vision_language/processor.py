"""A vision-language model's processor: from messages and images to tokens and pixels."""

import copy
import inspect
import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from itertools import islice
from pathlib import Path
from types import FunctionType
from typing import Any, Self

import numpy as np
import transformers
from PIL import Image
from transformers.models.auto.processing_auto import PROCESSOR_MAPPING

from rlsys.data.images import open_picture
from rlsys.errors import InputError
from rlsys.model.chat import encoding
from rlsys.model.tokenizer import Tokenizer
from rlsys.model.tree.prefix_tree import MAX_CONTENT_ROWS, content_ids
from rlsys.trajectory import IMAGE_TAG, Messages, Picture
from rlsys.utils.files import write_json

_IMAGE = {"type": "image"}


class Processor(Tokenizer):
    """A tokenizer that also takes images. `arguments` are settings of the model's image processor."""

    def __init__(
        self,
        folder: Path,
        arguments: Mapping[str, Any],
        now: datetime | None = None,
        template_args: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(folder, now, template_args, vision=True)
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        try:
            self._processor = _without_video(PROCESSOR_MAPPING[type(config)]).from_pretrained(folder)
            self.placeholder: int = config.image_token_id
            self.settings = _settings(self._processor.image_processor, arguments)
        except InputError:
            raise
        except Exception as error:
            cause = " ".join(str(error).split())[:300]
            raise InputError(f"model.path: cannot load the processor in {folder}: {cause}") from error
        self._inner.chat_template = self._processor.chat_template or self._inner.chat_template
        # The model's own forward pass would look for an image or a sound behind each of these.
        marks = (self.placeholder, *(getattr(config, f"{medium}_token_id", None) for medium in ("video", "audio")))
        self.banned_ids = [mark for mark in marks if mark is not None and mark < self.classes]

    def check_alike(self, other: Self, longest: int) -> None:
        super().check_alike(other, longest)
        ours, theirs = (each._processor.image_processor.to_dict() | each.settings for each in (self, other))
        if differing := sorted(key for key in ours | theirs if ours.get(key) != theirs.get(key)):
            raise ValueError(f"its image processor differs from the policy's in {', '.join(differing)}")

    def prompt_text(self, content: str | Messages, template_args: Mapping[str, Any]) -> str:
        if not isinstance(content, str):
            content = [message | {"content": _parts(message.get("content"))} for message in content]
        return super().prompt_text(content, template_args)

    def encode_with(
        self, content: str | Messages, pictures: Sequence[Picture], template_args: Mapping[str, Any]
    ) -> np.ndarray:
        """Returns a prompt's ids, with content ids at each image's positions. Raises ValueError with the cause."""
        return self._with_images(self._marked(content, len(pictures), template_args), pictures, is_prompt=True)

    def turn_inputs(
        self, last: int | None, messages: Messages, pictures: Sequence[Picture], template_args: Mapping[str, Any] | None
    ) -> tuple[np.ndarray, np.ndarray]:
        if not pictures:
            return super().turn_inputs(last, messages, pictures, template_args)
        arguments = template_args or {}
        if last is None:
            return self.encode_with(messages, pictures, arguments), self.encode_marked(
                messages, len(pictures), arguments
            )
        last_token = self.decode([last], special=True)
        in_parts = [message | {"content": _parts(message.get("content"))} for message in messages]
        text = self.chat.between_turns(last_token, in_parts, arguments, self.end_tokens)
        marked = np.array(self.continuation(last_token, text, {}), np.int32)
        return self._with_images(text, pictures, is_prompt=False), marked

    def _with_images(self, text: str, pictures: Sequence[Picture], *, is_prompt: bool) -> np.ndarray:
        """Returns the ids of a text that has a mark for each of the `pictures`."""
        mark = str(self._processor.image_token)
        if text.replace(encoding.BREAK, "").count(mark) > text.count(mark):
            raise ValueError(f"a message holds the model's image token; write {IMAGE_TAG} where an image goes")
        if not pictures:
            tokens = np.array(self.encode(text, {}), np.int64)
            if np.isin(tokens, self.banned_ids).any():
                raise ValueError("the prompt holds the model's image token, but the row has no image")
            return tokens
        images = [open_picture(picture) for picture in pictures]
        tokens = self._expanded(text, images, is_prompt=is_prompt)
        positions = np.flatnonzero(tokens == self.placeholder)
        counts = [len(positions)]
        if len(images) > 1:
            counts = (self.inputs([[image] for image in images])["input_ids"] == self.placeholder).sum(1).tolist()
        if sum(counts) != len(positions) or not 0 < min(counts) <= max(counts) <= MAX_CONTENT_ROWS:
            raise ValueError(
                f"its images take {counts} positions alone and {len(positions)} together; rlsys can give this model "
                f"one image a prompt, of up to {MAX_CONTENT_ROWS:,} positions"
            )
        image_ids = [content_ids(picture.key, count) for picture, count in zip(pictures, counts, strict=True)]
        tokens[positions] = np.concatenate(image_ids)
        return tokens

    def encode_marked(self, content: str | Messages, images: int, template_args: Mapping[str, Any]) -> np.ndarray:
        """Returns a prompt's ids with the model's bare mark for each image, which vLLM expands itself."""
        text = self._marked(content, images, template_args)
        return np.array(self.encode(text, {}), np.int32)

    def inputs(self, rows: Sequence[Sequence[Image.Image]]) -> dict[str, Any]:
        """Returns the model's inputs for a batch in which each row holds its images and then a word."""
        return self._run([self._marked(f"{IMAGE_TAG * len(images)}a", len(images), {}) for images in rows], rows)

    def save_settings(self, folder: Path) -> None:
        """Writes the run's settings into a copy of the processor's files, so that an export sees images alike."""
        if not self.settings:
            return
        image_processor = self._processor.image_processor
        config_file = folder / "processor_config.json"
        changed = type(image_processor).from_dict(image_processor.to_dict(), **self.settings)
        changed.save_pretrained(folder)
        if config_file.exists() and "image_processor" in (stored := json.loads(config_file.read_bytes())):
            write_json(config_file, stored | {"image_processor": json.loads(changed.to_json_string())})

    def _expanded(self, text: str, images: Sequence[Image.Image], *, is_prompt: bool) -> np.ndarray:
        """Returns the ids of a text with all the positions of its images. The processor knows nothing of breaks."""
        ids: list[int] = []
        waiting = iter(images)
        for piece in text.split(encoding.BREAK):
            count = piece.count(str(self._processor.image_token)) if piece != text else len(images)
            if count:
                adds_start = is_prompt and not ids and self._lacks_start(piece)
                inputs = self._run([piece], [list(islice(waiting, count))], add_special_tokens=adds_start)
                ids += inputs["input_ids"][0].tolist()
            else:
                ids += self.continuation("\n", piece, {}) if ids or not is_prompt else self.encode(piece, {})
        return np.array(ids, np.int64)

    def _lacks_start(self, text: str) -> bool:
        """Whether the start token is still to be added. As in transformers, a template may write it itself."""
        return not (self._inner.bos_token and text.startswith(self._inner.bos_token))

    def _run(self, texts: list[str], images: Sequence[Sequence[Image.Image]], **options: Any) -> dict[str, Any]:
        padding = {"padding": True, "padding_side": "right"} if len(texts) > 1 else {}
        try:
            # At the call, because some processors have defaults there that overrule their own settings.
            options |= padding | copy.deepcopy(self.settings)
            return dict(self._processor(text=texts, images=images, return_tensors="pt", **options))
        except Exception as error:
            raise ValueError(f"the processor failed with {type(error).__name__}: {error}") from error

    def _marked(self, content: str | Messages, images: int, template_args: Mapping[str, Any]) -> str:
        """Returns the prompt's text, with the model's mark where each image goes. Without tags, images go first."""
        messages = [{"role": "user", "content": content}] if isinstance(content, str) else content
        parts = [_parts(message.get("content")) for message in messages]
        tags = sum(part == _IMAGE for message_parts in parts for part in message_parts)
        if not tags:
            first_user = next((index for index, message in enumerate(messages) if message["role"] == "user"), None)
            if first_user is not None:
                parts[first_user] = [_IMAGE] * images + parts[first_user]
                tags = images
        if tags != images:
            raise ValueError(f"the prompt has {tags} image tags, and the row has {images} images")
        if isinstance(content, str):
            return "".join(self._mark() if part == _IMAGE else part["text"] for part in parts[0])
        messages = [
            message | {"content": message_parts} for message, message_parts in zip(messages, parts, strict=True)
        ]
        return self.prompt_text(messages, template_args)

    def _mark(self) -> str:
        around = (getattr(self._processor, f"vision_{side}_token", "") for side in ("start", "end"))
        return str(self._processor.image_token).join(around)


def _parts(content: Any) -> list[dict[str, str]]:
    """Returns a message's content as texts and images. In `content`, an image is a part or a tag in a text."""
    parts = []
    for part in [{"type": "text", "text": content or ""}] if not isinstance(content, list) else content:
        if part["type"] == "image":
            parts.append(_IMAGE)
            continue
        for number, text in enumerate(part["text"].split(IMAGE_TAG)):
            if number:
                parts.append(_IMAGE)
            if text:
                parts.append({"type": "text", "text": text})
    return parts or [{"type": "text", "text": ""}]


def _settings(image_processor: Any, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the checked `overrides`. A nested one, such as `size`, is completed from the model's defaults."""
    defaults = image_processor.to_dict()
    settings = dict(overrides)
    for name, value in overrides.items():
        if name not in defaults and name not in image_processor.valid_kwargs.__annotations__:
            raise InputError(f"model.image_processor: {type(image_processor).__name__} has no setting {name!r}")
        if isinstance(value, dict) and isinstance(defaults.get(name), dict):
            settings[name] = defaults[name] | value
    return settings


def _without_video(processor: Any) -> Any:
    """Returns a subclass of `processor` with no video processor, which needs torchvision and is never used."""
    names = [name for name in processor.get_attributes() if name != "video_processor"]
    members: dict[str, Any] = {"get_attributes": classmethod(lambda _: names)}
    init = processor.__init__
    video = inspect.signature(init).parameters.get("video_processor")
    if video and video.default is video.empty:
        # The same code with one more default: transformers reads a processor's settings from that code's arguments.
        members["__init__"] = FunctionType(
            init.__code__, init.__globals__, None, (None, *init.__defaults__), init.__closure__
        )
    return type(processor.__name__, (processor, _DropsVideo), members)


class _DropsVideo(transformers.ProcessorMixin):
    """Comes after a processor's own class, for those that hand their video processor on by name, as Gemma 4's does."""

    def __init__(self, *args: Any, video_processor: Any = None, **options: Any) -> None:
        super().__init__(*args, **options)
