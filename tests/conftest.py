import os

os.environ.update(HF_HUB_OFFLINE="1", GLOO_SOCKET_IFNAME="lo" if os.uname().sysname == "Linux" else "lo0")
# The tests compare with CPU arithmetic, and start more ranks than a machine has cards.
os.environ.update(CUDA_VISIBLE_DEVICES="", DS_ACCELERATOR="cpu")
os.environ["TORCHINDUCTOR_CACHE_DIR"] = os.path.abspath(f"{__file__}/../../.pytest_cache/compiled")  # noqa: PTH100
os.environ.pop("RAY_ADDRESS", None)
os.environ.pop("RAY_API_SERVER_ADDRESS", None)

import gc
from functools import cache
from pathlib import Path

import hypothesis
import pytest
import torch

import rlsys
from rlsys.cluster.connection import connect
from rlsys.cluster.local.embedded import embedded_ray
from rlsys.model import compiling
from tests import chats, drawing, nodes, seeing, tiny, worlds

torch.set_num_threads(1)  # tiny models, often beside actors
hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")

TASKS = Path(__file__).with_name("tasks.py")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """Tests of the shared Ray come last. It lasts until the end, and others would take it for one of their own."""
    items.sort(key=lambda item: "shared_ray" in item.fixturenames)


def pytest_collection_finish():
    """DeepSpeed collects garbage often, and would go through all that has been imported each time."""
    gc.freeze()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """A test without the marker cannot start Ray, and nor can its fixtures or the commands that it runs."""
    with pytest.MonkeyPatch.context() as patch:
        if not item.get_closest_marker("ray"):
            patch.setenv("RAY_TMPDIR", nodes.NO_RAY)
        return (yield)


@pytest.fixture(autouse=True)
def stock_linear(monkeypatch):
    """ZeRO-3 replaces this function for the whole process, with one that would slow all later tests by a fifth."""
    monkeypatch.setattr(torch.nn.functional, "linear", torch.nn.functional.linear)


@pytest.fixture
def traced(monkeypatch):
    """A model of any width compiles. Its graphs are captured whole, and then run by torch's plain operators."""
    compiling.compiled.cache_clear()
    torch.compiler.reset()
    monkeypatch.setattr(compiling, "MIN_WIDTH", 0)
    monkeypatch.setattr(torch, "compile", tiny.only_trace)
    yield
    compiling.compiled.cache_clear()


@pytest.fixture(scope="session")
def shared_ray():
    """One embedded Ray and its fork server. `connect(None)` and each job in this process then join it."""
    with embedded_ray():
        yield


@pytest.fixture(scope="module")
def shared_connection(shared_ray):
    """One connection to it, for all the jobs of a file."""
    with connect(None) as connection:
        yield connection


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """The folder of a tiny model, by architecture."""

    @cache
    def folder(architecture="llama", **changes):
        write = tiny.write_converted_model if architecture in tiny.CONVERTED else tiny.write_model
        return write(tmp_path_factory.mktemp(architecture), architecture, **changes)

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
        "cluster": {"reward": {"workers": 1}},
    }


@pytest.fixture
def configure(settings, tmp_path):
    """That job's config, with overrides."""

    def config(*overrides):
        given = [override.replace("TASKS", str(TASKS)) for override in overrides]
        return rlsys.load_config(settings, [f"run.dir={tmp_path / 'run'}", *given])

    return config


@pytest.fixture(scope="session")
def episodes(tmp_path_factory):
    return worlds.write_episodes(tmp_path_factory.mktemp("episodes"))


@pytest.fixture(scope="session")
def instructed(tmp_path_factory):
    """Overrides for a world model that already reads its instructions."""
    model, encoder = worlds.write_model(tmp_path_factory.mktemp("told")), worlds.write_t5(tmp_path_factory.mktemp("t5"))
    worlds.write_instruction_weights(model)
    shape = "instruction_layers: [0, 1], instruction_width: 8, instruction_heads: 2"
    return [f"model.path={model}", f"world={{instruction_encoder: {encoder}, {shape}}}"]


@pytest.fixture
def configure_world(world, episodes, tmp_path):
    """The config of a small job for a world model, with overrides."""
    layout = {"frame_codes": worlds.CODES, "context_codes": worlds.CODES, "action_bins": worlds.BINS}
    settings = {
        "run": {"dir": str(tmp_path / "run")},
        "model": {"path": str(world()), "kind": "world"},
        "world": {"codec": worlds.CODEC, "horizon": 4, "recent": 2, "cache": str(tmp_path / "cache"), **layout},
        "data": {"train": str(episodes), "eval": str(episodes), "prompts_per_step": 3},
        "rewards": [{"fn": "neg_mae"}],
        "rollout": {"proposer": "grouped_beam", "group_size": 4, "diversity_penalty": 2.0},
        "optimizer": {"lr": 0.01, "eps": 1e-3},
    }
    return lambda *overrides: rlsys.load_config(settings, overrides)


@pytest.fixture(scope="session")
def seeing_files(tmp_path_factory):
    """By architecture, a tiny vision-language model; and rows with images."""
    folder = cache(lambda architecture: seeing.write_model(tmp_path_factory.mktemp(architecture), architecture))
    return folder, seeing.write_rows(tmp_path_factory.mktemp("images"))


@pytest.fixture
def configure_seeing(configure, seeing_files):
    """Plain REINFORCE with no clipping of the gradient, and a reference."""
    folder, rows = seeing_files
    common = (f"data.train={rows}", "algorithm={name: reinforce, reference: {beta: 0.1}}", "optimizer.max_grad_norm=0")
    return lambda architecture, *overrides: configure(f"model.path={folder(architecture)}", *common, *overrides)


@pytest.fixture
def configure_drawing(configure, tmp_path):
    """For a tiny interleaved model whose images have 2 steps. The second prompt forces the begin token."""
    rows = tiny.write_rows(tmp_path / "draw.jsonl", [{"prompt": prompt} for prompt in ("ab", "c g", "d e f", "a")])

    def config(*overrides, architecture="llama", bits=3):
        folder = drawing.add_bits(tiny.write_model(tmp_path / f"{architecture}-{bits}", architecture), bits=bits)
        given = [f"model.path={folder}", f"data.train={rows}", f"rewards=[{{fn: '{drawing.__file__}:ink'}}]"]
        codec = f"interleaved={{codec: '{drawing.__file__}:codec', codec_args: {{bits: {bits}}}}}"
        return configure(*given, codec, "rollout.max_new_tokens=10", *overrides)

    return config


@pytest.fixture(scope="session")
def chat_model(tmp_path_factory):
    """The folder of a tiny model that reads any text, by the family of its chat template."""
    return cache(lambda family="qwen3": chats.write_model(tmp_path_factory.mktemp("chat"), family))


@pytest.fixture
def configure_chat(configure, chat_model, tmp_path):
    """The config of a job for such a model on these rows, graded by exact match, with overrides."""

    def config(rows, *overrides, family="qwen3"):
        file = tiny.write_rows(tmp_path / "chat.jsonl", rows if isinstance(rows, list) else [rows])
        given = (f"model.path={chat_model(family)}", f"data.train={file}", "rewards=[{fn: exact_match}]")
        return configure(*given, "rollout.max_new_tokens=200", *overrides)

    return config
