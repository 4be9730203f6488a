"""The steps before a world model's first run: a trained codec, and a model with random weights."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import Image

from rlsys.arrays import local_device
from rlsys.config.world import WorldConfig, complete_world
from rlsys.episodes import TRAIN, Case, read_episode, read_manifest
from rlsys.errors import InputError, RunError
from rlsys.files import new_folder
from rlsys.policies.world import WorldPolicy
from rlsys.reporting.terminal import Terminal
from rlsys.vision import metrics
from rlsys.vision.autoencoder import fit
from rlsys.vision.fsq import FSQCodec

PREVIEW = "preview.png"
_MOST_BYTES = 1 << 30  # of frames in memory
_SHOWN = 12
_POSITIONS = 8192


def train_codec(
    episodes: Path,
    destination: Path,
    *,
    patch: int,
    levels: Sequence[int],
    channels: int,
    steps: int,
    batch: int,
    lr: float,
    seed: int,
) -> None:
    """Trains the built-in codec on the training episodes, and draws what it makes of held-out frames."""
    terminal, rng = Terminal(), np.random.default_rng(seed)
    with new_folder(destination) as folder, torch.random.fork_rng():
        torch.manual_seed(seed)
        try:
            cases = read_manifest(episodes)
            if not (train := [case for case in cases if case.train]):
                raise ValueError(f"{episodes} has no case whose split is {TRAIN!r}")
            images = _frames(train, rng)
            codec = FSQCodec(images.shape[1], images.shape[2], patch, levels, channels).to(local_device())
            held_out = [case for case in cases if not case.train]
            shown = rng.permutation(_frames((held_out or train)[: 4 * _SHOWN], rng, images.shape[1:]))[: 8 * _SHOWN]
        except ValueError as error:
            raise InputError(str(error)) from None

        def report(step: int, loss: float) -> None:
            if not np.isfinite(loss):
                raise RunError(f"the codec's loss is not finite at step {step}; lower --lr")
            if step % max(1, steps // 10) == 0:
                terminal.say(f"step {step:>5}  squared error {loss:.3g}")

        fit(codec, images, steps=steps, batch=batch, lr=lr, report=report)
        codec.cpu().save(folder)
        decibels = _preview(codec, shown / np.float32(255), folder / PREVIEW)
    codes = images[0].size // 3 // patch**2
    judged = "held-out" if held_out else "training"
    terminal.say(f"{codes} codes a frame, of {codec.classes} classes; PSNR {decibels:.1f} dB on {judged} frames.")
    terminal.say(f"Look at {destination / PREVIEW}: a model cannot learn what its codec loses.")


def new_model(
    destination: Path, *, codec: Path, layers: int, width: int, heads: int, action_bins: int, seed: int
) -> None:
    """A Llama with random weights, whose vocabulary fits the codec. The codec goes into its folder."""
    if width % (2 * heads):
        raise InputError(f"--width: must be a multiple of twice --heads ({2 * heads}), not {width}")
    classes = FSQCodec.load(codec, "--codec").classes
    config = transformers.LlamaConfig(
        vocab_size=2 * classes + action_bins,
        hidden_size=width,
        intermediate_size=2 * width,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        max_position_embeddings=_POSITIONS,
        bos_token_id=None,
        eos_token_id=None,
    )
    transformers.utils.logging.disable_progress_bar()
    with new_folder(destination) as folder, torch.random.fork_rng():
        torch.manual_seed(seed)
        world = complete_world(WorldConfig(str(codec.absolute()), action_bins=action_bins), folder, classes)
        model = transformers.AutoModelForCausalLM.from_config(config)
        WorldPolicy(model, world, folder).save(folder, codec)
    Terminal().say(f"A model of {model.num_parameters() / 1e6:.2f}M parameters is in {destination}")


def _frames(cases: Sequence[Case], rng: np.random.Generator, shape: tuple[int, ...] | None = None) -> np.ndarray:
    """All their frames, or an even share of each episode's where all would not fit in memory."""
    shape = shape or read_episode(cases[0].file, cases[0].sha256).images.shape[1:]
    room, frames = max(1, _MOST_BYTES // int(np.prod(shape))), []
    for index in rng.permutation(len(cases))[:room]:
        images = read_episode(cases[index].file, cases[index].sha256).images
        if images.shape[1:] != shape:
            raise ValueError(f"{cases[index].file} has frames of {list(images.shape[1:])}, and others of {list(shape)}")
        frames.append(rng.permutation(images)[: max(1, room // len(cases))].copy())
    return np.concatenate(frames)


@torch.no_grad()
def _preview(codec: FSQCodec, real: np.ndarray, file: Path) -> float:
    """Draws frames above their reconstructions, and returns the mean PSNR."""
    parts = torch.from_numpy(real).movedim(-1, 1).split(_SHOWN)
    made = torch.cat([codec(part) for part in parts]).clamp(0, 1).movedim(1, -1).numpy()
    rows = np.concatenate([np.concatenate(list(frames[:_SHOWN]), 1) for frames in (real, made)])
    scale = max(1, 96 // real.shape[1])
    Image.fromarray((rows * 255).round().astype(np.uint8).repeat(scale, 0).repeat(scale, 1)).save(file)
    return float(metrics.psnr(made, real).mean())
