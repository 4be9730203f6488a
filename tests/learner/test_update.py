"""The learner, on real DeepSpeed, against the plain formulas."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from rlsys import RunError
from rlsys.config.schema import OptimizerConfig
from rlsys.learner.algorithm import learning_rate
from rlsys.learner.export import export_model
from rlsys.model import head, products, weights
from rlsys.rollout.worker import RolloutWorker
from rlsys.training.plan import make_plan
from tests import plain, tiny
from tests.local import RL_PRESETS, LocalJob, compare_with_plain, random_rewards, save

STAGES = pytest.mark.parametrize("stage", [0, 1, 2, 3])
PRECISIONS = pytest.mark.parametrize("precision", ["fp32", "bf16"])


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setitem(head.CHUNK_ELEMENTS, "cpu", 5 * len(tiny.TOKENS))
    monkeypatch.setattr(weights, "BUCKET_BYTES", 20_000)
    monkeypatch.setattr(products, "MIN_MULTIPLICATIONS", 20_000)  # some of a tiny model's products then go each way


@STAGES
@pytest.mark.parametrize(
    "changes",
    [
        ["optimizer.max_grad_norm=0", "algorithm.reference={beta: 0.5, payload: logits}"],
        [
            "model={micro_batch_tokens: 20, activation_checkpointing: true}",
            "optimizer={max_grad_norm: 0.2, weight_decay: 0.1}",
            "algorithm.reference={beta: 0.5, payload: hidden}",
            "rollout={temperature: 0.6, top_p: 0.8}",
        ],
    ],
    ids=["one pass", "many passes"],
)
def test_every_stage_makes_the_plain_update(configure, stage, changes):
    fresh, stale, last = compare_with_plain(configure(f"cluster.learner.zero_stage={stage}", *changes))
    assert fresh["policy/logprob_gap"] < 1e-5 and last["policy/logprob_gap"] < 1e-5 < stale["policy/logprob_gap"]
    assert fresh["text/clip_fraction"] == 0 < stale["text/clip_fraction"]
    assert fresh["reference/divergence"] < 1e-7 < last["reference/divergence"]


@pytest.mark.parametrize("architecture", ["gemma2", "phi", "bloom"])
def test_other_heads_and_separate_sequences(configure, model, architecture):
    settings = ["cluster.learner.zero_stage=3", "algorithm.reference={beta: 0.5, payload: hidden}"]
    assert compare_with_plain(configure(f"model.path={model(architecture)}", *settings))[2]["reference/divergence"] > 0


ALGORITHMS = [
    *(f"name: {name}" for name in RL_PRESETS if name != "red_drop"),
    *(f"reference: {{divergence: {name}, beta: 0.3}}" for name in ("reverse_kl", "forward_kl", "k1", "k2", "k3")),
    "name: rec, weight: importance_sampling",
    "name: ppo, epochs: 2, gae_lambda: 0.9, value_lr: policy, reference: {divergence: k1, beta: 0.3}",
    "name: opmd, importance_cap: 1.1, epochs: 2",
    "name: grpo, mini_batches: 2, epochs: 2, entropy_coef: 0.1, dual_clip: 1.2",
    "name: gspo, mini_batches: 3, epochs: 2, clip_low: 0.05, clip_high: 0.05",
    "name: ppo, mini_batches: 2, epochs: 2, gamma: 0.9, value_clip: 0.05, dual_clip: 1.5, entropy_coef: 0.01",
    "name: ppo, value_clip: null, reduction: trajectory, value_lr: 0.02",
    "advantage: 'TASKS:ranks', advantage_args: {scale: 0.5}, surrogate: 'TASKS:squashed', surrogate_args: {power: 0.5}",
]


@pytest.mark.parametrize(
    ("algorithm", "is_weighted", "is_clipped"),
    [
        ("name: grpo", True, False),
        ("name: grpo, importance_cap: null", False, True),
        ("name: ppo, importance_cap: 1.2", True, False),
        ("name: rec", False, True),
        ("name: rec, importance_cap: 2, mini_batches: 2, epochs: 2", True, True),
        ("name: opmd", False, False),
    ],
)
def test_streaming_decouples_the_clip_from_the_staleness_except_for_rec(configure, algorithm, is_weighted, is_clipped):
    _, stale, _ = compare_with_plain(configure(f"algorithm={{{algorithm}}}", "sync={streaming: true, offset: 1}"))
    assert ("policy/importance_weight" in stale, stale["text/clip_fraction"] > 0) == (is_weighted, is_clipped)


@pytest.mark.parametrize("level", ["factor", "trajectory"])
def test_a_masked_correction_drops_some_and_keeps_the_denominator(configure, level):
    settings = (f"algorithm={{importance_band: [0.6, 1.6], importance_level: {level}}}", "model.micro_batch_tokens=20")
    fresh, stale, _ = compare_with_plain(
        configure(*settings, "sync={streaming: true, offset: 1}", "optimizer.lr=0.003")
    )
    assert fresh["policy/importance_masked"] == 0 < stale["policy/importance_masked"] < 1


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_every_algorithm_makes_the_plain_update(configure, algorithm):
    history = compare_with_plain(configure(f"algorithm={{{algorithm}}}", "model.micro_batch_tokens=20"))
    assert all(row["grad_norm"] > 0 for row in history)


def test_importance_weights_correct_a_sampler_that_disagrees(configure, model):
    config = configure("algorithm.importance_cap=1.5")
    job, oracle = LocalJob(config), plain.Trainer(config)
    groups = LocalJob(configure(f"model.path={model(spread=0.25)}")).rollout.generate(tiny.requests(3))
    metrics, _ = job.train(groups, rewards := random_rewards(groups, 0))
    oracle.train(groups, rewards)
    plain.assert_same_state(job.state(), oracle.state())
    assert (
        metrics["policy/logprob_gap"] > 0.1 and metrics["text/ratio_mean"] == 1 != metrics["policy/importance_weight"]
    )


@pytest.mark.parametrize("algorithm", ["name: grpo", "name: rec, weight: importance_sampling, epochs: 2"])
def test_the_gap_to_a_bf16_sampler_is_corrected_by_default(configure, model, algorithm):
    """Only the sampler is in bf16, as where only its node has a GPU. Its weights differ too, so that the cap acts."""
    job = LocalJob(configure(f"algorithm={{{algorithm}}}"))
    oracle = plain.Trainer(configure(f"algorithm={{{algorithm}, importance_cap: 2}}"))
    sampler = RolloutWorker(configure("model.precision=bf16", f"model.path={model(spread=0.3)}"))
    groups, weights_by_batch = sampler.generate(tiny.requests(3)), []
    for batch in range(2):  # fresh, then stale
        metrics, _ = job.train(groups, rewards := random_rewards(groups, batch))
        oracle.train(groups, rewards)
        plain.assert_same_state(job.state(), oracle.state())
        weights_by_batch.append(metrics["policy/importance_weight"])
    assert weights_by_batch[0] != 1 == weights_by_batch[1]


@pytest.mark.parametrize(
    ("sampler", "learner", "override", "corrected"),
    [
        ("fp32", "fp32", "algorithm.importance_cap=auto", False),
        ("fp32", "bf16", "algorithm.importance_cap=auto", True),
        ("bf16", "bf16", "algorithm.importance_cap=auto", True),
        ("bf16", "bf16", "algorithm.importance_cap=null", False),
        ("bf16", "bf16", "rollout.proposer=beam", False),
        ("bf16", "bf16", "algorithm.name=sft", False),
    ],
)
def test_where_the_gap_is_corrected(configure, sampler, learner, override, corrected):
    groups = RolloutWorker(configure(f"model.precision={sampler}", override)).generate(tiny.requests(2))
    job = LocalJob(configure(f"model.precision={learner}", override))
    assert ("policy/importance_weight" in job.train(groups, random_rewards(groups, 0))[0]) == corrected


def test_groups_without_a_gradient_are_not_computed(configure):
    job, seen = LocalJob(configure("algorithm.reference.beta=0")), []
    job.learner.policy.model.get_input_embeddings().register_forward_pre_hook(lambda _, x: seen.append(x[0].numel()))
    groups, before = job.rollout.generate(tiny.requests(3)), job.state()
    metrics, advantages = job.train(groups, [[0.35] * 4, [1, None, None, None], [None] * 4])
    assert seen == [1] and metrics["policy/steps"] == 0 and metrics["grad_norm"] == 0
    assert advantages == {(0, 0): 0, (0, 1): 0, (0, 2): 0, (0, 3): 0, (1, 0): 0}
    plain.assert_same_state(job.state(), before, tolerance=0)
    metrics, _ = job.train(groups, [[0.35] * 4, [0, 1, 0, 0], [1] * 4])
    assert metrics["policy/steps"] == sum(trajectory.count() for trajectory in groups[1].trajectories)


@STAGES
def test_bf16_keeps_small_updates_in_float32_master_weights(configure, stage):
    config = configure("model.precision=bf16", f"cluster.learner.zero_stage={stage}", "optimizer={lr: 1e-6, eps: 1e-8}")
    job, oracle = LocalJob(config), plain.Trainer(config)
    groups, before = job.rollout.generate(tiny.requests(3)), job.state()
    assert all(torch.equal(before[name, "weights"], stored) for name, stored in oracle.parameters.items())
    metrics, _ = job.train(groups, rewards := random_rewards(groups, 0))
    oracle.train(groups, rewards)
    after, expected = job.state(), oracle.state()
    assert next(job.learner.weights())["model.model.embed_tokens.weight"].dtype == np.uint16
    assert metrics["policy/logprob_gap"] < 0.05
    for name in job.learner.engine.shapes:
        assert (after[name, "weights"] - before[name, "weights"]).abs().median() == pytest.approx(1e-6, rel=0.1)
        assert torch.cosine_similarity(*(x[name, "exp_avg"].flatten() for x in (after, expected)), dim=0) > 0.99


@STAGES
@PRECISIONS
def test_a_non_finite_gradient_is_skipped_and_several_end_the_run(configure, stage, precision):
    job = LocalJob(
        configure(f"model.precision={precision}", f"cluster.learner.zero_stage={stage}", "algorithm.name=rec")
    )
    groups, before = job.rollout.generate(tiny.requests(2)), job.state()
    good, overflowing = [[0, 1, 0, 1]] * 2, [[0, 1e300, 0, 1]] * 2
    assert [job.train(groups, overflowing)[0]["skipped_updates"] for _ in range(2)] == [1, 1]
    assert all(torch.equal(tensor, before[key]) for key, tensor in job.state().items())
    assert job.train(groups, good)[0]["skipped_updates"] == 0
    assert all(tensor.isfinite().all() and not torch.equal(tensor, before[key]) for key, tensor in job.state().items())
    job.train(groups, overflowing), job.train(groups, overflowing)
    with pytest.raises(RunError, match="not finite in 3 updates in a row"):
        job.train(groups, overflowing)


@STAGES
@PRECISIONS
def test_a_restored_learner_goes_on_bit_for_bit(configure, tmp_path, stage, precision):
    settings = ["algorithm.name=ppo", "optimizer={warmup_steps: 3, decay: cosine, weight_decay: 0.1}"]
    config = configure(f"model.precision={precision}", f"cluster.learner.zero_stage={stage}", *settings)
    first, second = LocalJob(config), LocalJob(config)
    groups = first.rollout.generate(tiny.requests(3))
    for seed in range(2):
        first.train(groups, random_rewards(groups, seed))
    second.learner.restore(tmp_path, save(first.learner, tmp_path)[0])
    assert first.train(groups, random_rewards(groups, 2)) == second.train(groups, random_rewards(groups, 2))
    expected = first.state()
    assert expected["value_head.weight", "weights"].any()
    assert all(torch.equal(tensor, expected[key]) for key, tensor in second.state().items())


@pytest.mark.parametrize("stage", [0, 2, 3])
def test_a_checkpoint_of_another_algorithm_gains_or_loses_its_critic(configure, tmp_path, stage):
    """The new critic's moments are corrected for their own number of updates, also after a further checkpoint."""
    grpo, ppo = (configure(f"algorithm.name={name}", f"cluster.learner.zero_stage={stage}") for name in ("grpo", "ppo"))
    job = LocalJob(grpo)
    oracle = plain.Trainer(grpo)
    for number, config in enumerate([grpo, grpo, ppo, ppo, grpo]):
        if number > 1:
            (folder := tmp_path / str(number)).mkdir()
            counters, _ = save(job.learner, folder)
            job = LocalJob(config)
            job.version = number
            job.learner.restore(folder, counters)
            oracle = plain_fork(oracle, config)
        job.sync()
        groups = job.rollout.generate(tiny.requests(3, number))
        job.train(groups, rewards := random_rewards(groups, number))
        oracle.train(groups, rewards)
        plain.assert_same_state(job.state(), oracle.state())


def plain_fork(parent, config):
    """Torch's AdamW counts the updates of each parameter by itself."""
    child = plain.Trainer(config)
    child.version = parent.version
    for name in child.parameters.keys() & parent.parameters.keys():
        child.parameters[name].data.copy_(parent.parameters[name])
        child.adam.state[child.parameters[name]] = parent.adam.state[parent.parameters[name]]
    return child


@pytest.mark.parametrize("reference", ["{payload: logits}", "{payload: hidden}", "{divergence: k3}"])
def test_a_reference_of_another_architecture_and_width_gives_the_plain_update(configure, model, reference):
    other = model("gemma2", hidden_size=48)
    config = configure(f"algorithm.reference={{beta: 0.5, model: {other}}}", f"algorithm.reference={reference}")
    assert compare_with_plain(make_plan(config).config)[0]["reference/divergence"] > 0.01


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, [1, 1, 1, 1, 1, 1]),
        ({"warmup_steps": 2, "decay": "linear"}, [0.5, 1, 1, 0.75, 0.5, 0.25]),
        ({"warmup_steps": 2, "decay": "cosine", "final_lr_ratio": 0.2}, [0.5, 1, 1, 0.88284, 0.6, 0.31716]),
    ],
)
def test_learning_rate(settings, expected):
    rates = [learning_rate(OptimizerConfig(lr=1.0, **settings), batch, 6) for batch in range(6)]
    assert rates == pytest.approx(expected, abs=1e-5)


def test_the_scheduled_rate_is_the_one_applied(configure):
    job = LocalJob(configure("optimizer={lr: 0.01, warmup_steps: 10, eps: 1e-8}"))
    groups, key = job.rollout.generate(tiny.requests(3)), ("policy.model.model.norm.weight", "weights")
    before = job.state()[key]
    job.train(groups, random_rewards(groups, 0))
    assert (job.state()[key] - before).abs().median() == pytest.approx(0.001, rel=0.01)


@pytest.mark.parametrize(("stage", "precision"), [(0, "fp32"), *((stage, "bf16") for stage in range(4))])
def test_the_value_head_has_its_own_rate_under_the_same_schedule(configure, stage, precision):
    """AdamW's first step moves each weight by its rate."""
    settings = ["algorithm={name: ppo, value_lr: 0.01}", "optimizer={lr: 1e-4, warmup_steps: 4, eps: 1e-12}"]
    job = LocalJob(configure(f"model.precision={precision}", f"cluster.learner.zero_stage={stage}", *settings))
    groups, before = job.rollout.generate(tiny.requests(3)), job.state()
    metrics, _ = job.train(groups, random_rewards(groups, 0))
    assert (metrics["lr"], metrics["value_lr"]) == (1e-4 / 4, 0.01 / 4)
    after = job.state()
    for name in job.learner.engine.shapes:
        moved = (after[name, "weights"] - before[name, "weights"]).abs().median()
        assert moved == pytest.approx(0.01 / 4 if name.startswith("value_head") else 1e-4 / 4, rel=0.01), name


@pytest.mark.parametrize(("stage", "precision"), [(0, "fp32"), (1, "bf16"), (2, "bf16"), (3, "fp32")])
def test_a_critic_that_was_saved_in_the_policys_parameter_group_loads_with_its_moments(configure, stage, precision):
    stored = Path(__file__).parents[1] / "released/0.1"
    checkpoint = max((stored / "text/checkpoints").iterdir())
    layout = (f"model.precision={precision}", f"cluster.learner.zero_stage={stage}")
    job = LocalJob(configure(f"model.path={stored}/inputs/text", "algorithm.name=ppo", *layout))
    job.learner.restore(checkpoint, {"version": 2, "updates": 2})
    expected = {
        (name, file.name.partition("-")[0]): tensor
        for pattern in ("weights-*", "exp_avg*")
        for file in checkpoint.glob(pattern)
        for name, tensor in load_file(file).items()
    }
    assert expected["value_head.weight", "exp_avg_sq"].all()
    torch.testing.assert_close(job.state(), expected, rtol=0, atol=0)


@pytest.mark.parametrize("architecture", ["gpt2", "mixtral"])
def test_an_export_loads_with_the_trained_weights(configure, model, tmp_path, architecture):
    """These two are stored under other names than they have in memory. transformers would refuse these settings."""
    source, generation = shutil.copytree(model(architecture), tmp_path / "source"), '{"temperature": 0.6}'
    (source / "generation_config.json").write_text(generation)
    job = LocalJob(configure(f"model.path={source}", "algorithm.name=ppo"))
    groups = job.rollout.generate(tiny.requests(3))
    job.train(groups, random_rewards(groups, 0))
    save(job.learner, tmp_path)
    export_model(job.config, tmp_path, tmp_path / "out")
    trained = job.state()
    for name, weight in plain.load(tmp_path / "out").named_parameters():
        assert torch.equal(weight, trained[f"policy.model.{name}", "weights"])
    exported = json.loads((tmp_path / "out/generation_config.json").read_text())
    assert exported == json.loads(generation) | {"eos_token_id": [tiny.EOS]}
