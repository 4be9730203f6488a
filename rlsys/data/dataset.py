"""A job's loaded data, in the form that every kind of policy shares."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from rlsys.config.schema import Config
from rlsys.trajectory import Group, Prompt


@dataclass(frozen=True)
class Dataset:
    """A job's training and held-out prompts, with the digests by which a resumed run recognises them."""

    config: Config  # with all that follows from the model and the data filled in
    train: Sequence[Prompt]
    sample: Sequence[Prompt]  # the training prompts that were checked: all, or some of a large set
    held_out: list[Prompt]
    fingerprints: Mapping[str, str]  # by what a user would call them
    reward_context: Any = None  # what the kind's rewards and measures need to know of the data as a whole
    notes: Mapping[str, str] = field(default_factory=dict)  # for the printed plan
    rows: Mapping[str, Any] = field(default_factory=dict)  # by config key, a digest of each row, to count edits
    eval_is_trained: bool = False  # `data.train` and `data.eval` name the same rows
    source_sizes: Sequence[int] = ()  # the rows in `train` of each source that has a weight, if it is read by source


@dataclass(frozen=True)
class Attachments:
    """The files that another machine needs in order to read a set of data."""

    files: list[Path]  # tables and their indexes, or a manifest
    media: list[Path]  # the images or episodes that those name
    not_images: list[Path] = field(default_factory=list)  # files that rows name as images, and that are none


def demonstration(prompt: Prompt, config: Config, version: int) -> Group:
    """Returns a prompt's supervised target as a group of one, as if this `version` of the weights had made it."""
    trajectory = config.kind.demonstration(prompt)
    return Group((replace(trajectory, versions=[version] * trajectory.count()),))
