"""Attention scores are never rounded to bf16, on the path of a CPU or of a GPU."""

import pytest
import torch

from rlsys.model.tree import attention
from rlsys.model.tree import blockwise_attention as tree_attention
from rlsys.rollout.engines.torch import cached_decoder, prefill
from tests.attending import TOLERANCE, decoding_error


@pytest.fixture
def gpu_products(monkeypatch):
    """Takes a GPU's branches. Returns the right operands of `bmm(out_dtype=)`, for which a CPU has no kernel."""
    operands = []

    def mixed_bmm(left, right, out_dtype):
        torch.bmm(left.to("meta"), right.to("meta"), out_dtype=out_dtype)  # torch's checks of shapes and types
        operands.append(right)
        return torch.bmm(left.to(out_dtype), right.to(out_dtype))

    monkeypatch.setattr(attention, "_has_mixed_bmm", lambda device: True)
    monkeypatch.setattr(attention.LayerRule, "has_cpu_kernel", lambda *_: False)
    for module in (cached_decoder, prefill, tree_attention):
        monkeypatch.setattr(module, "to_attention_dtype", lambda part: part)
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("bmm.dtype", mixed_bmm, "CPU")
        yield operands


@pytest.mark.parametrize("softcap", [None, 200.0])
def test_large_scores_on_a_cpu(tmp_path, monkeypatch, softcap):
    assert decoding_error(tmp_path, softcap, monkeypatch) < TOLERANCE


@pytest.mark.parametrize("softcap", [None, 200.0])
def test_large_scores_on_the_path_of_a_gpu(tmp_path, monkeypatch, gpu_products, softcap):
    assert decoding_error(tmp_path, softcap, monkeypatch) < TOLERANCE
    assert gpu_products[-1].dtype == torch.bfloat16  # no float32 copy of the keys is made


def test_capped_scores_have_a_gradient_on_the_path_of_a_gpu(gpu_products):
    generator = torch.Generator().manual_seed(0)
    rounded = [(6 * torch.randn(2, 2, 24, 16, generator=generator)).bfloat16().requires_grad_() for _ in range(3)]
    query, key, value = exact = [part.detach().double().requires_grad_() for part in rounded]
    attention.LayerRule(0.5, None, 200.0).attend(*rounded, torch.zeros(24, 24))[0].sum().backward()
    (((query @ key.mT / 400).tanh() * 200).softmax(-1) @ value).sum().backward()
    for part, expected in zip(rounded, exact, strict=True):
        assert (part.grad - expected.grad).norm() < 0.02 * expected.grad.norm()
