"""The C++ kernels of decoding, against torch in float64."""

import numpy as np
import pytest
import torch
from torch import nn

from rlsys.model import packed_linears
from rlsys.model.packed_linears import pack_linears
from rlsys.model.tree.attention import LayerRule
from rlsys.rollout.engines.torch.slot_attention import SlotAttention


@pytest.fixture(params=[1, 3], ids=["one thread", "three threads"])
def threads(request):
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(before)


def packed(inputs, outputs, *, bias=False, compiles=True):
    torch.manual_seed(0)
    pack_linears(layer := nn.Linear(inputs, outputs, bias).requires_grad_(False), compiles=compiles)
    return layer


@pytest.mark.parametrize("compiles", [True, False])
@pytest.mark.parametrize(("inputs", "outputs", "bias"), [(1, 1, True), (37, 50, True), (64, 96, False)])
def test_a_packed_layer_multiplies_any_number_of_rows(threads, compiles, inputs, outputs, bias):
    layer = packed(inputs, outputs, bias=bias, compiles=compiles)
    for count in [*range(1, 27), packed_linears._MOST_ROWS, packed_linears._MOST_ROWS + 1]:
        rows = torch.randn(1, inputs, count).mT
        expected = rows.double() @ layer.weight.double().T + (layer.bias.double() if bias else 0)
        torch.testing.assert_close(layer(rows), expected.float(), atol=1e-5, rtol=1e-5)


def test_a_rows_product_does_not_depend_on_the_other_rows(threads):
    layer, rows = packed(300, 80), torch.randn(23, 300)
    assert torch.equal(layer(rows), torch.stack([layer(row) for row in rows]))


def test_packing_again_takes_up_new_weights():
    layer, rows = packed(8, 16), torch.randn(3, 8)
    before = layer(rows)
    layer.weight.mul_(2)
    pack_linears(layer, compiles=True)
    assert torch.equal(layer(rows), 2 * before)


@pytest.mark.parametrize("rows", [torch.ones(4, 6), torch.ones(3, 8).double()], ids=["width", "type"])
def test_rows_that_do_not_fit_never_reach_the_kernel(rows):
    with pytest.raises(RuntimeError):
        packed(8, 16)(rows)


@pytest.mark.parametrize("window", [None, 1, 21])
@pytest.mark.parametrize(("key_heads", "heads_each", "size"), [(1, 1, 16), (3, 2, 16), (2, 3, 48)])
def test_attention_to_slots_is_plain_attention(threads, window, key_heads, heads_each, size):
    """Some rows share a prefix, and every slot that a row does not see holds NaN."""
    rng = np.random.default_rng(0)
    torch.manual_seed(0)
    lengths = np.array([1, 2, 7, 8, 9, 15, 16, 17, 33, 64, 70, 70, 69, 41, 70, 3, 50, 31, 32])
    slots = 1 + rng.permutation(len(lengths) * 70).reshape(-1, 70)
    slots[9:15, :40] = slots[9, :40]
    seen = [row[max(0, length - (window or length)) : length] for row, length in zip(slots, lengths, strict=True)]
    pools = [torch.full((slots.size + 1, key_heads, size), torch.nan) for _ in range(2)]
    for pool in pools:
        pool[np.concatenate(seen)] = torch.randn(pool.shape)[np.concatenate(seen)]
    query, rule = 30 * torch.randn(key_heads * heads_each, len(lengths), size), LayerRule(0.3, window, None)
    assert rule.fits_our_kernels(query, pools[1])
    ours = SlotAttention(slots, lengths).attend(query, pools, rule)
    for row, row_slots in enumerate(seen):
        key, value = (pool[row_slots].transpose(0, 1).double() for pool in pools)
        expected = nn.functional.scaled_dot_product_attention(
            query[:, row, None].double(), key, value, scale=rule.scale, enable_gqa=True
        )
        torch.testing.assert_close(ours[row], expected[:, 0].float(), atol=1e-4, rtol=1e-4)
