"""The functions that training calls, against answers computed apart from rlsys."""

import json
import os
from functools import partial
from pathlib import Path

import pytest
import torch

from rlsys import objectives as o

VECTORS = Path(os.environ.get("RLSYS_VECTORS") or Path(__file__).with_name("vectors"))


def cases(name):
    found = json.loads((VECTORS / f"{name}.json").read_text())
    assert found
    return pytest.mark.parametrize("case", found, ids=[case["name"] for case in found])


def conform(actual, expected):
    assert expected.keys() <= actual.keys()
    for key, wanted in expected.items():
        if key.endswith("_steps"):
            assert actual[key] == wanted, key
            continue
        pairs = zip(actual[key], wanted, strict=True) if isinstance(actual[key], list) else [(actual[key], wanted)]
        for ours, theirs in pairs:
            ours, theirs = torch.as_tensor(ours).detach().double(), torch.tensor(theirs, dtype=torch.float64)
            theirs = theirs if theirs.numel() else theirs.view_as(ours)
            torch.testing.assert_close(ours, theirs, atol=1e-5, rtol=1e-4, msg=lambda text, key=key: f"{key}: {text}")


def gradient(loss, leaf):
    return torch.autograd.grad(loss, leaf, retain_graph=True)[0]


@cases("jsd")
def test_jsd(case):
    logits, reference = torch.tensor(case["logits"], requires_grad=True), torch.tensor(case["reference_logits"])
    choice = torch.zeros(1, 1, dtype=torch.long)
    jsd = o.score_logits(logits[None, None], choice, reference_logits=reference[None, None]).divergence[0, 0]
    assert jsd >= 0
    conform({"jsd": jsd, "logits_grad": gradient(jsd, logits)}, case["expected"])


@cases("multimodal_grpo")
def test_multimodal_grpo(case):
    settings, trajectories = case["settings"], case["trajectories"]
    surrogate = partial(o.clipped, clip_low=settings["clip_low"], clip_high=settings["clip_high"])
    objective, statistics = o.Objective(surrogate, beta=settings["reference_beta"]), o.Statistics()
    weights = o.step_weights(torch.tensor([len(t["text_actions"]) + len(t["visual_actions"]) for t in trajectories]))
    loss, leaves = 0, {"text": [], "visual": []}
    for trajectory, weight in zip(trajectories, weights, strict=True):
        for kind, factors, classes in (("text", 1, case["vocab"]), ("visual", case["factors"], 2)):
            steps = len(trajectory[f"{kind}_actions"])
            given = {key.removeprefix(f"{kind}_"): value for key, value in trajectory.items()}
            leaves[kind].append(logits := torch.tensor(given["logits"], requires_grad=True))
            reference = (
                torch.tensor(given["reference_logits"]).view(steps, factors, classes) if objective.beta else None
            )
            choices = torch.tensor(given["actions"], dtype=torch.long).view(steps, factors)
            scores = o.score_logits(logits.view(steps, factors, classes), choices, reference_logits=reference)
            old = torch.tensor(given["old_logprobs"]).view(steps, factors)
            targets = o.StepTargets(torch.full((steps,), float(given["advantage"])), weight.expand(steps), old)
            loss = loss + objective.policy_loss(scores, targets, statistics, kind)
    loss.backward()
    summary = statistics.summary()
    assert summary["loss/total"] == pytest.approx(loss.item(), abs=1e-6)
    actual = {
        "loss": loss,
        "surrogate": summary["loss/surrogate"],
        "reference_jsd": summary["reference/divergence"],
        "text_ratio_mean": summary["text/ratio_mean"],
        "visual_factor_ratio_mean": summary["visual/ratio_mean"],
        "text_clip_fraction": summary["text/clip_fraction"],
        "visual_factor_clip_fraction": summary["visual/clip_fraction"],
        "text_steps": summary["text/steps"],
        "visual_steps": summary["visual/steps"],
        "autonomous_ar_steps": summary["policy/steps"],
    }
    conform(actual | {f"{kind}_logits_grad": [x.grad for x in xs] for kind, xs in leaves.items()}, case["expected"])


def unpadded_targets(mask, advantages, old_logprobs, reduction, **more):
    weights = o.step_weights(mask.sum(1), reduction)[:, None].expand_as(mask)
    advantages = advantages.view(len(mask), -1).expand_as(mask)
    return o.StepTargets(advantages[mask], weights[mask], old_logprobs, **more)


@cases("rec")
def test_rec(case):
    mask, logprobs = torch.tensor(case["mask"]).bool(), torch.tensor(case["logprobs"], requires_grad=True)
    old = torch.tensor(case["old_logprobs"])[mask][:, None]
    targets, statistics = unpadded_targets(mask, torch.tensor(case["advantages"]), old, "token"), o.Statistics()
    objective = o.Objective(partial(o.rec, **case["settings"]))
    loss = objective.policy_loss(o.StepScores(logprobs[mask][:, None]), targets, statistics)
    clip_fraction = statistics.summary()["text/clip_fraction"]
    conform({"loss": loss, "clip_fraction": clip_fraction, "logprobs_grad": gradient(loss, logprobs)}, case["expected"])


@cases("rlhf")
def test_rlhf(case):
    settings, actual, statistics = case["settings"], {}, o.Statistics()
    mask, logits = torch.tensor(case["mask"]).bool(), torch.tensor(case["logits"], requires_grad=True)
    choices = torch.tensor(case["actions"])[mask][:, None]

    def score(padded):
        return o.score_logits(torch.as_tensor(padded)[mask][:, None], choices, entropy=True)

    scores, critic, clip = score(logits), "values" in case, settings["clip"]
    surrogate = partial(o.clipped, clip_low=clip, clip_high=clip, dual_clip=settings.get("dual_clip"))
    objective = o.Objective(surrogate, settings.get("beta", 0.0), value_coef=1.0, value_clip=settings.get("value_clip"))
    if "reference_logits" in case:
        divergence = o.sampled_divergence(scores.logprobs, score(case["reference_logits"]).logprobs, "k3")
        scores = o.StepScores(scores.logprobs, divergence)
    if "rewards" in case:
        groups = torch.tensor(case["rewards"]).split(settings["group_size"])
        actual["advantages"] = advantages = torch.cat([o.leave_one_out(group) for group in groups])
    else:
        advantages = torch.tensor(case["advantages"])
    more = {key: torch.tensor(case[key])[mask] for key in ("returns", "old_values") if critic}
    old = score(case["old_logits"]).logprobs
    targets = unpadded_targets(mask, advantages, old, "token" if critic else "trajectory", **more)
    loss = objective.policy_loss(scores, targets, statistics)
    if critic:
        values = torch.tensor(case["values"], requires_grad=True)
        value_loss = objective.critic_loss(values[mask], targets)
        # The bonus on its own: no advantage, and a coefficient of 1.
        unmoved = o.StepTargets(torch.zeros_like(targets.advantages), targets.weights)
        entropy = -o.Objective(entropy_coef=1.0).policy_loss(scores, unmoved)
        actual |= {"value_loss": value_loss, "values_grad": gradient(value_loss, values)}
        actual |= {"entropy": entropy, "entropy_logits_grad": gradient(entropy, logits)}
    summary = statistics.summary()
    actual |= {"approx_kl": summary["policy/approx_kl"], "clip_fraction": summary["text/clip_fraction"]}
    conform(actual | {"loss": loss, "logits_grad": gradient(loss, logits)}, case["expected"])
