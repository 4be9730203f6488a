"""`rlsys check --gpus`, on folders that hold only a config.json."""

import re

import pytest

import rlsys
from rlsys import InputError
from rlsys.cli import main
from rlsys.model.loading import empty_policy
from rlsys.sizing.colocation import choose_resident
from rlsys.sizing.hardware import GB, Hardware
from rlsys.sizing.layout import Layout
from rlsys.sizing.memory import Memory
from rlsys.sizing.report import workload_of
from tests import sizes


def job_for(tmp_path, name, *overrides):
    settings = {"data": {"train": "none.jsonl", "max_prompt_tokens": 1024}, "rewards": [{"fn": "exact_match"}]}
    return rlsys.load_config(settings, [f"model.path={sizes.write_config(tmp_path, name)}", *overrides])


@pytest.mark.parametrize("name", sizes.MODELS)
def test_it_counts_the_parameters_that_the_makers_do(tmp_path, name):
    shape = workload_of(job_for(tmp_path, name)).policy
    assert round(shape.parameters / 1e9, 1) == sizes.MODELS[name][2]
    if shape.routes:  # they count the embeddings too
        assert (shape.active + shape.classes * shape.width) / 1e9 == pytest.approx(3.3, abs=0.06)
        assert shape.mlp_width == pytest.approx(8 * 768, rel=0.01)


@pytest.mark.parametrize("lora", ["{rank: 4, experts: true}", "{rank: 2, targets: [q_proj, o_proj], experts: false}"])
@pytest.mark.parametrize("architecture", ["llama", "qwen3_moe"])
def test_it_counts_the_adapters_that_peft_makes(configure, model, architecture, lora):
    config = configure(f"model.path={model(architecture)}", f"lora={lora}")
    assert workload_of(config).trained == sum(own.numel() for own in empty_policy(config).trained_parameters().values())


@pytest.mark.parametrize(("file", "gpus"), sizes.RECIPES.items())
def test_the_shipped_configs_fit(tmp_path, capsys, file, gpus):
    name, _ = sizes.recipe(tmp_path, file)
    assert main(["check", str(sizes.ROOT / "configs" / file), "--gpus", gpus, f"model.path={tmp_path / name}"]) == 0
    printed = capsys.readouterr().out
    assert printed.endswith("It fits.\n") and re.search(rf"GPUs in use +{gpus.partition('x')[0]} of", printed)
    assert {file.name for file in (sizes.ROOT / "configs").iterdir()} == sizes.RECIPES.keys()


@pytest.mark.parametrize(
    ("name", "gpus", "costly"),
    [
        ("Qwen/Qwen3-8B", "8x80", None),
        ("meta-llama/Llama-3.3-70B-Instruct", "32x80", None),
        ("Qwen/Qwen3-32B", "8x80", "cluster.learner.offload=optimizer"),
        ("Qwen/Qwen3-32B", "8x40", "lora.rank=32"),
    ],
)
def test_what_it_says_to_change_makes_the_job_fit(tmp_path, name, gpus, costly):
    with pytest.raises(InputError, match="learner needs") as refusal:
        rlsys.check(job_for(tmp_path, name), gpus=gpus, host_gb=1024 if gpus != "8x40" else 512)
    changes = str(refusal.value).partition("It fits with: ")[2].split()
    assert [change for change in changes if "offload" in change or "lora" in change] == [costly] * bool(costly)
    rlsys.check(job_for(tmp_path, name, *changes), gpus=gpus)


def test_what_cannot_fit_is_said_to(tmp_path):
    with pytest.raises(InputError, match="are not enough"):
        rlsys.check(job_for(tmp_path, "meta-llama/Llama-3.3-70B-Instruct"), gpus="1x80")
    config = sizes.recipe(tmp_path, "gsm8k-70b.yaml")[1]
    with pytest.raises(InputError, match=r"a node needs \d+ GB of main memory"):
        rlsys.check(config, gpus="32x80", host_gb=256)
    with pytest.raises(InputError, match=r"32 ranks need a GPU each"):
        rlsys.check(config, gpus="8x80")


def test_hardware_is_read_as_people_write_it():
    assert {Hardware.parse(text) for text in ("8x80", "8X80", "8 x 80 GB", "8\u00d780g")} == {Hardware(8, 80 * GB)}
    for text in ("8", "8xH100", "0x80", "8x0", "-8x80", "99999x80", ""):
        with pytest.raises(InputError, match="as in 8x80"):
            Hardware.parse(text)


@pytest.mark.parametrize(("gpu", "staying"), [(40, []), (70, ["learner"]), (100, ["learner", "reference"])])
def test_a_role_stays_on_the_gpu_only_where_every_other_keeps_its_room(configure, gpu, staying):
    held_and_working = {"learner": (20, 15), "rollout": (16, 10), "reference": (16, 2)}
    memories = {role: Memory(held * GB, working * GB) for role, (held, working) in held_and_working.items()}
    assert choose_resident(configure(), memories, gpu * GB) == staying
    assert choose_resident(configure("cluster.resident=[reference]"), memories, gpu * GB) == ["reference"]


def test_at_8b_only_the_engine_moves(tmp_path):
    layout = Layout(workload_of(sizes.recipe(tmp_path, "gsm8k-8-gpus.yaml")[1]), Hardware(8, 80 * GB))
    assert layout.resident == ["learner"] and layout.moved_bytes == 2 * 2 * layout.job.policy.parameters


def test_the_manuals_tables_are_the_planners():
    assert sizes.PAGE.read_text() == sizes.page(), "run `make docs`"
