"""What an objective's gradient is on average, by enumerating all that a small policy can sample."""

from itertools import product

import pytest
import torch

from rlsys import objectives as o
from rlsys.learner.algorithm import Algorithm
from tests import plain

# What follows each first token, as (chance, reward, tokens). Right answers are short, and wrong ones long.
OUTCOMES = {
    "steady": [(0.6, 1.0, 4), (0.4, 0.0, 8)],
    "guess": [(0.5, 1.0, 1), (0.5, 0.0, 8)],
}


def gradient(value, leaf):
    return torch.autograd.grad(value, leaf, retain_graph=True)[0]


def expected_ascent(algorithm, logits, group_size):
    """The mean of minus the loss's gradient over every possible group. Only the first token depends on `logits`."""
    logprobs, total = logits.log_softmax(0), 0
    episodes = [(choice, *outcome) for choice, outcomes in enumerate(OUTCOMES.values()) for outcome in outcomes]
    for group in product(episodes, repeat=group_size):
        choices, chances, rewards, lengths = map(list, zip(*group, strict=True))
        chance = (logprobs[choices].exp().detach() * torch.tensor(chances, dtype=torch.float64)).prod()
        advantages, weights = algorithm.advantages(rewards, 0, 0), algorithm.step_weights(lengths)
        targets = o.StepTargets(*torch.tensor([advantages, weights], dtype=torch.float64))
        loss = algorithm.objective(exact_logprobs=True).policy_loss(o.StepScores(logprobs[choices, None]), targets)
        total = total - chance * gradient(loss, logits)
    return total


@pytest.mark.parametrize("group_size", [2, 3])
def test_rloo_follows_the_gradient_of_the_mean_reward_where_right_answers_are_short(configure, group_size):
    logits = torch.tensor([0.3, -0.2], dtype=torch.float64, requires_grad=True)
    mean_rewards = [sum(chance * reward for chance, reward, _ in outcomes) for outcomes in OUTCOMES.values()]
    true = gradient(logits.softmax(0) @ torch.tensor(mean_rewards, dtype=torch.float64), logits)
    settings = ["algorithm.name=rloo", "rollout.max_new_tokens=8"]
    torch.testing.assert_close(8 * expected_ascent(Algorithm(configure(*settings)), logits, group_size), true)
    by_trajectory = Algorithm(configure(*settings, "algorithm.reduction=trajectory"))
    assert expected_ascent(by_trajectory, logits, group_size)[0] < 0 < true[0]


def mean_k1_gradient(objective, logits, reference, old):
    """Over every step that the policy `old` can take, with no advantage. All are [factors, classes]."""
    factors, classes = logits.shape
    choices = torch.tensor(list(product(range(classes), repeat=factors)))
    logprobs, reference_logprobs, old_logprobs = (
        o.score_logits(each.expand(len(choices), -1, -1), choices).logprobs for each in (logits, reference, old)
    )
    chances = old_logprobs.detach().sum(-1).exp()
    scores = o.StepScores(logprobs, o.sampled_divergence(logprobs, reference_logprobs, "k1"))
    return gradient(objective.policy_loss(scores, o.StepTargets(0 * chances, chances, old_logprobs)), logits)


@pytest.mark.parametrize(("factors", "classes"), [(1, 5), (3, 2)])
def test_k1_has_the_gradient_of_the_reverse_kl(configure, factors, classes):
    torch.manual_seed(0)
    logits, reference, noise = torch.randn(3, factors, classes, dtype=torch.float64)
    logits.requires_grad_()
    true = gradient(0.3 * plain.kl(logits.log_softmax(-1), reference.log_softmax(-1)).mean(), logits)
    torch.testing.assert_close(mean_k1_gradient(o.Objective(beta=0.3), logits, reference, logits), true)
    for preset in ("grpo", "rec"):
        algorithm = Algorithm(configure(f"algorithm={{name: {preset}, reference: {{divergence: k1, beta: 0.3}}}}"))
        objective = algorithm.objective(exact_logprobs=True)
        torch.testing.assert_close(mean_k1_gradient(objective, logits, reference, logits), true)

    # In the advantage it is weighted by the ratio, so it is also right for an older policy's steps, inside the clip.
    objective = Algorithm(configure("algorithm.reference={divergence: k1, beta: 0.3}")).objective(exact_logprobs=True)
    torch.testing.assert_close(mean_k1_gradient(objective, logits, reference, logits + 0.03 * noise), true)
