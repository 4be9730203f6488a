import os

os.environ.update(HF_HUB_OFFLINE="1", GLOO_SOCKET_IFNAME="lo" if os.uname().sysname == "Linux" else "lo0")
# The tests compare with CPU arithmetic, and start more ranks than a machine has cards.
os.environ.update(CUDA_VISIBLE_DEVICES="", DS_ACCELERATOR="cpu")
os.environ.pop("RAY_ADDRESS", None)

from functools import cache
from pathlib import Path

import hypothesis
import pytest
import torch

import rlsys
from tests import tiny, worlds

torch.set_num_threads(1)  # tiny models, often beside actors
hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")

TASKS = Path(__file__).with_name("tasks.py")


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """The folder of a tiny model, by architecture."""

    @cache
    def folder(architecture="llama", **changes):
        return tiny.write_model(tmp_path_factory.mktemp(architecture), architecture, **changes)

    return folder


@pytest.fixture(scope="session")
def world(tmp_path_factory):
    """The folder of a tiny world model, by architecture."""
    return cache(lambda architecture="llama": worlds.write_model(tmp_path_factory.mktemp("world"), architecture))


@pytest.fixture(scope="session")
def settings(model, tmp_path_factory):
    """A small job, without its run folder."""
    data = tmp_path_factory.mktemp("data")
    return {
        "model": {"path": str(model())},
        "data": {"train": tiny.write_rows(data / "train.jsonl", tiny.task_rows()), "prompts_per_step": 4},
        "rewards": [{"fn": f"{TASKS}:echo"}],
        "rollout": {"group_size": 4, "max_new_tokens": 6},
        # A wide epsilon, or AdamW would blow the rounding noise of a zero gradient up to a full step.
        "optimizer": {"lr": 0.01, "eps": 1e-3},
    }


@pytest.fixture
def configure(settings, tmp_path):
    """That job's config, with overrides."""

    def config(*overrides):
        given = [override.replace("TASKS", str(TASKS)) for override in overrides]
        return rlsys.load_config(settings, [f"run.dir={tmp_path / 'run'}", *given])

    return config
