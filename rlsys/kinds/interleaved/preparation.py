"""The commands `rlsys interleaved codec` and `model`, which make a codec and a first model folder."""

import tempfile
from collections import Counter
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from rlsys.data.images import image_suffixes, open_picture, pictures_of
from rlsys.errors import InputError, blaming
from rlsys.kinds.interleaved.bsq import BSQCodec
from rlsys.kinds.interleaved.codec import BitCodec
from rlsys.kinds.interleaved.config import INTERLEAVED, InterleavedConfig
from rlsys.kinds.interleaved.policy import InterleavedPolicy, image_rule
from rlsys.kinds.pixels.codec_training import EVAL_IMAGES, MOST_BYTES, train_codec
from rlsys.model.loading import load_model
from rlsys.model.tokenizer import Tokenizer
from rlsys.reporting.terminal import Terminal
from rlsys.utils.files import new_folder
from rlsys.utils.folders import users_files
from rlsys.utils.model_files import locate_model
from rlsys.utils.tensors import seeded


def codec(images: Path, destination: Path, *, size: int, patch: int, bits: int, channels: int, **training: Any) -> None:
    """Trains a BSQ codec on the pictures in the folder `images`. A tenth of them, up to EVAL_IMAGES, are held out."""
    with blaming("IMAGES"):
        files = _picture_files(images)
        capacity = max(1, MOST_BYTES // (3 * size**2))
        if len(files) > capacity:
            Terminal().say(f"A random {capacity:,} of them fit in memory, and are used")
        picks = np.random.default_rng(training["seed"]).permutation(len(files))[:capacity]
        pixels = np.stack([_scaled(files[pick], size) for pick in picks])
    held_out = min(EVAL_IMAGES, len(pixels) // 10)
    make_codec = partial(BSQCodec, size, size, patch, bits, channels)
    train_codec(make_codec, pixels[held_out:], pixels[:held_out] if held_out else None, destination, **training)


def _picture_files(folder: Path) -> list[Path]:
    """Returns the pictures in `folder` and below. Prints their count, and that of the other files."""
    suffixes = image_suffixes()
    files = users_files(folder) if folder.is_dir() else []
    pictures = [file for file in files if file.suffix.lower() in suffixes]
    if not pictures:
        raise ValueError(f"{folder} is not a folder with images ({', '.join(suffixes)})")
    # A link that leads nowhere may stand for a whole folder of pictures.
    if broken := next((file for file in files if not file.suffix and not file.exists()), None):
        raise ValueError(f"{broken} is a link to {broken.readlink()}, which is missing")
    Terminal().say(f"{len(pictures):,} images in {folder}")
    if others := Counter(file.suffix.lower() for file in files if file.suffix.lower() not in suffixes):
        counts = ", ".join(f"{suffix or 'no ending'} ({count:,})" for suffix, count in others.most_common(5))
        Terminal().say(f"Files of other types are left out: {counts}")
    return pictures


def _scaled(file: Path, size: int) -> np.ndarray:
    """Returns the picture in `file` as uint8 [size, size, 3]."""
    (picture,) = pictures_of(str(file.absolute()), Path())
    return np.asarray(open_picture(picture).resize((size, size), Image.Resampling.BICUBIC))


def model(base: str, codec: str, destination: Path, *, begin_token: str, end_token: str, seed: int) -> None:
    """Writes the model `base` to `destination`, with new bit layers and with the codec if that is built in.

    The begin and end tokens are added to the vocabulary where it lacks them.
    """
    source = locate_model(base, "BASE")
    if INTERLEAVED.file(source).exists():
        raise InputError(f"BASE: {base} is an interleaved model already")
    requested = InterleavedConfig(codec, begin_token=begin_token, end_token=end_token)
    steps, bits = BitCodec(requested, source).shape
    settings = INTERLEAVED.complete(requested, source, {"steps": steps, "bits": bits})
    with new_folder(destination) as folder, tempfile.TemporaryDirectory() as scratch, seeded(seed):
        tokenizer = Tokenizer(source)
        backbone = load_model(source, torch.float32)
        vocab_size = tokenizer.add_special_tokens([begin_token, end_token])
        if vocab_size > tokenizer.classes:
            backbone.resize_token_embeddings(vocab_size)
            tokenizer.classes = vocab_size
        image_rule(settings, tokenizer)
        # Saving a policy copies the tokenizer from a source folder, so that folder must have the new one.
        extended = Path(scratch)
        tokenizer.save(extended)
        backbone.config.save_pretrained(extended)
        backbone.generation_config.to_json_file(extended / "generation_config.json")
        InterleavedPolicy(backbone, settings, extended).save_new(folder, extended)
    Terminal().say(f"A model that draws {steps} steps of {bits} bits is in {destination}")
