import subprocess
import sys
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from rlsys import objectives as o

SURROGATES = [
    o.clipped,
    partial(o.clipped, clip_low=0.1, clip_high=0.3, dual_clip=1.5),
    partial(o.rec, clip_mode="ring", weight="advantage", regularizer="k2", regularizer_coef=0.1),
    partial(o.rec, clip_mode="two-side", weight="importance_sampling", regularizer="forward-kl", regularizer_coef=0.1),
]
batches = {
    "counts": st.lists(st.integers(0, 5), min_size=1, max_size=6),
    "factors": st.sampled_from([1, 4]),
    "seed": st.integers(0, 10_000),
}


def make_batch(counts, factors, seed, reduction="trajectory"):
    torch.manual_seed(seed)
    owners = torch.repeat_interleave(torch.tensor(counts))
    logits, reference, old, sampler = torch.randn(4, len(owners), factors, 3, dtype=torch.float64)
    choices = torch.randint(3, (len(owners), factors))
    old, sampler = (o.score_logits(logits + 0.4 * noise, choices).logprobs for noise in (old, sampler))
    weights = o.step_weights(torch.tensor(counts), reduction, max_steps=5)[owners]
    targets = o.StepTargets(torch.randn(len(counts), dtype=torch.float64)[owners], weights, old, sampler)
    return logits.requires_grad_(), reference, choices, targets, owners


@given(**batches, surrogate=st.sampled_from(SURROGATES), reduction=st.sampled_from(["trajectory", "token", "constant"]))
def test_order_splitting_and_padding_change_nothing(counts, factors, seed, surrogate, reduction):
    logits, reference, choices, targets, _ = make_batch(counts, factors, seed, reduction)
    objective = o.Objective(surrogate, beta=0.3, entropy_coef=0.1, importance_cap=1.2)

    def loss_of(rows, statistics, targets=targets):
        scores = o.score_logits(logits[rows], choices[rows], reference_logits=reference[rows], entropy=True)
        return objective.policy_loss(scores, targets.select(rows), statistics)

    whole_statistics, merged = o.Statistics(), o.Statistics()
    whole, pieces = loss_of(slice(None), whole_statistics), 0
    cuts = torch.randint(len(logits) + 1, (3,)).sort().values
    for rows in torch.randperm(len(logits)).tensor_split(cuts):
        pieces = pieces + loss_of(rows, own := o.Statistics())
        merged.merge(own.totals())
    # Padding is steps of weight 0, whatever they hold.
    padding = o.StepTargets(targets.advantages * 1e3, targets.weights * 0, targets.old_logprobs - 100, choices * 0.0)
    pieces = pieces + loss_of(slice(None), None, padding)
    torch.testing.assert_close(pieces, whole)
    torch.testing.assert_close(*(torch.autograd.grad(loss, logits)[0] for loss in (pieces, whole)))
    assert merged.summary() == pytest.approx(whole_statistics.summary())


@given(**batches, low=st.floats(0.01, 0.9), high=st.floats(0.01, 2))
def test_one_side_rec_with_importance_sampling_has_the_clipped_gradient(counts, factors, seed, low, high):
    logits, _, choices, targets, _ = make_batch(counts, factors, seed)
    rec = partial(o.rec, clip_mode="one-side", weight="importance_sampling", epsilon_low=low, epsilon_high=high)
    losses = [
        o.Objective(surrogate).policy_loss(o.score_logits(logits, choices), targets)
        for surrogate in (rec, partial(o.clipped, clip_low=low, clip_high=high))
    ]
    torch.testing.assert_close(*(torch.autograd.grad(loss, logits)[0] for loss in losses))


@given(**batches)
def test_gspo_has_the_gradient_of_one_ratio_a_trajectory(counts, factors, seed):
    logits, _, choices, targets, owners = make_batch(counts, factors, seed)
    scores = o.score_logits(logits, choices)
    gaps = (scores.logprobs - targets.old_logprobs).mean(-1)
    log_ratios = o.trajectory_means(gaps, owners, len(counts))[owners]
    with_ratios = o.StepTargets(targets.advantages, targets.weights, targets.old_logprobs, None, log_ratios)
    ours, theirs = o.Objective().policy_loss(scores, with_ratios), 0 * logits.sum()
    for owner in owners.unique():
        ratio, advantage = gaps[owners == owner].mean().exp(), targets.advantages[owners == owner][0]
        theirs = theirs - torch.min(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage) / len(counts)
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(loss, logits, retain_graph=True)[0] for loss in (ours, theirs)))


@pytest.mark.parametrize(("reduction", "expected"), [("token", 2.5), ("trajectory", 2.0), ("constant", 1.25)])
def test_denominators_are_the_whole_batchs(reduction, expected):
    weights = o.step_weights(torch.tensor([1, 3]), reduction, max_steps=4)
    total = 0
    for weight, losses in zip(weights, (torch.tensor([1.0]), torch.tensor([3.0, 3.0, 3.0])), strict=True):
        targets = o.StepTargets(-losses, weight.expand(len(losses)))
        total += o.Objective().policy_loss(o.StepScores(torch.zeros(len(losses), 1)), targets)
    assert total == pytest.approx(expected)


ONES, STEPS = torch.ones(2, 1), o.StepTargets(torch.ones(2), torch.ones(2))


@pytest.mark.parametrize(
    ("call", "named"),
    [
        (lambda: o.clipped(ONES, ONES, ONES, clip_low=1.0), "clip_low"),
        (lambda: o.clipped(ONES, ONES, ONES, clip_high=-0.1), "clip_high"),
        (lambda: o.clipped(ONES, ONES, ONES, dual_clip=1.0), "dual_clip"),
        (lambda: o.clipped(ONES, ONES, torch.ones(2)), "advantages"),
        (lambda: o.rec(ONES, ONES, ONES, clip_mode="both"), "clip_mode"),
        (lambda: o.rec(ONES, ONES, ONES, epsilon_low_prime=1.1), "epsilon_low_prime"),
        (lambda: o.rec(ONES, ONES, ONES, temp=0), "temp"),
        (lambda: o.Objective(beta=-1), "beta"),
        (lambda: o.Objective(beta=1).policy_loss(o.StepScores(ONES), STEPS), "divergence"),
        (lambda: o.Objective().policy_loss(o.StepScores(torch.ones(3, 1)), STEPS), "advantages"),
        (lambda: o.Objective(lambda *x: x[0].sum()).policy_loss(o.StepScores(ONES), STEPS), "surrogate"),
        (lambda: o.step_weights(torch.tensor([])), "at least one"),
        (lambda: o.step_weights(torch.tensor([1]), "constant"), "max_steps"),
        (lambda: o.score_logits(torch.ones(2, 1, 3), ONES, reference_logits=torch.ones(2, 1, 4)), "reference_logits"),
    ],
)
def test_bad_arguments_are_refused_by_name(call, named):
    with pytest.raises(ValueError, match=named):
        call()


def test_the_library_needs_torch_alone():
    code = "import sys, rlsys; rlsys.objectives.clipped; print({'ray', 'deepspeed', 'transformers'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
