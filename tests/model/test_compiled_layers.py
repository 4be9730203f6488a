"""Compiled layers beside plain transformers. tests/end_to_end/test_compiled.py has them through Inductor."""

import copy
import os
import subprocess
import sys

import pytest
import torch

from rlsys.model import compiling
from rlsys.model.compiled_layers import compilation
from rlsys.reference.worker import ReferenceWorker
from rlsys.rollout.worker import RolloutWorker
from tests import local, plain, tiny
from tests.kinds.test_vision_language import compare_with_whole_model
from tests.local import LocalJob, compare_with_plain

COMPILED = "with compiled kernels and layers"


@pytest.fixture
def jobs(monkeypatch, traced):
    """The jobs that `compare_with_plain` has made."""
    made = []
    monkeypatch.setattr(local, "LocalJob", lambda *arguments: made.append(LocalJob(*arguments)) or made[-1])
    return made


def assert_compiled(job):
    policies = (job.rollout.engine.policy, job.learner.policy, *([job.reference.policy] if job.reference else []))
    assert {compilation(policy) for policy in policies} == {COMPILED}


def graphs():
    return torch._dynamo.utils.counters["stats"]["unique_graphs"]


def test_a_job_makes_the_plain_update_on_a_few_graphs(jobs, configure, model):
    """With a prefix that is kept between passes, and layers that are computed again in the backward pass."""
    before = graphs()
    settings = f"model={{path: {model('qwen3')}, micro_batch_tokens: 6, activation_checkpointing: true}}"
    compare_with_plain(configure(settings, "algorithm.reference={beta: 0.5, payload: hidden}"))
    assert_compiled(*jobs)
    assert graphs() - before == 7  # two for each role, and the head's scores


def test_adapters(jobs, configure):
    job = LocalJob(config := configure("lora.rank=2", "algorithm.reference.beta=0"))
    assert_compiled(job)
    config.model.compile = False
    eager = LocalJob(config)
    for step in range(2):
        job.sync()
        groups = job.rollout.generate(tiny.requests(3, step))
        for each in (job, eager):
            assert each.train(groups, local.random_rewards(groups, step))[0]["policy/logprob_gap"] < 1e-5
        plain.assert_same_state(job.state(), eager.state())


def test_a_world_model_that_reads_instructions(jobs, configure_world, instructed):
    compare_with_plain(configure_world(*instructed, "algorithm.reference.beta=0"))
    assert_compiled(*jobs)


def test_positions_on_three_axes(traced, configure_seeing):
    assert_compiled(compare_with_whole_model(configure_seeing("qwen3_vl"), rows=slice(1))[0])


@pytest.mark.parametrize(
    ("architecture", "said"),
    [
        *((name, COMPILED) for name in ("gemma2", "gemma3_text", "gpt2", "phi")),
        ("gemma4_text", "uncompiled layers: they hand tensors to each other"),
        ("mixtral", "uncompiled layers: they route tokens to experts"),
        ("lfm2", "uncompiled layers: some are recurrent"),
        ("bloom", "uncompiled layers: it runs separate sequences"),
    ],
)
def test_each_architecture_decodes_as_transformers_does_and_says_how(traced, configure, model, architecture, said):
    worker = RolloutWorker(configure(f"model={{path: {model(architecture)}, kind: text}}", "rollout.max_new_tokens=12"))
    assert compilation(worker.engine.policy).endswith(said)
    plain.assert_scored_as(plain.load(model(architecture)), worker.generate(tiny.requests(3)))


def test_a_layer_that_torch_cannot_trace_stays_as_it_was(traced, configure, model, monkeypatch):
    from transformers.models.llama.modeling_llama import LlamaMLP

    stock = LlamaMLP.forward
    monkeypatch.setattr(LlamaMLP, "forward", lambda mlp, rows: stock(mlp, rows) if rows.any() else rows)
    worker = RolloutWorker(configure())
    assert "uncompiled layers: torch cannot compile them" in compilation(worker.engine.policy)
    plain.assert_scored_as(plain.load(model()), worker.generate(tiny.requests(3)))


def test_a_layer_that_attends_twice_stays_as_it_was(traced, configure, model, monkeypatch):
    from transformers.models.llama.modeling_llama import LlamaDecoderLayer

    stock = LlamaDecoderLayer.forward

    def forward(layer, hidden, **options):
        hidden = stock(layer, hidden, **options)
        return hidden + layer.second[0](hidden_states=hidden, **options)[0]

    def add_second_attention(layer, config, index, make=LlamaDecoderLayer.__init__):
        make(layer, config, index)
        layer.second = [copy.copy(layer.self_attn)]  # another module, on the same projections

    monkeypatch.setattr(LlamaDecoderLayer, "forward", forward)
    monkeypatch.setattr(LlamaDecoderLayer, "__init__", add_second_attention)
    worker = RolloutWorker(configure())
    assert "uncompiled layers: torch cannot compile them" in compilation(worker.engine.policy)
    plain.assert_scored_as(plain.load(model()), worker.generate(tiny.requests(3)))


def test_zero_3_compiles_no_layer(jobs, configure):
    compare_with_plain(configure("cluster.learner.zero_stage=3", "algorithm.reference.beta=0"))
    assert compilation(jobs[0].learner.policy).endswith("ZeRO-3 gathers their weights one by one")


def test_a_narrow_model_and_the_setting_compile_nothing(configure, monkeypatch):
    assert compilation(ReferenceWorker(configure()).policy).endswith("kernels: the model is narrower than 512")
    monkeypatch.setattr(compiling, "MIN_WIDTH", 0)
    assert compilation(ReferenceWorker(configure("model.compile=false")).policy).endswith("model.compile is false")


def test_a_missing_or_broken_compiler_is_named_and_the_cache_is_in_the_home(tmp_path):
    broken = tmp_path / "broken-g++"
    broken.write_text('#!/bin/sh\ncase "$*" in *.cpp*) echo "fatal error: Python.h"; exit 1;; esac\nexec g++ "$@"\n')
    broken.chmod(0o755)
    script = f"""
from torch._inductor import config
from rlsys.model.compiling import why_no_cpu_compiler
for compiler in ("{tmp_path}/absent", "{broken}"):
    config.cpp.cxx = (compiler,)
    print(why_no_cpu_compiler())
"""
    env = {name: value for name, value in os.environ.items() if name not in ("TORCHINDUCTOR_CACHE_DIR", "CXX")}
    done = subprocess.run(
        [sys.executable, "-c", script], env=env | {"XDG_CACHE_HOME": str(tmp_path)}, capture_output=True, text=True
    )
    missing, failing = done.stdout.splitlines()
    assert "there is no C++ compiler" in missing and "(fatal error: Python.h)" in failing
    assert list(tmp_path.glob("rlsys/compiled/*/*/*.cpp"))
