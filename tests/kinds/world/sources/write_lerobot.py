"""Writes a data set with LeRobot's own writer. Run it in this folder, in an environment of its own:

pip install lerobot==0.3.3; python write_lerobot.py lerobot-v2
pip install lerobot==0.4.4; python write_lerobot.py lerobot-v3
"""

import shutil
import sys
from pathlib import Path

import numpy as np
from lerobot.datasets.lerobot_dataset import CODEBASE_VERSION, LeRobotDataset
from numbered import LENGTHS, TASKS, frame, number


def main(folder):
    is_v3 = CODEBASE_VERSION.startswith("v3")
    cameras = {"front": "video", "wrist": "video", "still": "image"}
    features = {
        f"observation.images.{name}": {"dtype": dtype, "shape": (64, 80, 3), "names": ["height", "width", "channels"]}
        for name, dtype in cameras.items()
    }
    features["observation.state"] = {"dtype": "float32", "shape": (2,), "names": None}
    features["action"] = {"dtype": "float32", "shape": (2,), "names": ["number", "half"]}
    dataset = LeRobotDataset.create("rlsys/numbered", fps=30, features=features, root=folder)
    if is_v3:
        dataset.meta.update_chunk_settings(video_files_size_in_mb=0.006)  # so that a second file is begun
    for episode, length in enumerate(LENGTHS):
        for step in range(length):
            value = number(episode, step)
            row = {
                f"observation.images.{name}": frame(number(episode, step, camera % 2), 80, 64)
                for camera, name in enumerate(cameras)
            }
            row |= {"action": np.float32([value, value / 2]), "observation.state": np.float32([-value, 0])}
            if is_v3:
                dataset.add_frame(row | {"task": TASKS[episode % 2]})
            else:
                dataset.add_frame(row, TASKS[episode % 2])
        dataset.save_episode()
    if is_v3:
        dataset.finalize()
    shutil.rmtree(folder / "images", ignore_errors=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
