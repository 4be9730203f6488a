"""Advantages, losses and gradients beside those of a real GRPOTrainer, on the same numbers."""

import numpy as np
import pytest
import torch
from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer
from trl.rewards import get_soft_overlong_punishment

import rlsys
from rlsys.learner.advantages import batch_advantages
from rlsys.learner.algorithm import Algorithm
from rlsys.objectives import StepScores, StepTargets
from rlsys.trajectory import Completion

LENGTHS = [6, 1, 3, 5, 2, 6, 4, 6]


@pytest.fixture
def trainer(model, tmp_path):
    def make(rewards=lambda completions, **_: [0.0] * len(completions), **settings):
        sizes = {"per_device_train_batch_size": 8, "num_generations": 4, "max_completion_length": 6}
        args = GRPOConfig(tmp_path, use_cpu=True, bf16=False, report_to=[], **sizes, **settings)
        made = GRPOTrainer(str(model()), rewards, args=args, train_dataset=Dataset.from_dict({"prompt": ["a", "b"]}))
        made.model.train()
        made.current_gradient_accumulation_steps = 1
        return made

    threads = torch.get_num_threads()
    yield make
    torch.set_num_threads(threads)  # which accelerate has changed


def corrected(mode, **bounds):
    return {"vllm_importance_sampling_mode": mode} | {
        f"vllm_importance_sampling_clip_{k}": v for k, v in bounds.items()
    }


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ("name: grpo, reference: {beta: 0}", {"loss_type": "grpo"}),
        ("name: dr_grpo", {"loss_type": "dr_grpo"}),
        ("name: dapo", {"loss_type": "dapo", "epsilon_high": 0.28}),
        ("name: cispo", {"loss_type": "cispo", "epsilon_high": 5.0}),
        ("name: cispo, ratio_cap: 1.3", {"loss_type": "cispo", "epsilon_high": 1.3}),
        ("name: sapo", {"loss_type": "sapo"}),
        (
            "name: dapo, importance_band: [0.8, 1.3]",
            {"epsilon_high": 0.28, **corrected("token_mask", min=0.8, max=1.3)},
        ),
        (
            "name: dapo, importance_band: [0.6, 1.5], importance_level: trajectory",
            {"epsilon_high": 0.28, **corrected("sequence_mask", min=0.6, max=1.5)},
        ),
        (
            "name: dapo, importance_cap: 1.2, importance_level: trajectory",
            {"epsilon_high": 0.28, **corrected("sequence_truncate", max=1.2)},
        ),
    ],
)
def test_loss_and_gradient(configure, trainer, ours, theirs):
    generator = torch.Generator().manual_seed(0)
    mask = torch.arange(6) < torch.tensor(LENGTHS)[:, None]
    old, current, sampler, advantages = (torch.randn(8, width, generator=generator) for width in (6, 6, 6, 1))
    old = old - 3
    current, sampler = (old + current).requires_grad_(), old + 0.3 * sampler

    peer = trainer(**theirs)
    peer.use_vllm = "vllm_importance_sampling_mode" in theirs
    peer._get_per_token_logps_and_entropies = lambda *_, **__: (current, torch.zeros(8, 6), None)
    inputs = {
        "prompt_ids": mask.long(),
        "prompt_mask": mask,
        "completion_ids": mask.long(),
        "completion_mask": mask.long(),
    }
    inputs |= {"advantages": advantages[:, 0], "old_per_token_logps": old, "sampling_per_token_logps": sampler}
    expected = peer._compute_loss(peer.model, inputs | {"num_items_in_batch": mask.sum()})

    algorithm, owners = Algorithm(configure(f"algorithm={{{ours}}}")), mask.nonzero()[:, 0]
    gaps = ((old - sampler) * mask).sum(1)[owners] if "trajectory" in ours else None
    weights = torch.tensor(algorithm.step_weights(LENGTHS))[owners]
    targets = StepTargets(advantages[owners, 0], weights, old[mask, None], sampler[mask, None], trajectory_gaps=gaps)
    loss = algorithm.objective(exact_logprobs=True).policy_loss(StepScores(current[mask, None]), targets)
    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(*(torch.autograd.grad(value, current)[0] for value in (loss, expected)))


def advantages_of(config, scores, totals, lengths=LENGTHS):
    groups = [slice(0, 4), slice(4, 8)]
    completions = [[Completion("", length, False) for length in lengths[group]] for group in groups]
    named = [{name: column[group] for name, column in scores.items()} for group in groups]
    found = batch_advantages(Algorithm(config), 0, completions, [totals[group] for group in groups], named)
    return [[value for group in part for value in group.values()] for part in found]


def test_rewards_that_are_normalised_apart(configure, trainer):
    scores = {"a": [1.0, 0.0, 0.0, 1.0, 1.0, 1.0, 1.0, 1.0], "b": [30.0, None, 10.0, 5.0, 2.0, 9.0, 4.0, 4.0]}
    functions = [lambda completions, column=column, **_: column for column in scores.values()]
    peer = trainer(functions, reward_weights=[2.0, 0.5], multi_objective_aggregation="normalize_then_sum")
    expected = peer._generate_and_score_completions([{"prompt": prompt} for prompt in "aaaabbbb"])["advantages"]
    rewards = "rewards=[{fn: length, name: a, weight: 2}, {fn: length, name: b, weight: 0.5}]"
    _, advantages = advantages_of(configure("algorithm.name=gdpo", rewards), scores, [0.0] * 8)
    np.testing.assert_allclose(advantages, expected, atol=1e-3)  # TRL adds 1e-4 to each deviation, and rlsys 1e-6


def test_dapos_penalty_and_its_replacement_of_tied_groups(configure):
    config, lengths = configure("algorithm.name=dapo", "rollout.max_new_tokens=20"), [1, 15, 16, 17, 18, 19, 20, 20]
    rewards, _ = advantages_of(config, {}, [0.0] * 8, lengths)
    assert rewards == pytest.approx(get_soft_overlong_punishment(20, 4)([[0] * length for length in lengths]))
    assert (
        config.rollout.tie_retries == 3
        and not configure("algorithm.name=dapo", "rollout.tie_retries=0").rollout.tie_retries
    )


def test_reinforce_pp_standardises_over_the_batch_and_leaves_a_tie_at_exactly_0(configure):
    _, advantages = advantages_of(configure("algorithm.name=reinforce_pp"), {}, [0.35] * 4 + [0.1, 0.7, None, 0.3])
    centred = np.array([0.1, 0.7, 0.3]) - 1.1 / 3
    assert advantages[:4] == [0] * 4 and advantages[4:] == pytest.approx(
        centred / np.sqrt((centred**2).sum() / 6), 1e-5
    )


def test_a_users_advantage_may_name_each_reward_and_the_batch(configure, tmp_path):
    (tmp_path / "mine.py").write_text(
        "def mine(rewards, named_rewards, batch_rewards):\n"
        "    return named_rewards['echo'].nan_to_num(-1) + rewards - batch_rewards.max()"
    )
    config = configure(f"algorithm.advantage={tmp_path}/mine.py:mine")
    rlsys.check(config)
    _, advantages = advantages_of(config, {"echo": [None, *[10.0] * 7]}, [0.0, None, *range(2, 8)])
    assert advantages == [-8, 5, 6, 7, 8, 9, 10]


@pytest.mark.parametrize(
    ("algorithm", "message"),
    [
        ("importance_band: [2, 0.5]", "importance_band: must be"),
        ("importance_band: [0.5]", "importance_band: must be"),
        ("importance_band: [0.5, 2], importance_cap: 2", "takes the place of"),
        ("name: ppo, standardize_batch: true", "needs a group's advantage"),
        ("name: sft, overlong_share: 0.5", "no meaning in supervised"),
        ("name: sapo, ratio_cap: 2", "belongs to the surrogate cispo"),
    ],
)
def test_settings_that_cannot_work_are_refused(configure, algorithm, message):
    with pytest.raises(rlsys.InputError, match=message):
        configure(f"algorithm={{{algorithm}}}")
