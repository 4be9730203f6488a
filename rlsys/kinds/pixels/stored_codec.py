"""The folder in which a built-in codec is kept."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar, TypeVar

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import nn

from rlsys.errors import InputError
from rlsys.utils.files import write_json
from rlsys.utils.formats import CODEC_FORMAT, read_versioned

FILES = _SETTINGS, _WEIGHTS = "codec.json", "codec.safetensors"


class StoredCodec(nn.Module):
    """A codec that its class can make again from its `settings` and weights."""

    KIND: ClassVar[str]  # the key of those settings in the folder
    settings: dict[str, Any]  # the arguments of its class

    def save(self, folder: Path) -> None:
        """Writes the codec's settings and weights into `folder`."""
        write_json(folder / _SETTINGS, {"format_version": CODEC_FORMAT, self.KIND: self.settings})
        save_file(self.state_dict(), folder / _WEIGHTS)


C = TypeVar("C", bound=StoredCodec)


def load_codec(folder: Path, classes: Sequence[type[C]], key: str) -> C:
    """Returns the codec in `folder`, which is of one of `classes`. An InputError names `key`, which gave the folder."""
    stored = read_versioned(folder / _SETTINGS, CODEC_FORMAT, key)
    codec_class = next((candidate for candidate in classes if candidate.KIND in stored), None)
    if codec_class is None:
        kind = classes[0].KIND.upper()
        raise InputError(f"{key}: {folder} holds no {kind} codec; it may be for another kind of model")
    try:
        codec = codec_class(**stored[codec_class.KIND])
        codec.load_state_dict(load_file(folder / _WEIGHTS))
    except InputError:
        raise
    except (TypeError, ValueError, RuntimeError, OSError, SafetensorError) as error:
        raise InputError(f"{key}: the codec in {folder} is damaged: {' '.join(str(error).split())[:200]}") from None
    return codec.eval()
