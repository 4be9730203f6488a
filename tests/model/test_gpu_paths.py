"""As much of the GPU's code as a CPU can run. tests/gpu has the real kernels."""

import numpy as np
import pytest
import torch
from torch.nn.attention import flex_attention

from rlsys.model import compiling
from rlsys.model.loading import load_policy
from rlsys.model.tree import fused_attention
from rlsys.model.tree.attention import LayerRule
from rlsys.model.tree.fused_attention import BLOCK, FusedTreeAttention
from tests import gpu_checks


@pytest.fixture(autouse=True)
def flex_attention_on_a_cpu(monkeypatch):
    monkeypatch.setattr(flex_attention, "_validate_device", lambda *_: None)


@pytest.mark.parametrize("architecture", ["llama", "gemma2", "gpt_oss"])
def test_fused_attention(traced, model, architecture):
    gpu_checks.fused_attention_is_the_plain_model(model(architecture))


@pytest.mark.parametrize("window", [None, 5, 300])
def test_the_kernel_skips_only_blocks_that_nobody_sees_and_masks_all_that_need_it(model, window):
    (micro,) = load_policy(gpu_checks.config_for(model())).pack(gpu_checks.branching((400, 3, 300)), 4096).micro_batches
    mask = FusedTreeAttention(micro.tree, torch.device("cpu")).mask(window)
    places = torch.arange(mask.seq_lengths[0])
    blocks = mask.mask_mod(0, 0, places[:, None], places).unflatten(1, (-1, BLOCK)).unflatten(0, (-1, BLOCK))
    listed = np.zeros((2, len(blocks), len(blocks)), bool)
    for kind, lists in enumerate(
        [(mask.kv_num_blocks, mask.kv_indices), (mask.full_kv_num_blocks, mask.full_kv_indices)]
    ):
        for row, (count, indices) in enumerate(zip(*(part[0, 0] for part in lists), strict=True)):
            listed[kind, row, indices[:count]] = True
    assert not (blocks.any((1, 3)).numpy() & ~listed.any(0)).any() and not listed.all(0).any()
    assert not (listed[1] & ~blocks.all((1, 3)).numpy()).any()
    assert listed.any(0).mean() < 0.4 and (listed[1].any() or window == 5)


@pytest.mark.parametrize(("size", "graphs"), [(96, 1), (256, 0)])
def test_one_kernel_serves_every_tree_unless_no_tile_fits(traced, monkeypatch, size, graphs):
    monkeypatch.setattr(fused_attention, "shared_memory", lambda _: 64 * 1024)  # of a T4
    torch.compiler.reset()
    before = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    gpu_checks.fused_attention_is_plain_attention("cpu", torch.float32, (size, 20), LayerRule(0.1, 50, None))
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] - before == graphs


def test_compiled_scores(traced):
    gpu_checks.compiled_scores_are_the_eager_ones("cpu", "jsd", shapes=[(7, 3, 20), (33, 3, 20)])


def test_the_head_through_inductor(monkeypatch):
    """Without entropy, as a default job has it."""
    gpu_checks.compiled_head_is_the_plain_loss("cpu", "jsd", False, monkeypatch)


def test_more_graphs_than_torch_allows_by_default(traced):
    def scaled(tensor, scale):
        return tensor * scale

    for scale in np.arange(torch._dynamo.config.recompile_limit + 1) + 0.5:
        assert compiling.compiled(scaled)(torch.ones(()), float(scale)) == scale
