"""The C++ kernels, against torch in float64."""

import numpy as np
import pytest
import torch
from torch import nn

from rlsys.model import packed_linears
from rlsys.model.packed_linears import pack_linears
from rlsys.model.tree.attention import LayerRule, TwoWayImages
from rlsys.model.tree.cpu_attention import CpuTreeAttention
from rlsys.model.tree.prefix_tree import PrefixTree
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


def branching_tree():
    """Prefixes of several tiles of keys, a root that is a leaf, branches within branches, and images (below 0)."""
    rng = np.random.default_rng(0)
    sequences = [np.array([5])]
    for length in (3, 48, 130):
        prompt = rng.integers(100, 999, length)
        prompt[length // 3 : 2 * length // 3] *= -1
        sequences += [np.append(prompt, rng.integers(2, size=size)) for size in (0, 1, 7, 31, 32, 33, 70)]
    return PrefixTree.build(sequences)


def tree_inputs(tree, key_heads, heads_each, size, dtype=torch.float32):
    """Query, key and value as a model lays them out, and a gradient for the output."""
    torch.manual_seed(0)
    query, grad = torch.randn(2, len(tree), key_heads * heads_each, size).to(dtype)
    key, value = torch.randn(2, len(tree), key_heads, size).to(dtype)
    return [part.transpose(0, 1).requires_grad_() for part in (8 * query, key, value)], grad


def attend_each_sequence(tree, query, key, value, rule, two_way):
    """Plain attention over each sequence alone, in float64."""
    output = torch.zeros(len(tree), len(query), query.shape[-1], dtype=torch.float64)
    for path in tree.paths:
        ahead = np.arange(len(path)) - np.arange(len(path))[:, None]
        is_image = (tree.tokens[path] < 0) & two_way
        mask = ((ahead <= 0) | (is_image & is_image[:, None])) & (-ahead < (rule.window or len(path)))
        inputs = (part[:, path].double() for part in (query, key, value))
        options = {"attn_mask": torch.from_numpy(mask), "scale": rule.scale, "enable_gqa": True}
        output[path] = nn.functional.scaled_dot_product_attention(*inputs, **options).transpose(0, 1)
    return output


def assert_tree_attention_is_plain(heads, rule, *, first=0, two_way=False, dtype=torch.float32, tolerance=2e-5):
    tree = branching_tree()
    nodes = np.arange(first, len(tree))
    (query, key, value), grad = tree_inputs(tree, *heads, dtype)
    attention = CpuTreeAttention(tree, query.device, nodes, TwoWayImages(two_way, two_way))
    ours = attention.attend(None, query[:, nodes], key, value, rule)
    assert ours.grad_fn.name() == "_KernelsBackward" and ours.dtype == dtype
    expected = attend_each_sequence(tree, query, key, value, rule, two_way)[nodes].to(dtype)
    results = ((output, *torch.autograd.grad(output, (query, key, value), grad[nodes])) for output in (ours, expected))
    for one, other in zip(*results, strict=True):
        torch.testing.assert_close(one, other, atol=tolerance * other.abs().max().item(), rtol=0)


@pytest.mark.parametrize("window", [None, 2, 53])
@pytest.mark.parametrize("heads", [(1, 1, 16), (3, 2, 16), (2, 3, 32)], ids=str)
def test_attention_on_a_tree_is_plain_attention(threads, window, heads):
    assert_tree_attention_is_plain(heads, LayerRule(0.3, window, None))


@pytest.mark.parametrize("first", [100, len(branching_tree()) - 64, len(branching_tree()) - 1])
def test_attention_of_the_last_nodes_of_a_tree(first):
    assert_tree_attention_is_plain((2, 2, 16), LayerRule(0.3, None, None), first=first)


@pytest.mark.parametrize("window", [None, 20])
def test_attention_on_a_tree_with_two_way_images(window):
    assert_tree_attention_is_plain((2, 2, 16), LayerRule(0.3, window, None), two_way=True)


def test_attention_on_a_tree_in_bf16():
    assert_tree_attention_is_plain((2, 2, 16), LayerRule(0.3, None, None), dtype=torch.bfloat16, tolerance=2e-2)


def test_attention_on_a_tree_does_not_depend_on_the_threads(threads):
    tree = branching_tree()
    inputs, grad = tree_inputs(tree, 2, 2, 16)

    def attend():
        output = CpuTreeAttention(tree, grad.device).attend(None, *inputs, LayerRule(0.3, None, None))
        return output, *torch.autograd.grad(output, inputs, grad)

    first = attend()
    torch.set_num_threads(5)
    assert all(map(torch.equal, first, attend()))


def test_a_query_that_is_not_finite_shows_in_the_output():
    tree = branching_tree()
    (query, key, value), _ = tree_inputs(tree, 1, 1, 16)
    query = query.index_fill(1, torch.tensor(40), torch.nan)
    output = CpuTreeAttention(tree, query.device).attend(None, query, key, value, LayerRule(0.3, None, None))
    assert output.isnan().any(-1)[:, 0].nonzero().tolist() == [[40]]
