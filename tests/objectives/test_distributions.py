import math

import pytest
import torch

from rlsys import objectives as o
from tests import plain

FULL = ["jsd", "reverse_kl", "forward_kl"]


@pytest.mark.parametrize("divergence", FULL)
@pytest.mark.parametrize("shape", [(5, 1, 11), (3, 6, 2)])
def test_values_and_gradients_are_autograds(divergence, shape):
    torch.manual_seed(0)
    logits, reference = (3 * torch.randn(2, *shape, dtype=torch.float64)).requires_grad_()
    choices, mix = torch.randint(shape[2], shape[:2]), torch.randn(3, *shape[:2], dtype=torch.float64)
    scores = o.score_logits(logits, choices, reference_logits=reference, divergence=divergence, entropy=True)
    ours = torch.stack([scores.logprobs, scores.divergence, scores.entropy])
    log_p = logits.log_softmax(-1)
    full = plain.full_divergence(divergence, log_p, reference.log_softmax(-1))
    theirs = torch.stack([log_p.gather(-1, choices[..., None])[..., 0], full, -(log_p.exp() * log_p).sum(-1)])
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(torch.autograd.grad((x * mix).sum(), logits)[0] for x in (ours, theirs)))


@pytest.mark.parametrize("divergence", FULL)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ([0, -120, 1], [1, -120, 0]),
        ([0, -math.inf, 1], [1, -math.inf, 0]),
        ([0, -math.inf, 1], [0, 1, -math.inf]),
        ([100, 0, 0], [0, 100, 0]),
        ([3.0, 1.0, -2.0], [3.0, 1.0078125, -2.0]),
    ],
)
def test_extreme_logits_stay_finite(divergence, dtype, ours, theirs):
    logits, reference = (torch.tensor([[x]], dtype=dtype, requires_grad=True) for x in (ours, theirs))
    scores = o.score_logits(
        logits, torch.tensor([[0]]), reference_logits=reference, divergence=divergence, entropy=True
    )
    (scores.divergence + scores.entropy + scores.logprobs).backward()
    assert scores.divergence.dtype == torch.float32
    assert 0 <= scores.divergence.item() <= (math.log(2) + 1e-6 if divergence == "jsd" else 1e5)
    assert logits.grad.isfinite().all() and reference.grad is None


@pytest.mark.parametrize("divergence", FULL)
def test_equal_distributions_have_no_gradient_at_all(divergence):
    """AdamW would turn rounding noise into a step."""
    logits = torch.randn(4, 1, 999, generator=torch.Generator().manual_seed(0)).requires_grad_()
    scores = o.score_logits(logits, torch.zeros(4, 1), reference_logits=logits.clone(), divergence=divergence)
    scores.divergence.sum().backward()
    assert not scores.divergence.any() and not logits.grad.any()


@pytest.mark.parametrize("divergence", ["k1", "k2", "k3"])
@pytest.mark.parametrize("gap", [100.0, -100.0])
@pytest.mark.parametrize("weight", [1.0, 0.0])
def test_a_huge_log_ratio_is_harmless(divergence, gap, weight):
    logprobs, other = torch.tensor([[-101.0]], requires_grad=True), torch.tensor([[-101.0 + gap]])
    scores = o.StepScores(logprobs, o.sampled_divergence(logprobs, other, divergence))
    targets = o.StepTargets(torch.tensor([-1.0]), torch.tensor([weight]), other)
    loss = o.Objective(beta=0.1).policy_loss(scores, targets)
    loss.backward()
    assert loss.isfinite() and logprobs.grad.isfinite().all()


def test_k3_never_pushes_away_from_the_reference():
    logprobs = torch.tensor([-100.0, -5.0, 0.0, 0.0], requires_grad=True)
    o.sampled_divergence(logprobs, torch.tensor([0.0, 0.0, -5.0, -100.0])).sum().backward()
    assert (logprobs.grad[:2] <= 0).all() and (logprobs.grad[2:] > 0).all()
