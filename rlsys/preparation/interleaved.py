"""An interleaved policy's codec, and its first model folder."""

import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from rlsys.arrays import seeded
from rlsys.config.interleaved import INTERLEAVED, InterleavedConfig
from rlsys.errors import InputError
from rlsys.files import new_folder
from rlsys.images import open_picture, pictures_of
from rlsys.model_files import locate_model
from rlsys.policies.interleaved import InterleavedPolicy, image_rule
from rlsys.policies.loading import load_model
from rlsys.policies.tokenizer import Tokenizer
from rlsys.preparation.codecs import JUDGED, MOST_BYTES, train_codec
from rlsys.reporting.terminal import Terminal
from rlsys.vision.bsq import BSQCodec
from rlsys.vision.image_codec import BitCodec

_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".ppm")


def codec(images: Path, destination: Path, *, size: int, patch: int, bits: int, channels: int, **training: Any) -> None:
    """A tenth of the images, up to those that the preview needs, are held out."""
    files = sorted(f for f in images.rglob("*") if f.suffix.lower() in _SUFFIXES and not f.name.startswith("."))
    if not files:
        raise InputError(f"{images} is not a folder with images ({', '.join(_SUFFIXES)})")
    picks = np.random.default_rng(training["seed"]).permutation(len(files))[: max(1, MOST_BYTES // (3 * size**2))]
    try:
        opened = (open_picture(pictures_of(str(files[pick]), Path())[0]) for pick in picks)
        pixels = np.stack([np.asarray(image.resize((size, size), Image.Resampling.BICUBIC)) for image in opened])
    except ValueError as error:
        raise InputError(str(error)) from None
    apart, make = min(JUDGED, len(pixels) // 10), partial(BSQCodec, size, size, patch, bits, channels)
    train_codec(make, pixels[apart:], pixels[:apart] if apart else None, destination, **training)


def model(base: str, codec: str, destination: Path, *, begin_token: str, end_token: str, seed: int) -> None:
    """The base model with the two tokens added where it lacks them, new bit layers, and the codec if it is built in."""
    source = locate_model(base, "BASE")
    if INTERLEAVED.file(source).exists():
        raise InputError(f"BASE: {base} is an interleaved model already")
    given = InterleavedConfig(codec, begin_token=begin_token, end_token=end_token)
    steps, bits = BitCodec(given, source).shape
    settings = INTERLEAVED.complete(given, source, {"steps": steps, "bits": bits})
    with new_folder(destination) as folder, tempfile.TemporaryDirectory() as scratch, seeded(seed):
        tokenizer, backbone = Tokenizer(source), load_model(source, torch.float32)
        if (needed := tokenizer.add_special_tokens([begin_token, end_token])) > tokenizer.classes:
            backbone.resize_token_embeddings(needed)
            tokenizer.classes = needed
        image_rule(settings, tokenizer)
        # The policy takes its companions from a source, which must have the new tokenizer.
        tokenizer.save(extended := Path(scratch))
        backbone.config.save_pretrained(extended)
        backbone.generation_config.to_json_file(extended / "generation_config.json")
        InterleavedPolicy(backbone, settings, extended).save(folder, extended)
    Terminal().say(f"A model that draws {steps} steps of {bits} bits is in {destination}")
