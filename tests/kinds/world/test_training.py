"""World models through rollout, reference and learner, against the plain formulas."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from rlsys import InputError
from rlsys.data.dataset import demonstration
from rlsys.learner.export import export_model
from rlsys.learner.shares import share_all
from rlsys.reference.worker import ReferenceWorker
from rlsys.rewards.worker import RewardWorker
from rlsys.rollout.worker import RolloutWorker
from rlsys.training.plan import make_plan
from rlsys.trajectory import VISUAL, completions_of
from tests import plain, plain_search, worlds
from tests.local import LocalJob, compare_with_plain, random_rewards, requests_for, save


def recorded(trajectory):
    return np.concatenate([segment.steps[VISUAL].logprobs[:, 0] for segment in trajectory.segments])


@pytest.mark.parametrize(
    "overrides",
    [
        ["model.micro_batch_tokens=30"],
        ["algorithm={dual_clip: 3, reduction: token, reference: {divergence: k3, beta: 0.1}}", "rollout.proposer=beam"],
        [
            "algorithm={name: ppo, epochs: 2, reference: {payload: hidden}}",
            "rollout={proposer: sample, temperature: 0.7}",
        ],
        ["algorithm.name=dr_grpo", "model.share_prefixes=false"],
        ["algorithm.name=sft", "rollout.proposer=sample"],
    ],
    ids=" ".join,
)
def test_the_update_is_that_of_separate_frames(configure_world, instructed, overrides):
    fresh, _, again = compare_with_plain(configure_world(*instructed, *overrides))
    assert fresh["visual/steps"] > 0 and fresh["text/steps"] == 0
    assert max(metrics.get("policy/logprob_gap", 0) for metrics in (fresh, again)) < 1e-4


@pytest.mark.parametrize("share", [True, False])
def test_equal_scenes_under_other_instructions_share_nothing(configure_world, instructed, share):
    overrides = (f"model.share_prefixes={share}", "algorithm.reference.divergence=k3")
    plan = make_plan(configure_world(*instructed, *overrides))
    first = plan.train[0]
    prompts = [replace(first, scene=replace(first.scene, instruction=p.scene.instruction)) for p in plan.train[:3]]
    groups, stock = RolloutWorker(plan.config).generate(requests_for(prompts)), plain.load_for(plan.config)
    assert [prompt.scene.instruction is None for prompt in prompts] == [False, True, False]
    assert len({float(group.trajectories[0].segments[0].steps[VISUAL].logprobs[0, 0]) for group in groups}) == 3
    for group, scores in zip(groups, ReferenceWorker(plan.config).score(groups), strict=True):
        for trajectory, reference in zip(group.trajectories, scores, strict=True):
            expected = plain.forward(stock, trajectory)[1].detach()
            np.testing.assert_allclose(recorded(trajectory), expected, atol=1e-4)
            np.testing.assert_allclose(reference[VISUAL][:, 0], expected, atol=1e-4)


def test_new_cross_attention_changes_nothing_then_learns_and_is_exported(configure_world, instructed, tmp_path):
    def logprobs(worker, plan):
        return np.array([recorded(group.trajectories[0]) for group in worker.generate(requests_for(plan.train[:3]))])

    without, plan = make_plan(configure_world()), make_plan(configure_world(instructed[1]))
    job = LocalJob(plan.config)
    np.testing.assert_allclose(logprobs(job.rollout, plan), logprobs(RolloutWorker(without.config), without), atol=1e-5)
    groups = job.rollout.generate(requests_for(plan.train[:3]))
    job.train(groups, random_rewards(groups, 0))
    job.sync()
    save(job.learner, tmp_path)
    export_model(plan.config, tmp_path, tmp_path / "model")
    assert job.rollout.engine.policy.instruction["0"].output.weight.any()

    # All but the user's codec is found beside the model.
    forgotten = "frame_codes: null, context_codes: null, action_bins: null, recent: null"
    again = make_plan(configure_world(f"model.path={tmp_path}/model", f"world={{{forgotten}}}"))
    assert again.config.world == plan.config.world
    np.testing.assert_allclose(logprobs(RolloutWorker(again.config), again), logprobs(job.rollout, plan), atol=1e-5)
    with pytest.raises(InputError, match=r"world.action_ranges: this config has \[\[0.0, 2.0\].*world.json has"):
        make_plan(configure_world(f"model.path={tmp_path}/model", "world.action_ranges=[[0, 2], [0, 1]]"))


@pytest.mark.parametrize("codec", ["{}", "{fault: peeks}"])
def test_the_real_future_changes_rewards_and_nothing_that_is_generated(configure_world, tmp_path, codec):
    def blank(_, arrays):
        arrays["images"][2:] = 40

    results = []
    for overrides in ([], [f"data.train={worlds.write_episodes(tmp_path / 'other', change=blank)}", "data.eval=null"]):
        plan = make_plan(configure_world(f"world.codec_args={codec}", *overrides))
        (group,) = RolloutWorker(plan.config).generate(requests_for(plan.train[:1]))
        results.append(
            (group, RewardWorker(plan.config, plan.reward_context).score(0, [(plan.train[0], group)], 0)[0].values)
        )
    (one, reward), (other, changed) = results
    assert one.diagnostics == other.diagnostics and np.array_equal(one.pixels, other.pixels)
    assert [t.ids(VISUAL) for t in one.trajectories] == [t.ids(VISUAL) for t in other.trajectories]
    assert not np.isclose(reward, changed).any()


def test_supervised_loss_is_the_cross_entropy_of_the_real_frames(configure_world, world):
    plan = make_plan(configure_world("algorithm.name=sft", "rollout.proposer=sample"))
    stock, losses = plain.load(world()), []
    for seed, prompt in enumerate(plan.train):
        corners = torch.tensor(worlds.episode(seed)["images"][2:6, 7::8, 7::8, 0])
        real = (corners // 255 * (worlds.CODES - 1)).flatten().tolist()
        for at, code in enumerate(real):
            prefix = plain_search.frame_prefix(prompt.scene, real[:at], 2)
            losses.append(-plain_search.next_logprobs(stock, prefix, worlds.CODES)[code])
    job, groups = LocalJob(plan.config), [demonstration(prompt, plan.config, 0) for prompt in plan.train]
    (share,) = share_all(list(map(completions_of, groups)), 1)
    assert job.learner.loss(share, dict(enumerate(groups))) == pytest.approx(np.mean(losses), abs=1e-5)
    assert job.train(groups, [[0.0]] * len(groups))[0]["loss/total"] == pytest.approx(np.mean(losses), abs=1e-5)
