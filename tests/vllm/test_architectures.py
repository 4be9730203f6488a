"""The manual's families. Their files, which vLLM reads, may hold other names and tensors than a policy's parameters."""

import numpy as np
import pytest
import torch

from rlsys import RunError
from rlsys.learner.export import export_model
from rlsys.model.loading import read_policy
from rlsys.rollout.engines.vllm import shard
from rlsys.rollout.worker import RolloutWorker
from rlsys.utils.tensors import to_array
from tests import plain, tiny
from tests.families import AS_TEXT, with_images
from tests.kinds.test_vision_language import compare_with_whole_model
from tests.vllm.conftest import VLLM


def gap(model, groups, quantile=1.0):
    """The largest between the sampler's log-probabilities and those of transformers' own forward pass."""
    trajectories = [trajectory for group in groups for trajectory in group.trajectories]
    sampled = np.concatenate([t.segments[0].steps["text"].logprobs[:, 0] for t in trajectories])
    expected = np.concatenate([plain.forward(model, t, 1.0)[1].detach() for t in trajectories])
    return np.quantile(np.abs(sampled - expected), quantile)


# Those with experts come first: vLLM makes their process group only for the first model of a process.
RUNNABLE = {one.text: one.vllm for one in sorted(AS_TEXT, key=lambda one: not one.has_experts)}


@pytest.mark.parametrize(
    ("architecture", "lora"),
    [
        *((architecture, "{rank: 0}") for architecture in RUNNABLE),
        ("qwen3_5", "{rank: 8}"),
        ("qwen3_moe", "{rank: 8, experts: true}"),
    ],
)
def test_an_export_loads_and_has_the_log_probabilities_of_transformers_after_each_sync(
    configure, model, tmp_path, architecture, lora
):
    folder, precision = tmp_path / "export", RUNNABLE[architecture]
    export_model(configure(f"model={{path: {model(architecture)}, kind: text}}"), None, folder)
    folder = folder if lora == "{rank: 0}" else model(architecture)
    config = configure(f"model={{path: {folder}, kind: text, precision: {precision}}}", f"lora={lora}", *VLLM)
    tolerance, quantile = {"fp32": (1e-3, 1.0), "bf16": (0.06, 0.8)}[
        precision
    ]  # bf16 may send a token to other experts
    worker, policy = RolloutWorker(config), read_policy(config, torch.float32)
    groups = worker.generate(tiny.requests(2))
    assert gap(policy.model, groups, quantile) < tolerance
    for version in (1, 2):
        trained = policy.trained_parameters()
        for parameter in trained.values():
            parameter.data += 0.03 * torch.randn_like(parameter)
        assert gap(policy.model, groups, quantile) > 0.15
        worker.load(version, [{name: to_array(parameter.detach())} for name, parameter in trained.items()])
        groups = worker.generate(tiny.requests(2))
        assert gap(policy.model, groups, quantile) < tolerance


@pytest.mark.parametrize("architecture", with_images(torchvision=True))
def test_gemma_4_shares_prefixes_with_images(configure_seeing, architecture):
    """On the torch engine. It is here because its processor needs torchvision, which only this environment has."""
    job, _ = compare_with_whole_model(configure_seeing(architecture, "model.micro_batch_tokens=50"))
    assert job.rollout.engine.policy.separate_because is None


def test_weights_that_a_model_writes_past_vllms_reload_are_noticed(configure, model, monkeypatch):
    """As those of gpt-oss would be, if they were sent as its files have them."""
    config = configure(f"model.path={model('gpt_oss')}", *VLLM)
    worker, policy = RolloutWorker(config), read_policy(config, torch.float32)
    monkeypatch.setattr(shard, "_for_gpt_oss", lambda tensors, sinks: tensors)
    with pytest.raises(RunError, match="got no new value"):
        worker.load(1, [{name: to_array(parameter) for name, parameter in policy.trained_parameters().items()}])
