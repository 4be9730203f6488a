"""Checks of what a GPU runs, on whichever device there is. They need only torch and transformers."""

import numpy as np
import torch

from rlsys.config.schema import Config, ModelConfig, RolloutConfig
from rlsys.objectives import score_logits
from rlsys.policies.compiling import compiled
from rlsys.policies.loading import load_policy
from rlsys.rollout import text
from rlsys.rollout.worker import RolloutWorker
from tests import plain, tiny


def config_for(folder, precision="fp32", **rollout):
    model = ModelConfig(str(folder), "text", precision)
    return Config(model=model, rollout=RolloutConfig(engine="torch", **rollout))


def branching(prompts=(150, 3, 40), each=4):
    """Trajectories over several blocks of the kernel."""
    rng = np.random.default_rng(0)
    starts = [rng.integers(3, len(tiny.TOKENS), length) for length in prompts]
    return [tiny.completion(p, rng.integers(3, len(tiny.TOKENS), 5 + 30 * n)) for p in starts for n in range(each)]


def fused_attention_is_the_plain_model(folder, precision="fp32", tolerance=1e-3):
    policy, stock, trajectories = load_policy(config_for(folder, precision)), plain.load(folder), branching()
    policy.compiles = True
    packed, (head,) = policy.pack(trajectories, 4096), policy.heads(1.0).values()
    (micro,), choices = packed.micro_batches, packed.tables["text"].choices
    logprobs = head.logits(policy(micro.tree)[micro.nodes["text"]]).log_softmax(-1)
    ours = logprobs.gather(-1, choices[micro.rows["text"], :, None]).flatten()
    theirs = torch.cat([plain.forward(stock, t)[1] for t in trajectories])[micro.rows["text"].cpu()]
    assert policy.shares_prefixes and (ours.cpu() - theirs).norm() < tolerance * theirs.norm() / 10
    ours.mean().backward()
    theirs.mean().backward()
    for (name, own), expected in zip(policy.model.named_parameters(), stock.parameters(), strict=True):
        assert (own.grad.cpu() - expected.grad).norm() < tolerance * expected.grad.norm() + 1e-6, name


def compiled_scores_are_the_eager_ones(device, divergence):
    torch.manual_seed(0)
    for rows in (7, 33):
        logits, reference = (3 * torch.randn(rows, 1, 1000, device=device) for _ in range(2))
        choices, results = torch.randint(1000, (rows, 1), device=device), []
        for score in (score_logits, compiled(score_logits)):
            own = logits.clone().requires_grad_()
            scores = score(own, choices, reference_logits=reference, divergence=divergence, entropy=True)
            parts = [part for part in vars(scores).values() if part is not None]
            results.append([*parts, *torch.autograd.grad(sum(part.sum() for part in parts), own)])
        torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)


def sampling_ahead_of_the_host_changes_nothing(folder, monkeypatch):
    settings = {"group_size": 16, "max_new_tokens": 40, "min_new_tokens": 2, "temperature": 3.0, "top_k": 12}
    worker, made = RolloutWorker(config_for(folder, **settings, stop=["aa", "gh"])), []
    for stretch in (1, 16):
        monkeypatch.setitem(text.STRETCH, worker.engine.policy.device.type, stretch)
        made.append([t for group in worker.generate(tiny.requests(3)) for t in group.trajectories])
    assert [(t.ids(), t.text, t.truncated) for t in made[0]] == [(t.ids(), t.text, t.truncated) for t in made[1]]
    lengths, stock = [t.count() for t in made[1]], plain.load(folder)
    assert min(lengths) < 10 and max(lengths) > 20
    for t in made[1]:
        expected = plain.forward(stock, t, 3.0)[1].detach()
        np.testing.assert_allclose(t.segments[0].steps["text"].logprobs[:, 0], expected, atol=1e-3)
