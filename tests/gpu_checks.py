"""Checks of what a GPU runs, on whichever device there is. They need only torch and transformers.

They go beyond those of `rlsys doctor`: through packing, on more shapes and rules, and within tighter bounds.
"""

from functools import partial

import numpy as np
import torch

from rlsys.config.schema import Config, ModelConfig, RolloutConfig
from rlsys.model.compiling import compiled_score_logits
from rlsys.model.head import CHUNK_ELEMENTS, Head
from rlsys.model.loading import load_policy
from rlsys.model.tree.fused_attention import FusedTreeAttention
from rlsys.model.tree.prefix_tree import PrefixTree
from rlsys.objectives import score_logits
from tests import plain, tiny


def config_for(folder, precision="fp32", **rollout):
    """Returns the config of a text job on the torch engine, with the model in `folder`."""
    model = ModelConfig(str(folder), "text", precision)
    return Config(model=model, rollout=RolloutConfig(engine="torch", **rollout))


def branching(prompt_lengths=(150, 3, 40), group_size=4):
    """Returns a group of random trajectories for each prompt. Together they span several blocks of the kernel."""
    rng = np.random.default_rng(0)
    random_tokens = partial(rng.integers, 3, len(tiny.TOKENS))
    prompts = [random_tokens(length) for length in prompt_lengths]
    return [tiny.completion(prompt, random_tokens(5 + 30 * index)) for prompt in prompts for index in range(group_size)]


def fused_attention_is_the_plain_model(folder, precision="fp32", tolerance=1e-3):
    """Checks the log-probabilities and all gradients of packed trajectories on FlexAttention."""
    policy = load_policy(config_for(folder, precision))
    stock = plain.load(folder)
    trajectories = branching()
    policy.uses_flex_attention = True
    packed = policy.pack(trajectories, 4096)
    (head,) = policy.heads(1.0).values()
    (micro,) = packed.micro_batches
    choices = packed.tables["text"].choices
    logprobs = head.logits(policy(micro.tree)[micro.nodes["text"]]).log_softmax(-1)
    ours = logprobs.gather(-1, choices[micro.rows["text"], :, None]).flatten()
    theirs = torch.cat([plain.forward(stock, trajectory)[1] for trajectory in trajectories])[micro.rows["text"].cpu()]
    assert policy.shares_prefixes
    assert (ours.cpu() - theirs).norm() < tolerance * theirs.norm() / 10
    ours.mean().backward()
    theirs.mean().backward()
    for (name, parameter), expected in zip(policy.model.named_parameters(), stock.parameters(), strict=True):
        assert (parameter.grad.cpu() - expected.grad).norm() < tolerance * expected.grad.norm() + 1e-6, name


def fused_attention_is_plain_attention(device, dtype, sizes, rule, *, gradients=True):
    """Checks a layer with 3 query heads to a key head, on trees of two sizes. `sizes` are a key's and a value's."""
    rng = np.random.default_rng(0)
    torch.manual_seed(0)
    for prompt_length in (100, 314):  # the second fills its last block
        prompt = rng.integers(1000, size=prompt_length)
        tree = PrefixTree.build([np.append(prompt, np.full(length, length)) for length in (30, 40)])
        shapes = [(6, sizes[0]), (2, sizes[0]), (2, sizes[1])]
        leaves = [torch.randn(len(tree), *shape).to(device, dtype).requires_grad_(gradients) for shape in shapes]
        pattern = FusedTreeAttention(tree, torch.device(device))
        with torch.set_grad_enabled(gradients):
            output = pattern.attend(None, *(leaf.transpose(0, 1) for leaf in leaves), rule)
        ours = torch.cat([output[path] for path in tree.paths]).double()
        expected = torch.cat([_plain_attention(*(leaf[path] for leaf in leaves), rule) for path in tree.paths])
        mix = torch.randn_like(expected)
        results = ([side, *(torch.autograd.grad(side, leaves, mix) if gradients else ())] for side in (ours, expected))
        for result, plain_result in zip(*results, strict=True):
            assert (result - plain_result).norm() < (0.03 if dtype == torch.bfloat16 else 1e-4) * plain_result.norm()


def _plain_attention(query, key, value, rule):
    """Returns causal attention on one sequence, in float64. Each tensor is [tokens, heads, size]."""
    key, value = (part.double().repeat_interleave(query.shape[1] // part.shape[1], 1) for part in (key, value))
    scores = torch.einsum("qhd,khd->hqk", query.double(), key) * rule.scale
    if rule.softcap is not None:
        scores = rule.softcap * (scores / rule.softcap).tanh()
    positions = torch.arange(len(query), device=query.device)
    distances = positions[:, None] - positions
    hidden = (distances < 0) | (distances >= (rule.window or len(query)))
    return torch.einsum("hqk,khd->qhd", scores.masked_fill(hidden, -torch.inf).softmax(-1), value)


def compiled_scores_are_the_eager_ones(device, divergence, entropy=True, shapes=((7, 1, 1000), (33, 1, 1000))):
    """Checks compiled and eager scores against plain formulas. With `divergence=None` there is no reference."""
    torch.manual_seed(0)
    for shape in shapes:
        logits, reference = (3 * torch.randn(shape, device=device) for _ in range(2))
        logits[..., 0] = reference[..., 0] = -torch.inf
        logits.requires_grad_()
        choices = torch.randint(1, shape[2], shape[:2], device=device)
        options = {"reference_logits": reference, "divergence": divergence} if divergence else {}
        expected = _plain_scores(logits[..., 1:], choices - 1, reference[..., 1:], divergence, entropy)
        mix = [torch.randn_like(part) for part in expected]
        expected += torch.autograd.grad(expected, logits, mix)
        for score in (score_logits, compiled_score_logits):
            parts = _parts(score(logits, choices, entropy=entropy, **options))
            parts += torch.autograd.grad(parts, logits, mix)
            torch.testing.assert_close(parts, expected, rtol=1e-4, atol=1e-5)


def compiled_head_is_the_plain_loss(device, divergence, entropy, monkeypatch):
    """Checks `Head.loss` on compiled scores, as the learner calls it: in chunks of 7 rows, and a last one of 5."""
    torch.manual_seed(0)
    monkeypatch.setitem(CHUNK_ELEMENTS, torch.device(device).type, 7 * 1000)
    hidden, weight = (torch.randn(rows, 8, device=device, requires_grad=True) for rows in (19, 1000))
    reference = torch.randn(19, 1, 1000, device=device)
    choices = torch.randint(1000, (19, 1), device=device)

    def chunk_loss(rows, logits):
        options = {"reference_logits": reference[rows], "divergence": divergence} if divergence else {}
        scores = compiled_score_logits(logits, choices[rows], entropy=entropy, **options)
        return sum(part.sum() for part in _parts(scores))

    ours = Head(weight, temperature=0.7).loss(hidden, chunk_loss)
    logits = (hidden @ weight.T / 0.7)[:, None]
    expected = sum(part.sum() for part in _plain_scores(logits, choices, reference, divergence, entropy))
    results = ([loss, *torch.autograd.grad(loss, (hidden, weight))] for loss in (ours, expected))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


def _parts(scores):
    return [part for part in vars(scores).values() if part is not None]


def _plain_scores(logits, choices, reference, divergence, entropy):
    """Returns what `_parts` gives, computed in float64."""
    log_p = logits.double().log_softmax(-1)
    parts = [log_p.gather(-1, choices[..., None])[..., 0]]
    if divergence:
        parts.append(plain.full_divergence(divergence, log_p, reference.double().log_softmax(-1)))
    if entropy:
        parts.append(-(log_p.exp() * log_p).sum(-1))
    return [part.float() for part in parts]
