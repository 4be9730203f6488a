"""The CUDA kernels and the torch engine. These need only torch and transformers, and fail without a GPU."""

import pytest
import torch

from rlsys.rollout.worker import RolloutWorker
from tests import gpu_checks, plain, tiny


@pytest.fixture(autouse=True)
def gpu(device):
    assert device == "cuda", "tests/model/test_gpu_paths.py has what a CPU can run of these"


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-3), ("bf16", 0.15)])
@pytest.mark.parametrize("architecture", ["llama", "qwen3", "gemma2", "mistral"])
def test_fused_attention(tmp_path, architecture, precision, tolerance):
    gpu_checks.fused_attention_is_the_plain_model(tiny.write_model(tmp_path, architecture), precision, tolerance)


@pytest.mark.parametrize("divergence", ["jsd", "reverse_kl", "forward_kl"])
def test_compiled_scores(divergence):
    gpu_checks.compiled_scores_are_the_eager_ones("cuda", divergence)


@pytest.mark.parametrize(("divergence", "entropy"), [("jsd", False), (None, True)])
def test_compiled_head(monkeypatch, divergence, entropy):
    gpu_checks.compiled_head_is_the_plain_loss("cuda", divergence, entropy, monkeypatch)


@pytest.mark.parametrize("architecture", ["gpt_oss", "qwen3_5"])
def test_fused_attention_with_sinks_and_beside_recurrent_layers(tmp_path, architecture):
    gpu_checks.fused_attention_is_the_plain_model(tiny.write_converted_model(tmp_path, architecture))


@pytest.mark.parametrize("architecture", tiny.FAMILIES)
def test_decoding(tmp_path, architecture):
    folder = tiny.write_converted_model(tmp_path, architecture)
    worker = RolloutWorker(gpu_checks.config_for(folder, group_size=4, max_new_tokens=20, max_sequences=8))
    plain.assert_scored_as(plain.load(folder), worker.generate(tiny.requests(4)), tolerance=1e-3)


def test_an_offloaded_worker_frees_the_gpu(tmp_path):
    worker = RolloutWorker(gpu_checks.config_for(tiny.write_model(tmp_path, intermediate_size=1 << 16)))
    before = worker.generate(tiny.requests(1))
    held = torch.cuda.memory_allocated()
    worker.sleep()
    freed = held - torch.cuda.memory_allocated()
    assert freed >= 4 * sum(parameter.numel() for parameter in worker.engine.policy.parameters())
    worker.wake()
    assert worker.generate(tiny.requests(1))[0].trajectories[0].ids() == before[0].trajectories[0].ids()
