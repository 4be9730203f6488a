"""A model that is wide enough for Inductor and for `auto` to take bf16, through Ray."""

import json

import pytest
import torch
from safetensors.torch import load_file

import rlsys
from rlsys.cluster.actors import Actor
from rlsys.cluster.roles import LEARNER, REFERENCE, ROLLOUT
from tests.end_to_end import read_log

pytestmark = [pytest.mark.ray, pytest.mark.usefixtures("shared_connection")]
MODEL_ROLES = (LEARNER, ROLLOUT, REFERENCE)


@pytest.fixture
def train(configure, model, tmp_path):
    """Trains a run of this name, and returns its weights and its notes."""
    folder = model("qwen3", spread=0.05, hidden_size=512)

    def run(name, *overrides):
        settings = (f"run.dir={tmp_path / name}", f"model.path={folder}", "rewards.0.fn=TASKS:noise")
        result = rlsys.train(configure(*settings, "algorithm.reference.beta=0.5", "optimizer.lr=0.001", *overrides))
        notes = [event["message"] for event in read_log(result.run_dir, "events") if event["event"] == "note"]
        return load_file(result.model_dir / "model.safetensors"), notes

    run.start = load_file(folder / "model.safetensors")
    return run


@pytest.fixture
def in_workers(monkeypatch):
    """Has each model worker of the jobs that follow call a function before it starts."""
    actors = {role: role.actor for role in MODEL_ROLES}

    def install(function):
        for role, actor in actors.items():

            class Prepared(actor):
                def enter(self, surroundings):
                    function()
                    return Actor.enter(self, surroundings)

            monkeypatch.setattr(role, "actor", Prepared)

    return install


def test_a_compiled_run_is_the_eager_one_and_resumes_exactly_on_a_cold_cache(train, in_workers, tmp_path):
    """The second cache is filled from step 3 on, where every pass has other sizes than in step 1."""

    def with_cache(name):
        def choose():
            import os

            os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(tmp_path / name)

        in_workers(choose)

    common = ("model.precision=fp32", "run={steps: 4, checkpoint_every: 2}")
    with_cache("first")
    unbroken, notes = train("unbroken", *common)
    assert sum(note.endswith("with compiled kernels and layers.") for note in notes) == 3
    with_cache("second")
    resumed, _ = train("resumed", *common, f"run={{from: {tmp_path / 'unbroken'}, from_step: 2}}")
    assert list(tmp_path.glob("second/*/*.so"))
    assert all(torch.equal(weight, resumed[name]) for name, weight in unbroken.items())

    eager, _ = train("eager", *common, "model.compile=false")
    assert all(row["policy/logprob_gap"] < 1e-4 for row in read_log(tmp_path / "unbroken"))
    for name, start in train.start.items():
        assert (unbroken[name] - eager[name]).norm() < 2e-3 * (eager[name] - start).norm(), name


def test_a_run_keeps_the_precision_that_it_began_in(train, in_workers, tmp_path):
    def on_cpu(*, bf16):
        def claim():
            import torch

            capabilities = dict(torch.cpu.get_capabilities(), avx512_bf16=bf16, amx_bf16=False)
            torch.cpu.get_capabilities = lambda: capabilities

        in_workers(claim)

    def precisions(name, steps, *overrides):
        notes = train(name, "model.compile=false", f"run.steps={steps}", *overrides)[1]
        return [note.partition(" computes in ")[2][:4] for note in notes if " computes in " in note][-3:], notes[-4:]

    on_cpu(bf16=True)
    assert precisions("run", 1)[0] == ["bf16"] * 3
    on_cpu(bf16=False)
    taken, notes = precisions("run", 2)
    assert taken == ["bf16"] * 3 and any("only emulates bf16" in note for note in notes)

    # Release 0.1 recorded none, and took float32 on every CPU. A fork goes on as its parent would.
    file = tmp_path / "run/run.json"
    record = json.loads(file.read_text())
    del record["precisions"]
    file.write_text(json.dumps(record))
    on_cpu(bf16=True)
    assert precisions("fork", 3, f"run.from={file.parent}")[0] == ["fp32"] * 3
