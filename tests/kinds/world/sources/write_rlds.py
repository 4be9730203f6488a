"""Writes data sets with the features of RT-1 and of Bridge V2, through TensorFlow Datasets' own writer.

Run it in this folder, in an environment of its own:

    pip install tensorflow-cpu tensorflow-datasets pillow importlib_resources; python write_rlds.py
"""

from pathlib import Path

import numpy as np
import tensorflow_datasets as tfds
from numbered import LENGTHS, TASKS, frame, number


def vector(size, dtype=np.float32):
    return tfds.features.Tensor(shape=(size,), dtype=dtype)


def image(encoding):
    return tfds.features.Image(shape=(48, 80, 3), encoding_format=encoding)


RT1 = {
    "action": {
        "world_vector": vector(3),
        "terminate_episode": vector(3, np.int32),
        "gripper_closedness_action": vector(1),
    },
    "observation": {
        "image": image("jpeg"),
        "natural_language_instruction": tfds.features.Tensor(shape=(), dtype=np.str_),
        "natural_language_embedding": vector(4),
    },
    "is_last": np.bool_,
    "reward": np.float32,
}
BRIDGE = {
    "action": vector(2),
    "observation": {
        "image_0": image("jpeg"),
        "image_1": image("png"),
        "depth": tfds.features.Image(shape=(4, 4, 1), dtype=np.uint16, encoding_format="png"),
    },
    "language_instruction": tfds.features.Text(),
}


def rt1_step(episode, step):
    value = number(episode, step)
    return {
        "action": {
            "world_vector": np.float32([value, value + 0.25, value + 0.5]),
            "terminate_episode": np.int32([0, 1, -1]),
            "gripper_closedness_action": np.float32([-value]),
        },
        "observation": {
            "image": frame(value),
            "natural_language_instruction": TASKS[episode % 2],
            "natural_language_embedding": np.ones(4, np.float32),
        },
        "is_last": step == LENGTHS[episode] - 1,
        "reward": 0.0,
    }


def bridge_step(episode, step):
    value = number(episode, step)
    images = {"image_0": frame(value), "image_1": frame(number(episode, step, 1))}
    return {
        "action": np.float32([value, value / 2]),
        "observation": images | {"depth": np.full((4, 4, 1), 1000, np.uint16)},
        "language_instruction": TASKS[episode % 2],
    }


def write(name, features, make_step, splits):
    folder = Path(name, "0.1.0").absolute()
    folder.mkdir(parents=True)
    identity = tfds.core.DatasetIdentity(name, tfds.core.Version("0.1.0"), str(folder), name)
    episode = tfds.features.FeaturesDict({"steps": tfds.features.Dataset(features), "episode_id": np.int32})
    info = tfds.core.DatasetInfo(builder=identity, features=episode)
    info.set_file_format("tfrecord")
    writer = tfds.core.SequentialWriter(info, max_examples_per_shard=3)
    writer.initialize_splits(list(splits))
    for split, indices in splits.items():
        steps = {index: [make_step(index, step) for step in range(LENGTHS[index])] for index in indices}
        writer.add_examples({split: [{"steps": steps[index], "episode_id": index} for index in indices]})
    writer.close_all()


if __name__ == "__main__":
    write("rt1", RT1, rt1_step, {"train": range(4)})
    write("bridge", BRIDGE, bridge_step, {"train": range(3), "val": [3]})
