"""The commands `rlsys world codec` and `model`, which make a codec and a first model folder."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import transformers

from rlsys.errors import InputError
from rlsys.kinds.pixels.codec_training import EVAL_IMAGES, MOST_BYTES, train_codec
from rlsys.kinds.pixels.stored_codec import load_codec
from rlsys.kinds.world.codec import Codec, vocabulary_of
from rlsys.kinds.world.config import WORLD, WorldConfig
from rlsys.kinds.world.episodes import TRAIN, Case, read_episode, read_manifest
from rlsys.kinds.world.fsq import FSQCodec
from rlsys.kinds.world.policy import WorldPolicy
from rlsys.reporting.terminal import Terminal
from rlsys.utils.files import new_folder
from rlsys.utils.tensors import seeded

_POSITIONS = 8192


def codec(
    episodes: Path, destination: Path, *, patch: int, levels: Sequence[int], channels: int, **training: Any
) -> None:
    """Trains an FSQ codec on the training episodes' frames, and measures it on held-out ones if there are any."""
    rng = np.random.default_rng(training["seed"])
    try:
        cases = [case for case in read_manifest(episodes) if case.frames]
        train = [case for case in cases if case.train]
        if not train:
            raise ValueError(f"{episodes} has no case whose split is {TRAIN!r}")
        images = _frames(train, rng)
        eval_cases = [case for case in cases if not case.train][: EVAL_IMAGES // 2]
        held_out = rng.permutation(_frames(eval_cases, rng, images.shape[1:])) if eval_cases else None
    except ValueError as error:
        raise InputError(str(error)) from None
    make_codec = partial(FSQCodec, images.shape[1], images.shape[2], patch, levels, channels)
    train_codec(make_codec, images, held_out, destination, **training)


def model(codec: Path, destination: Path, *, layers: int, width: int, heads: int, action_bins: int, seed: int) -> None:
    """Writes a Llama with random weights, whose vocabulary fits the codec, to `destination` along with the codec."""
    if width % (2 * heads):
        raise InputError(f"--width: must be a multiple of twice --heads ({2 * heads}), not {width}")
    vocabulary = vocabulary_of(load_codec(codec, Codec.BUILT_IN, "CODEC"))
    config = transformers.LlamaConfig(
        vocab_size=sum(vocabulary.values()) + action_bins,
        hidden_size=width,
        intermediate_size=2 * width,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        max_position_embeddings=_POSITIONS,
        bos_token_id=None,
        eos_token_id=None,
    )
    transformers.utils.logging.disable_progress_bar()
    with new_folder(destination) as folder, seeded(seed):
        world = WORLD.complete(WorldConfig(str(codec.absolute()), action_bins=action_bins), folder, vocabulary)
        llama = transformers.AutoModelForCausalLM.from_config(config)
        WorldPolicy(llama, world, folder).save_new(folder, codec)
    Terminal().say(f"A model of {llama.num_parameters() / 1e6:.2f}M parameters is in {destination}")


def _frames(cases: Sequence[Case], rng: np.random.Generator, shape: tuple[int, ...] | None = None) -> np.ndarray:
    """Returns all frames of the cases, or an even share of each episode's where all would not fit in memory."""
    shape = shape or read_episode(cases[0].file, cases[0].sha256).images.shape[1:]
    capacity = max(1, MOST_BYTES // int(np.prod(shape)))
    frames = []
    for index in rng.permutation(len(cases))[:capacity]:
        images = read_episode(cases[index].file, cases[index].sha256).images
        if images.shape[1:] != shape:
            raise ValueError(f"{cases[index].file} has frames of {list(images.shape[1:])}, and others of {list(shape)}")
        frames.append(rng.permutation(images)[: max(1, capacity // len(cases))].copy())
    return np.concatenate(frames)
