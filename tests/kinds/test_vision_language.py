"""Vision-language models through every role, against the whole model's plain forward pass."""

import pickle
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from rlsys.data.dataset import demonstration
from rlsys.kinds.vision_language import policy as vision_language
from rlsys.learner.export import export_model
from rlsys.rollout.worker import RolloutWorker
from rlsys.training.plan import make_plan
from tests import families, plain, seeing, tiny
from tests.local import LocalJob, requests_for, save
from tests.ranks import on_two_ranks

FAMILIES = families.with_images(torchvision=False)


def compare_with_whole_model(config, rendezvous=None, rows=slice(None)):
    """One update, whose first moment is a tenth of the gradient. Returns the job and its groups."""
    plan = make_plan(config)
    job, prompts, supervised = LocalJob(plan.config, rendezvous), plan.train[rows], config.algorithm.supervised
    groups = (
        [demonstration(p, plan.config, 0) for p in prompts]
        if supervised
        else job.rollout.generate(requests_for(prompts))
    )
    rewards = [np.random.default_rng(slot).random(len(g.trajectories)).tolist() for slot, g in enumerate(groups)]
    scores = job.reference.score(groups) if job.reference else None
    job.train(groups, rewards)

    (model, processor), losses = seeing.load(config.model.path), []
    for slot, (prompt, group) in enumerate(zip(prompts, groups, strict=True)):
        inputs = seeing.plain_inputs(processor, prompt, Path(config.data.train).parent)
        for member, trajectory in enumerate(group.trajectories):
            every = seeing.plain_logprobs(model, inputs, ids := trajectory.ids())
            chosen = every[range(len(ids)), ids]
            losses.append(-chosen * (1 if supervised else rewards[slot][member] - np.mean(rewards[slot])))
            if not supervised:
                np.testing.assert_allclose(
                    trajectory.segments[0].steps["text"].logprobs[:, 0], chosen.detach(), atol=2e-4
                )
                reference = torch.tensor(scores[slot][member]["text"][:, 0]).log_softmax(-1)
                np.testing.assert_allclose(reference, every.detach(), atol=2e-4)
    torch.cat(losses).mean().backward()
    language = {id(p) for part in (model.get_decoder(), model.lm_head) for p in part.parameters()}
    trained = {n: p for n, p in model.named_parameters() if config.model.train_vision or id(p) in language}
    expected = {
        (f"policy.model.{n}", "exp_avg"): (0 * p if p.grad is None else p.grad / 10).detach()
        for n, p in trained.items()
    }
    plain.assert_same_state({key: value for key, value in job.state().items() if key[1] == "exp_avg"}, expected)
    return job, groups


@pytest.mark.parametrize(
    ("architecture", "overrides", "separate"),
    [
        ("idefics3", [], None),
        ("smolvlm", ["model.train_vision=true", "model.micro_batch_tokens=50"], None),
        ("qwen2_vl", ["model.micro_batch_tokens=20"], None),
        ("qwen2_vl", ["model.train_vision=true", "rollout.proposer=grouped_beam"], None),
        ("qwen2_vl", ["model.share_prefixes=false"], "is false"),
        ("qwen2_vl", ["algorithm={name: sft, reference: {beta: 0}}"], None),
        *((name, ["model.train_vision=true", "model.micro_batch_tokens=5"], None) for name in FAMILIES),
    ],
)
def test_log_probabilities_and_gradients_are_the_whole_models(configure_seeing, architecture, overrides, separate):
    job, _ = compare_with_whole_model(configure_seeing(architecture, *overrides))
    assert (
        separate in job.rollout.engine.policy.separate_because
        if separate
        else job.rollout.engine.policy.shares_prefixes
    )


@pytest.mark.parametrize("architecture", ["idefics3", "qwen2_vl", "qwen3_vl", "gemma3"])
def test_the_probe_with_an_image_passes_in_bf16_and_leaves_a_model_that_runs_in_bf16(configure_seeing, architecture):
    plan = make_plan(configure_seeing(architecture, "model.precision=bf16"))
    rollout = RolloutWorker(plan.config)
    assert rollout.engine.policy.shares_prefixes
    assert rollout.generate(requests_for(plan.train[:1]))[0].trajectories


def two_ranks(rendezvous, configs):
    for config in configs:
        compare_with_whole_model(config, rendezvous, slice(2))


def test_an_image_on_one_rank_only(configure_seeing):
    cases = [
        (2, "model.train_vision=true"),
        (3, "model.train_vision=true"),
        (3, "algorithm={name: sft, reference: {beta: 0}}"),
    ]
    configs = [configure_seeing("qwen2_vl", f"cluster.learner.zero_stage={stage}", other) for stage, other in cases]
    configs += [
        configure_seeing(name, "cluster.learner.zero_stage=3", "model.micro_batch_tokens=12") for name in FAMILIES
    ]
    on_two_ranks(two_ranks, configs)


@pytest.mark.parametrize("trained", [False, True])
def test_an_image_is_encoded_once_in_a_role_and_stored_once(configure_seeing, monkeypatch, trained):
    plan = make_plan(configure_seeing("qwen2_vl", f"model.train_vision={trained}", "rollout.group_size=8"))
    job, encoded, encode = LocalJob(plan.config), [], vision_language.tower.encode
    monkeypatch.setattr(vision_language.tower, "encode", lambda *given: encoded.extend(given[2]) or encode(*given))
    inline = [replace(p, pictures=[replace(x, source=x.source.read_bytes()) for x in p.pictures]) for p in plan.train]
    groups = job.rollout.generate(requests_for(inline))
    assert len(encoded) == 4
    job.train(groups, [[0, 1] * 4] * 5)
    job.rollout.generate(requests_for(plan.train))
    # A frozen tower's features are kept, and travel with the groups.
    assert len(encoded) == (16 if trained else 4)
    (picture,) = groups[0].trajectories[0].segments[0].contents.values()
    stored = picture.source if trained else picture.features[0].tobytes()
    assert pickle.dumps(groups[0], 5).count(stored) == 1


def test_the_image_token_is_never_proposed_and_does_no_harm_as_an_input(configure_seeing):
    plan = make_plan(configure_seeing("idefics3", "rollout={temperature: 50, group_size: 64}"))
    job = LocalJob(plan.config)
    (group,) = job.rollout.generate(requests_for(plan.train[:1]))
    chosen = {token for trajectory in group.trajectories for token in trajectory.ids()}
    (placeholder,) = job.rollout.engine.format.completions.tokenizer.banned_ids
    assert placeholder not in chosen and len(chosen) > 20
    segment = replace(
        tiny.completion(plan.train[0].tokens, [placeholder, 3]).segments[0],
        contents={p.key: p for p in plan.train[0].pictures},
    )
    forced = replace(group, trajectories=(replace(group.trajectories[0], segments=(segment,)), group.trajectories[1]))
    assert job.train([forced], [[1, 0]])[0]["grad_norm"] > 0


def test_a_job_with_a_frozen_tower_resumes_and_exports_the_whole_model(configure_seeing, tmp_path):
    job, groups = compare_with_whole_model(config := configure_seeing("qwen3_vl"), rows=slice(1))
    counters, _ = save(job.learner, tmp_path)
    job.train(groups, [[0, 1, 0, 1]])
    unbroken = job.state()
    job.learner.restore(tmp_path, counters)
    job.train(groups, [[0, 1, 0, 1]])
    plain.assert_same_state(job.state(), unbroken, tolerance=0)
    export_model(job.config, tmp_path, tmp_path / "model")
    before, after = (
        dict(seeing.load(folder)[0].named_parameters()) for folder in (config.model.path, tmp_path / "model")
    )
    assert {"visual" in name for name in before if torch.equal(before[name], after[name])} == {True}
    assert {"visual" in name for name in before if not torch.equal(before[name], after[name])} == {False}


def test_an_export_keeps_the_runs_image_settings(configure_seeing, tmp_path):
    plan = make_plan(configure_seeing("idefics3", "model.image_processor={do_image_splitting: false}"))
    save(LocalJob(plan.config).learner, tmp_path)
    export_model(plan.config, tmp_path, tmp_path / "model")
    exported, usual = (
        make_plan(configure_seeing("idefics3", *given)) for given in ([f"model.path={tmp_path}/model"], [])
    )
    assert len(exported.train[0].tokens) == len(plan.train[0].tokens) < len(usual.train[0].tokens)
