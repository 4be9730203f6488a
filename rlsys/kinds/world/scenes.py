"""Episodes to a world model's prompts."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from rlsys.config.schema import Config
from rlsys.data.dataset import Dataset
from rlsys.errors import InputError, blaming
from rlsys.kinds.world import memory
from rlsys.kinds.world.actions import (
    bin_actions,
    check_bins_differ,
    check_ids_apart,
    check_in_ranges,
    describe_bins,
    fit_ranges,
)
from rlsys.kinds.world.codec import Codec
from rlsys.kinds.world.config import WORLD, Layout, WorldConfig
from rlsys.kinds.world.encoding import Cut, EncodedClip, EncodedEpisode, Encoder
from rlsys.kinds.world.episodes import TRAIN, Case, read_manifest, refuse_overlap
from rlsys.kinds.world.instructions import KEY, encode_instructions
from rlsys.model.model_config import context_length, read_config
from rlsys.runs.forks import continued_run
from rlsys.trajectory import Clip, Instruction, Prompt, Scene
from rlsys.utils.model_files import locate_model, model_fingerprints

_BACKGROUND_FRAMES = 101


def load_scenes(config: Config, folder: Path) -> Dataset:
    """Returns the training and held-out prompts of the world model in `folder`, with `config.world` filled in."""
    codec = Codec(config.world, folder)
    world = WORLD.complete(config.world, folder, codec.vocabulary)
    train_cut = Cut(world.horizon, world.clip_stride, config.algorithm.supervised)
    eval_cut = Cut(
        max(config.eval.horizons or [world.horizon]), None, config.algorithm.supervised or config.eval.controls
    )
    with blaming("data.train"):
        train_cases = _cases(str(config.data.train), TRAIN)
        kept_cases = _long_enough(train_cases, train_cut, config.data.short_episodes)
        encoder = Encoder(world, codec, kept_cases[0])
    with blaming("data.eval"):
        eval_cases = _cases(str(config.data.eval), config.data.eval_split) if config.data.eval else []
        refuse_overlap(train_cases, eval_cases)
        held_out = encoder.encode(_long_enough(eval_cases, eval_cut, config.data.short_episodes), eval_cut)
    with blaming("data.train"):
        train = encoder.encode(kept_cases, train_cut)
        background = _background(encoder, kept_cases)
    fingerprints = {
        "data.train": _fingerprint(train_cases),
        "data.eval": _fingerprint(eval_cases),
        "world.codec": encoder.fingerprint,
        **_encoder_fingerprints(world),
    }

    stored_run = continued_run(config).identity_to_match(config)
    train_actions = _actions(train)
    ranges, origin = _action_ranges(world, stored_run, train_actions)
    world = replace(world, action_ranges=ranges)
    bins = Layout.of(world).action_bins
    if not _is_resumed(stored_run, ranges, "data.train", fingerprints):
        with blaming(f"world.action_ranges: the ranges {origin} do not fit data.train"):
            check_in_ranges(train_actions, ranges)
            check_bins_differ(train_actions, ranges, bins)
            if config.world.action_ranges and not WORLD.read(folder).action_ranges:  # saved ones cannot be changed
                check_ids_apart(train_actions, ranges, bins)
    if held_out and not _is_resumed(stored_run, ranges, "data.eval", fingerprints):
        with blaming(f"world.action_ranges: the ranges {origin} do not fit data.eval"):
            check_in_ranges(_actions(held_out), ranges)

    train_prompts, eval_prompts = _prompts(world, train, held_out)
    _check_model(folder, world, [*train_prompts[:1], *eval_prompts[:1]])
    notes = {"actions": describe_bins(train_actions, ranges, bins, origin)}
    counts = {"training": (len(train), len(train_cases)), "held-out": (len(held_out), len(eval_cases))}
    if drops := [f"{total - kept:,} of {total:,} {name}" for name, (kept, total) in counts.items() if kept < total]:
        notes["dropped"] = f"{' and '.join(drops)} episodes, which are too short"
    config = replace(config, world=world)
    return Dataset(config, train_prompts, train_prompts, eval_prompts, fingerprints, background, notes)


def with_shuffled_actions(prompts: Sequence[Prompt]) -> list[Prompt]:
    """Returns the prompts, each with the actions of the next, and the last with those of the first."""
    scenes = [prompt.scene for prompt in prompts if prompt.scene]
    donors = scenes[1:] + scenes[:1]
    swapped = (replace(scene, actions=donor.actions) for scene, donor in zip(scenes, donors, strict=True))
    return [
        replace(prompt, tokens=_first_prefix(scene), scene=scene)
        for prompt, scene in zip(prompts, swapped, strict=True)
    ]


def _cases(path: str, split: str | None) -> list[Case]:
    """Returns the manifest's cases of `split`. None stands for the only split that is not for training."""
    cases = read_manifest(Path(path))
    splits = sorted({case.split for case in cases})
    wanted = [name for name in splits if (name != TRAIN if split is None else name == split.strip().lower())]
    if not wanted:
        which = f"other than {TRAIN!r}" if split is None else repr(split)
        raise ValueError(f"{path} has no case whose split is {which}; it has {', '.join(splits) or 'none'}")
    if len(wanted) > 1:
        raise ValueError(f"{path} has the splits {', '.join(splits)}; name one in data.eval_split")
    return [case for case in cases if case.split == wanted[0]]


def _long_enough(cases: Sequence[Case], cut: Cut, short_episodes: str) -> list[Case]:
    """Returns the cases that hold a clip. The others are refused or dropped, as `data.short_episodes` says."""
    needed = f"a horizon of {cut.horizon} needs {cut.horizon + 2}"
    kept = [case for case in cases if cut.starts(case)]
    if cases and not kept:
        longest = max(case.frames for case in cases)
        raise ValueError(
            f"the longest episode has {longest} frames, and {needed}, so data.short_episodes: drop leaves none"
        )
    if len(kept) < len(cases) and short_episodes == "refuse":
        short = next(case for case in cases if not cut.starts(case))
        raise ValueError(
            f"the case {short.id!r} has {short.frames} frames, and {needed}; to leave out such episodes "
            f"({len(cases) - len(kept):,} of {len(cases):,}), set data.short_episodes: drop"
        )
    return kept


def _is_resumed(
    stored_run: Mapping[str, Any], ranges: list[list[float]], key: str, fingerprints: Mapping[str, str]
) -> bool:
    """Whether the run started with these ranges and with the episodes of `key`. It then goes on, however they fit."""
    return stored_run.get("world.action_ranges") == ranges and stored_run.get(key) == {"content": fingerprints[key]}


def _actions(episodes: Sequence[EncodedEpisode]) -> np.ndarray:
    """Returns the episodes' actions as [rows, values], without first rows: no clip uses them, and they often pad."""
    return np.concatenate([episode.actions[1:] for episode in episodes])


def _action_ranges(
    world: WorldConfig, stored_run: Mapping[str, Any], train_actions: np.ndarray
) -> tuple[list[list[float]], str]:
    """Returns the action ranges of this run, and in words where they come from."""
    assert world.action_bins
    values = train_actions.shape[1]
    if world.action_ranges:
        if len(world.action_ranges) != values:
            raise InputError(
                f"world.action_ranges: has {len(world.action_ranges)} ranges, for actions of {values} values"
            )
        return world.action_ranges, "as given or saved"
    # Ranges of another shape are of another run, for which the run folder has the message.
    stored_ranges = stored_run.get("world.action_ranges") or []
    if len(stored_ranges) == values and stored_run["world.action_bins"] == world.action_bins:
        return stored_ranges, "with which this run started"
    if not world.fit_action_ranges:
        raise InputError(
            "world.action_ranges: is required, since the model's folder has none. Give the [low, high] of each action "
            "value with which the model was trained, or for a new model set world.fit_action_ranges=true"
        )
    return fit_ranges(train_actions, world.action_bins), "of the training episodes (right only for a new model)"


def _prompts(
    world: WorldConfig, train: Sequence[EncodedEpisode], held_out: Sequence[EncodedEpisode]
) -> tuple[list[Prompt], list[Prompt]]:
    """Returns a prompt for each clip of the training episodes, and one for each clip of the held-out episodes."""
    layout = Layout.of(world)
    clips = [clip for episode in (*train, *held_out) for clip in episode.clips]
    _check_codes(clips, layout)
    instructions = {}
    if world.instruction_encoder:
        instructions = encode_instructions(world.instruction_encoder, (clip.instruction for clip in clips))
    prompts = [_prompt(clip, layout, instructions) for clip in clips]
    train_count = sum(len(episode.clips) for episode in train)
    return prompts[:train_count], prompts[train_count:]


def _prompt(clip: EncodedClip, layout: Layout, instructions: Mapping[str, Instruction]) -> Prompt:
    case = clip.case
    # Only the first row can be NaN, and its tokens never reach the model.
    bins = bin_actions(np.nan_to_num(clip.actions), layout.action_ranges, layout.action_bins)
    actions = bins + layout.frame_codes + layout.context_codes
    scene = Scene(clip.context + layout.frame_codes, clip.anchor, actions, instructions.get(clip.instruction))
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
    """Returns the median of frames from all over the training episodes, and from all moments in them."""
    frames = []
    for pick in range(_BACKGROUND_FRAMES):
        case = cases[pick * len(cases) // _BACKGROUND_FRAMES]
        frames.append(encoder.episode(case).images[pick % case.frames].copy())
    return np.median(frames, axis=0).astype(np.float32) / 255


def _check_codes(clips: Sequence[EncodedClip], layout: Layout) -> None:
    frames = [codes.ravel() for clip in clips for codes in (clip.anchor, clip.future) if codes is not None]
    for key, parts in (("frame_codes", frames), ("context_codes", [clip.context for clip in clips])):
        codes = np.concatenate(parts)
        if codes.min() < 0 or codes.max() >= getattr(layout, key):
            raise InputError(
                f"world.{key}: is {getattr(layout, key)}, but the codec gives codes from {codes.min()} to {codes.max()}"
            )


def _check_model(folder: Path, world: WorldConfig, prompts: Sequence[Prompt]) -> None:
    model = read_config(folder)
    layout = Layout.of(world)
    if layout.tokens > model.vocab_size:
        raise InputError(
            f"model.path: the model has {model.vocab_size} tokens, and world.frame_codes, context_codes and "
            f"action_bins need {layout.frame_codes} + {layout.context_codes} + {layout.action_bins}"
        )
    longest = max(memory.longest_segment(prompt.scene, layout.recent) for prompt in prompts if prompt.scene)
    positions = context_length(model) or longest
    if longest > positions:
        raise InputError(f"world.recent: a frame with its memory has {longest} tokens, over the model's {positions}")
    if world.instruction_encoder and max(world.instruction_layers or [0]) >= model.num_hidden_layers:
        raise InputError(f"world.instruction_layers: the model has only the layers 0 to {model.num_hidden_layers - 1}")


def _fingerprint(cases: Sequence[Case]) -> str:
    return hashlib.sha256(json.dumps([(case.id, case.episode[1], case.sha256) for case in cases]).encode()).hexdigest()


def _encoder_fingerprints(world: WorldConfig) -> dict[str, str]:
    encoder = world.instruction_encoder
    return model_fingerprints(locate_model(encoder, KEY), KEY) if encoder else {KEY: ""}
