"""Products through oneDNN, against torch's own in float64."""

import math
from itertools import product

import pytest
import torch

from rlsys.model import products
from rlsys.model.compiling import compiled, vary

ROWS = {
    "plain": lambda: torch.randn(7, 12),
    "one": lambda: torch.randn(12),
    "batched": lambda: torch.randn(2, 5, 12),
    "transposed": lambda: torch.randn(12, 7).T,
    "strided": lambda: torch.randn(14, 30)[::2, 3:27:2],
    "repeated": lambda: torch.randn(1, 12).expand(7, -1),
}


@pytest.mark.parametrize("layout", ROWS)
@pytest.mark.parametrize("wanted", [flags for flags in product([True, False], repeat=3) if any(flags)], ids=str)
def test_values_and_gradients_in_any_layout(monkeypatch, layout, wanted):
    monkeypatch.setattr(products, "MIN_MULTIPLICATIONS", 1)
    torch.manual_seed(0)
    inputs = ROWS[layout](), torch.randn(11, 12)[:9], torch.randn(9)
    ours = [x.requires_grad_(flag) for x, flag in zip(inputs, wanted, strict=True)]
    exact = [x.detach().double().requires_grad_(x.requires_grad) for x in ours]
    result, expected = products.linear(*ours), torch.nn.functional.linear(*exact)
    assert result.grad_fn.name() == "_LinearBackward"
    grad = torch.randn(result.shape)
    result.backward(grad), expected.backward(grad.double())
    torch.testing.assert_close(
        [result, *(x.grad for x in ours)], [expected, *(x.grad for x in exact)], check_dtype=False, atol=1e-5, rtol=1e-5
    )


def test_values_and_gradients_through_inductor(monkeypatch):
    monkeypatch.setattr(products, "MIN_MULTIPLICATIONS", 1)
    torch.manual_seed(0)
    for count in (7, 1):
        rows, weight = (torch.randn(shape, requires_grad=True) for shape in ((1, count, 12), (9, 12)))
        with torch.profiler.profile() as profile:
            result = compiled(products.linear)(vary(rows, 1), weight)
        assert "rlsys::onednn_product" in {event.name for event in profile.events()}
        grad = torch.randn(result.shape)
        ours, expected = ((y, *torch.autograd.grad(y, (rows, weight), grad)) for y in (result, rows @ weight.T))
        torch.testing.assert_close(ours, expected)


@pytest.mark.parametrize("layout", ROWS)
def test_a_wide_product_in_slabs(monkeypatch, layout):
    monkeypatch.setattr(products, "WIDE_OUTPUTS", 9)
    monkeypatch.setattr(products, "SLAB_OUTPUTS", 4)
    torch.manual_seed(0)
    inputs = ROWS[layout](), torch.randn(9, 12), torch.randn(9)
    with torch.profiler.profile() as profile:
        result = products.linear(*inputs)
    assert sum(event.name == "aten::linear" for event in profile.events()) == 3
    torch.testing.assert_close(result, torch.nn.functional.linear(*inputs))


@pytest.mark.parametrize(("dtype", "least"), [(torch.float32, 1), (torch.float32, math.inf), (torch.bfloat16, 1)])
def test_a_product_is_added_to_a_float32_total(monkeypatch, dtype, least):
    monkeypatch.setattr(products, "MIN_MULTIPLICATIONS", least)
    monkeypatch.setitem(products._SLAB_ELEMENTS, "cpu", 20)
    torch.manual_seed(0)
    total = 1000 + torch.rand(9, 5)
    left, right = (torch.randint(-3, 4, shape).to(dtype) for shape in ((7, 9), (7, 5)))
    expected = total + left.T.float() @ right.float()
    products.add_product(total, left.T, right)
    torch.testing.assert_close(total, expected)
