"""Episodes to a world model's prompts."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from rlsys.config import Config
from rlsys.config.world import WORLD, Layout, WorldConfig
from rlsys.data.dataset import Dataset
from rlsys.data.encoding import Cut, EncodedClip, Encoder
from rlsys.episodes import TRAIN, Case, read_manifest, refuse_overlap
from rlsys.errors import InputError, blaming
from rlsys.model_files import locate_model, model_fingerprint
from rlsys.policies import memory
from rlsys.policies.instructions import KEY, encode_instructions
from rlsys.policies.model_config import context_length, read_config
from rlsys.trajectory import Clip, Instruction, Prompt, Scene
from rlsys.vision.video_codec import Codec

_BACKGROUND_FRAMES = 101


def load_scenes(config: Config, folder: Path) -> Dataset:
    codec = Codec(config.world, folder)
    world = WORLD.complete(config.world, folder, dict.fromkeys(("frame_codes", "context_codes"), codec.classes))
    supervised = config.algorithm.supervised
    with blaming("data.train"):
        train = _cases(config.data.train, TRAIN)
        encoder = Encoder(world, codec, train[0])
    with blaming("data.eval"):
        held_out = _cases(config.data.eval, config.data.eval_split) if config.data.eval else []
        refuse_overlap(train, held_out)
        tested = encoder.clips(held_out, Cut(max(config.eval.horizons or [world.horizon]), None, supervised))
    with blaming("data.train"):
        trained = encoder.clips(train, Cut(world.horizon, world.clip_stride, supervised))
        background = _background(encoder, train)

    source = (
        "as given or saved" if world.action_ranges else "of the training episodes, which is right only for a new model"
    )
    actions = np.concatenate([clip.actions[1:] for clip in trained])
    world = replace(world, action_ranges=world.action_ranges or np.stack([actions.min(0), actions.max(0)], 1).tolist())
    layout, clips = Layout.of(world), trained + tested
    _check_codes(clips, layout)
    told = (
        encode_instructions(world.instruction_encoder, (c.instruction for c in clips))
        if world.instruction_encoder
        else {}
    )
    splits = [[_prompt(clip, layout, told) for clip in split] for split in (trained, tested)]
    _check_model(folder, world, [split[0] for split in splits if split])
    fingerprints = {"data.train": _fingerprint(train), "data.eval": _fingerprint(held_out)}
    fingerprints |= {"world.codec": encoder.fingerprint, KEY: _encoder_fingerprint(world)}
    notes = {"actions": f"{actions.shape[1]} values a frame, in {layout.action_bins} bins over the ranges {source}"}
    return Dataset(replace(config, world=world), splits[0], splits[0], splits[1], fingerprints, background, notes)


def bin_actions(actions: np.ndarray, ranges: Sequence[Sequence[float]], bins: int) -> np.ndarray:
    """Each value's bin, from [..., values]. What lies outside its range goes to the first or the last."""
    low, high = np.array(ranges, np.float64).T
    return np.minimum(bins - 1, np.floor(bins * ((actions - low) / (high - low + 1e-8)).clip(0, 1))).astype(np.int32)


def with_shuffled_actions(prompts: Sequence[Prompt]) -> list[Prompt]:
    """Each with the actions of the next, the last with those of the first."""
    scenes = [prompt.scene for prompt in prompts if prompt.scene]
    swapped = (replace(own, actions=other.actions) for own, other in zip(scenes, scenes[1:] + scenes[:1], strict=True))
    return [replace(p, tokens=_first_prefix(scene), scene=scene) for p, scene in zip(prompts, swapped, strict=True)]


def _cases(path: str, split: str | None) -> list[Case]:
    """Without a `split`, those of the only one that is not for training."""
    cases = read_manifest(Path(path))
    splits = sorted({case.split for case in cases})
    wanted = [name for name in splits if (name != TRAIN if split is None else name == split.strip().lower())]
    if not wanted:
        which = f"other than {TRAIN!r}" if split is None else repr(split)
        raise ValueError(f"{path} has no case whose split is {which}; it has {', '.join(splits) or 'none'}")
    if len(wanted) > 1:
        raise ValueError(f"{path} has the splits {', '.join(splits)}; name one in data.eval_split")
    return [case for case in cases if case.split == wanted[0]]


def _prompt(clip: EncodedClip, layout: Layout, told: Mapping[str, Instruction]) -> Prompt:
    bins = bin_actions(clip.actions, layout.action_ranges, layout.action_bins)
    actions, case = bins + layout.frame_codes + layout.context_codes, clip.case
    scene = Scene(clip.context + layout.frame_codes, clip.anchor, actions, told.get(clip.instruction))
    return Prompt(
        f"{case.id}@{clip.start}" if clip.start else case.id,
        _first_prefix(scene),
        clip.instruction,
        {"id": case.id, "episode_id": case.episode[1]},
        scene,
        Clip(case.file, case.sha256, clip.start, clip.start + scene.horizon + 2),
        clip.future,
    )


def _first_prefix(scene: Scene) -> np.ndarray:
    return memory.prefixes(scene, np.empty((1, 0, 0)), 1)[0]


def _background(encoder: Encoder, cases: Sequence[Case]) -> np.ndarray:
    """The median of frames from all over the training episodes, and from all moments in them."""
    picks = range(_BACKGROUND_FRAMES)
    frames = [encoder.episode(c := cases[n * len(cases) // len(picks)]).images[n % c.frames].copy() for n in picks]
    return np.median(frames, axis=0).astype(np.float32) / 255


def _check_codes(clips: Sequence[EncodedClip], layout: Layout) -> None:
    if (values := clips[0].actions.shape[1]) != len(layout.action_ranges):
        raise InputError(f"world.action_ranges: has {len(layout.action_ranges)} ranges, for actions of {values} values")
    frames = [codes.ravel() for clip in clips for codes in (clip.anchor, clip.future) if codes is not None]
    for key, parts in (("frame_codes", frames), ("context_codes", [clip.context for clip in clips])):
        codes = np.concatenate(parts)
        if codes.min() < 0 or codes.max() >= getattr(layout, key):
            raise InputError(
                f"world.{key}: is {getattr(layout, key)}, but the codec gives codes from {codes.min()} to {codes.max()}"
            )


def _check_model(folder: Path, world: WorldConfig, prompts: Sequence[Prompt]) -> None:
    model, layout = read_config(folder), Layout.of(world)
    if layout.tokens > model.vocab_size:
        raise InputError(
            f"model.path: the model has {model.vocab_size} tokens, and world.frame_codes, context_codes and "
            f"action_bins need {layout.frame_codes} + {layout.context_codes} + {layout.action_bins}"
        )
    longest = max(memory.longest_segment(prompt.scene, layout.recent) for prompt in prompts if prompt.scene)
    if longest > (positions := context_length(model) or longest):
        raise InputError(f"world.recent: a frame with its memory has {longest} tokens, over the model's {positions}")
    if world.instruction_encoder and max(world.instruction_layers or [0]) >= model.num_hidden_layers:
        raise InputError(f"world.instruction_layers: the model has only the layers 0 to {model.num_hidden_layers - 1}")


def _fingerprint(cases: Sequence[Case]) -> str:
    return hashlib.sha256(json.dumps([(case.id, case.episode[1], case.sha256) for case in cases]).encode()).hexdigest()


def _encoder_fingerprint(world: WorldConfig) -> str:
    return model_fingerprint(locate_model(world.instruction_encoder, KEY)) if world.instruction_encoder else ""
