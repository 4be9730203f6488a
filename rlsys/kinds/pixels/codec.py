"""What video and image codecs share: loading the built-in codec or a user's, and checking what it returns."""

import hashlib
import json
import shutil
from pathlib import Path
from typing import Any, ClassVar, Protocol

import torch
from torch import Tensor, nn

from rlsys.errors import InputError
from rlsys.kinds.pixels.stored_codec import FILES, StoredCodec, load_codec
from rlsys.utils.files import files_fingerprint
from rlsys.utils.functions import is_function_spec, load_function
from rlsys.utils.tensors import local_device

_BUNDLED = "codec"  # the folder, inside a model's, that holds its built-in codec


class CodecSettings(Protocol):
    """A section of the config that names a codec."""

    codec: str | None  # a folder, a `file.py:function`, or None for the codec in the model's folder
    codec_args: dict[str, Any]


def bundle_codec(settings: CodecSettings, source: Path, destination: Path) -> None:
    """Copies the built-in codec of the model in `source`, if it uses one, into the model folder `destination`."""
    if folder := _built_in_folder(settings, source):
        folder = source / _BUNDLED if (source / _BUNDLED).is_dir() else folder
        if not folder.is_dir():
            raise InputError(f"the codec in {folder} is gone, and the model needs a copy of it; put it back")
        (destination / _BUNDLED).mkdir()
        for name in FILES:
            shutil.copyfile(folder / name, destination / _BUNDLED / name)


def check_same_codec(model: Path, other: Path) -> None:
    """Raises ValueError if both model folders hold a built-in codec, and not the same one."""
    files = [[folder / _BUNDLED / name for name in FILES] for folder in (model, other) if (folder / _BUNDLED).is_dir()]
    if len(set(map(files_fingerprint, files))) > 1:
        raise ValueError("it holds another codec than the policy")


class CheckedCodec:
    """The codec that `settings` name for the model in the folder `model`. Any fault of the codec is an InputError."""

    KEY: ClassVar[str]  # the config key that names the codec
    BUILT_IN: ClassVar[tuple[type[StoredCodec], ...]]
    NEEDS: ClassVar[tuple[str, ...]]  # the attributes that a user's codec must have

    def __init__(self, settings: CodecSettings, model: Path) -> None:
        self._device = local_device()
        self._name_and_args = [str(settings.codec).rpartition(":")[2], settings.codec_args]
        self._inner: Any
        if settings.codec is None and not (model / _BUNDLED).is_dir():
            raise InputError(f"{self.KEY}: is required, because {model} holds no codec")
        if folder := _built_in_folder(settings, model):
            if settings.codec_args:
                raise InputError(f"{self.KEY}_args: only your own codec takes these")
            self._inner = load_codec(folder, self.BUILT_IN, self.KEY)
            bundled = model / _BUNDLED
            if (
                bundled.is_dir()
                and bundled != folder
                and _digest(load_codec(bundled, self.BUILT_IN, self.KEY), None) != _digest(self._inner, None)
            ):
                raise InputError(f"{self.KEY}: {folder} is not the codec in {bundled}, whose codes the model knows")
        else:
            spec = str(settings.codec)
            self._inner = self._call(spec, load_function(spec, self.KEY), **settings.codec_args)
        if missing := [name for name in self.NEEDS if not hasattr(self._inner, name)]:
            raise InputError(
                f"{self.KEY}: {settings.codec} returned a {type(self._inner).__name__}, with no {missing[0]}"
            )
        if isinstance(self._inner, nn.Module):
            self._inner.to(self._device).eval()

    def fingerprint(self, trial: Any = None) -> str:
        """Returns a digest of the codec's name, arguments and weights.

        Where the codec is no torch module, the codes of a `trial` encoding stand in for the weights.
        """
        return _digest(self._inner, [self._name_and_args, None if isinstance(self._inner, nn.Module) else trial])

    def _call(self, name: str, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except Exception as error:
            raise InputError(f"{self.KEY}: {name} failed with {type(error).__name__}: {error}") from error

    def _pixels(self, name: str, pixels: Any, leading_shape: tuple[int, ...]) -> Tensor:
        """Checks the `pixels` that the method `name` returned, and returns them in [0, 1] with the colours last."""
        if not isinstance(pixels, Tensor) or pixels.shape[:-2] != leading_shape or not pixels.is_floating_point():
            shape = ", ".join(map(str, leading_shape))
            raise InputError(
                f"{self.KEY}: {name} must return floats [{shape}, height, width], not {describe_value(pixels)}"
            )
        if not pixels.isfinite().all():
            raise InputError(f"{self.KEY}: {name} returned pixels that are not finite")
        return pixels.float().clamp(0, 1).movedim(-3, -1).contiguous().cpu()


def _digest(codec: Any, user_identity: Any) -> str:
    identity = codec.settings if isinstance(codec, StoredCodec) else user_identity
    digest = hashlib.sha256(json.dumps(identity, sort_keys=True).encode())
    for tensor in codec.state_dict().values() if isinstance(codec, nn.Module) else ():
        digest.update(tensor.cpu().contiguous().flatten().view(torch.uint8).numpy())
    return digest.hexdigest()


def describe_value(value: Any) -> str:
    """Returns the type of `value`, and a tensor's shape too, for a message."""
    return f"{value.dtype} {list(value.shape)}" if isinstance(value, Tensor) else f"a {type(value).__name__}"


def _built_in_folder(settings: CodecSettings, model: Path) -> Path | None:
    """Returns the folder of the built-in codec, or None where a user's function makes the codec."""
    if settings.codec is None:
        return model / _BUNDLED
    return None if is_function_spec(settings.codec) else Path(settings.codec)
