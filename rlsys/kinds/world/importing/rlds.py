"""RLDS data sets, such as RT-1 and Bridge. Each record is an episode, whose features `steps/…` run over its steps."""

import io
import re
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

from rlsys.data.images import decode_image
from rlsys.errors import InputError
from rlsys.kinds.world.importing.source import (
    INSTRUCTION_NAMES,
    Choices,
    Recording,
    Source,
    Steps,
    choose_actions,
    choose_camera,
    joined_actions,
    split_named,
)
from rlsys.kinds.world.importing.tfrecord import Feature, read_example, record_offsets

SHARD = re.compile(r"(?P<name>.*)\.tfrecords?(-\d+(-of-(?P<shards>\d+))?)?", re.IGNORECASE)
_STEPS = "steps/"


def open_rlds(folder: Path, shards: Sequence[Path], choices: Choices) -> Source:
    """Returns the episodes in `shards`, which lie in and below `folder`. The first whole one shows the fields."""
    places = [(shard, index, offset) for shard in shards for index, offset in enumerate(record_offsets(shard))]
    features = _first_readable([(shard, offset) for shard, _, offset in places])
    camera = choose_camera(sorted(name for name, values in features.items() if _is_colour_images(values)), choices)
    numeric = sorted(name for name, values in features.items() if isinstance(values, np.ndarray))
    actions = choose_actions(numeric, choices)
    recordings = [
        Recording(
            f"{shard.relative_to(folder).as_posix()}#{index}",
            [shard],
            partial(_read, shard, offset, camera, actions),
            _split(shard.relative_to(folder)),
        )
        for shard, index, offset in places
    ]
    notes = [f"{shard} is empty" for shard in shards if shard.is_file() and not shard.stat().st_size]
    return Source("RLDS", recordings, actions, camera, [*notes, *_missing_shards(shards)])


def _step_features(shard: Path, offset: int) -> dict[str, Feature]:
    example = read_example(shard, offset)
    return {name.removeprefix(_STEPS): values for name, values in example.items() if name.startswith(_STEPS)}


def _first_readable(places: Sequence[tuple[Path, int]]) -> dict[str, Feature]:
    causes = []
    for shard, offset in places:
        try:
            if features := _step_features(shard, offset):
                return features
            causes.append(f"{shard}: it has no feature whose name starts with {_STEPS}")
        except InputError:
            raise
        except (ValueError, OSError) as error:
            causes.append(f"{shard}: {error}")
    raise InputError(f"SOURCE: no record is an RLDS episode. {next(iter(causes), 'The shards are empty')}")


def _read(shard: Path, offset: int, camera: str, actions: Sequence[str]) -> Steps:
    features = _step_features(shard, offset)
    images = features.get(camera)
    if not isinstance(images, list) or not images:
        raise ValueError(f"it has no images in {camera}")
    columns = []
    for name in actions:
        values = features.get(name)
        if not isinstance(values, np.ndarray) or not len(values) or len(values) % len(images):
            raise ValueError(f"its {name} does not have numbers for each of its {len(images)} frames")
        columns.append(values.reshape(len(images), -1))
    frames = (decode_image(image, f"its frame {index}") for index, image in enumerate(images))
    return Steps(frames, joined_actions(columns), _instruction(features))


def _instruction(features: Mapping[str, Feature]) -> str:
    """Returns the first instruction of an episode that is not empty."""
    fields = (values for name, values in sorted(features.items()) if name.rpartition("/")[2] in INSTRUCTION_NAMES)
    return next((text.decode() for values in fields if isinstance(values, list) for text in values if text), "")


def _is_colour_images(values: Feature) -> bool:
    if not isinstance(values, list) or not values:
        return False
    try:
        return Image.open(io.BytesIO(values[0]), formats=("PNG", "JPEG")).mode in ("RGB", "L")  # depth has others
    except (OSError, Image.DecompressionBombError):
        return False


def _split(shard: Path) -> str | None:
    """Returns the split of a shard such as bridge-test.tfrecord-00000-of-00512."""
    name = SHARD.fullmatch(shard.name)
    assert name
    return split_named([name["name"].rpartition("-")[2], *shard.parts[:-1]])


def _missing_shards(shards: Sequence[Path]) -> list[str]:
    found: dict[tuple[Path, int], int] = {}
    for shard in shards:
        if (name := SHARD.fullmatch(shard.name)) and name["shards"]:
            key = (shard.with_name(name["name"]), int(name["shards"]))
            found[key] = found.get(key, 0) + 1
    return [f"{path} has {count:,} of its {due:,} shards" for (path, due), count in found.items() if count < due]
