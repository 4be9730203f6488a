"""Two DeepSpeed ranks over gloo. They start once for each test, and go through all its cases."""

import itertools

import torch

from rlsys.learner.engine import join_ranks
from rlsys.learner.sharding import gathered, load_sharded_policy
from rlsys.learner.shares import owned_indices
from rlsys.learner.worker import LearnerWorker
from rlsys.model import compiling, loading, precision, weights
from rlsys.model.loading import read_policy
from rlsys.utils.files import digest
from tests import plain, tiny
from tests.local import LocalJob, compare_with_plain, random_rewards, save
from tests.ranks import on_two_ranks

OFFLOADS = ["{zero_stage: 2, offload: optimizer}", "{zero_stage: 3, offload: all}"]


def two_ranks_make_the_plain_update(rendezvous, cases):
    for config, prompts in cases:
        compare_with_plain(config, rendezvous, prompts)


def test_two_ranks_make_the_plain_update(configure, configure_world, instructed):
    cases = []
    for stage in range(4):
        common = [f"cluster.learner.zero_stage={stage}", "model.micro_batch_tokens=14"]
        cases += [
            (configure(*common, "algorithm.reference.payload=hidden", "model.activation_checkpointing=true"), 3),
            # One scored trajectory in all, so one rank has nothing to do.
            (configure(*common, "algorithm.name=ppo", "rollout.group_size=2"), 1),
            (configure(*common, "cluster.reference.on_learners=true"), 3),
            # The second episode has no instruction, and is all that one rank gets.
            (configure_world(*common, *instructed, "model.activation_checkpointing=true"), 2),
        ]
    # These differ in their passes, all of which are collectives at stage 3, and not in how gradients are reduced.
    common = ["cluster.learner.zero_stage=3", "model.micro_batch_tokens=14"]
    cases += [
        (configure(*common, "algorithm.name=dr_grpo"), 1),
        (configure(*common, "cluster.reference.on_learners=true", "algorithm.reference.divergence=k3"), 1),
        (configure_world(*common, *instructed, "cluster.reference.on_learners=true"), 2),
        (configure(*common, "algorithm={name: ppo, mini_batches: 2}"), 3),
        (configure(*common, "algorithm={name: gspo, epochs: 2}"), 3),
    ]
    cases += [(configure(f"cluster.learner={layout}"), 3) for layout in OFFLOADS]
    on_two_ranks(two_ranks_make_the_plain_update, cases)


def two_ranks_restore_skip_and_save(rendezvous, configs, checkpoint, counters, expected):
    weights.BUCKET_BYTES = 20_000  # several files for each rank
    for number, config in enumerate(configs):
        job = LocalJob(config, rendezvous)
        job.learner.restore(checkpoint, counters)
        plain.assert_same_state(job.state(), expected, tolerance=0)
        groups = job.rollout.generate(tiny.requests(2))
        # Only the second rank's share overflows.
        assert job.train(groups, [[0, 1, 0, 1], [0, 0, 0, 1e300]])[0]["skipped_updates"] == 1
        (checkpoint / str(number)).mkdir(exist_ok=True)
        _, files = save(job.learner, checkpoint / str(number))
        assert files and all(digest(checkpoint / str(number) / name) == files[name] for name in files)
        assert len({name for own in job.learner.engine.gather(files) for name in own}) > len(files)
        assert job.train(groups, [[0, 1, 0, 1]] * 2)[0]["grad_norm"] > 0


def test_a_checkpoint_moves_between_ranks_and_stages_and_all_ranks_skip_together(configure, tmp_path):
    job = LocalJob(configure("algorithm.name=ppo"))
    groups = job.rollout.generate(tiny.requests(3))
    job.train(groups, random_rewards(groups, 0))
    counters, expected = save(job.learner, tmp_path)[0], job.state()
    configs = [
        configure("algorithm.name=ppo", f"cluster.learner.zero_stage={stage}", f"model.precision={name}")
        for stage in range(4)
        for name in ("fp32", "bf16")
    ]
    on_two_ranks(two_ranks_restore_skip_and_save, configs, tmp_path, counters, expected)
    for number in range(len(configs)):
        job.learner.restore(tmp_path / str(number), counters)
        plain.assert_same_state(job.state(), expected, tolerance=0)


def two_ranks_read_their_parts(rendezvous, config):
    join_ranks(rendezvous, torch.device("cpu"))
    stock = dict(read_policy(config, torch.float32).named_parameters())
    policy = load_sharded_policy(config)
    assert policy.shares_prefixes
    for name, parameter in policy.named_parameters():
        if ".lora_" not in name:
            assert parameter.numel() == 0 and len(parameter.ds_tensor) == -(-stock[name].numel() // 2)
        with gathered([parameter]):
            assert torch.equal(parameter, stock[name])


def test_each_rank_holds_only_its_half_after_loading(configure, model):
    overrides = (f"model.path={model('glm4_moe')}", "lora={rank: 2, experts: true}", "cluster.learner.zero_stage=3")
    on_two_ranks(two_ranks_read_their_parts, configure(*overrides))


def test_every_bucket_has_one_owner_and_a_few_reach_all_nodes():
    for count, ranks in itertools.product((1, 2, 7, 63, 400), (1, 2, 3, 24, 192)):
        assert sorted(index for rank in range(ranks) for index in owned_indices(count, rank, ranks)) == list(
            range(count)
        )
    assert {rank // 8 for rank in range(192) if owned_indices(63, rank, 192)} == set(range(24))


def two_ranks_compile_and_compute_alike(rendezvous, config):
    """Both can compile at first. Then only rank 0 has a compiler, and bf16."""
    torch.compile = tiny.only_trace
    compiling.MIN_WIDTH = precision.MIN_WIDTH = 0
    precision.has_native_bf16 = lambda: False
    compare_with_plain(config, rendezvous)
    assert LearnerWorker(config, rendezvous).policy.eager_layers_because is None
    loading.why_no_cpu_compiler = lambda: "no compiler" if rendezvous.rank else None
    precision.has_native_bf16 = lambda: not rendezvous.rank
    learner = LearnerWorker(config, rendezvous)
    assert learner.engine.dtype == torch.float32 and learner.policy.eager_layers_because.endswith("no compiler")
    assert not any("forward" in vars(layer) for layer in learner.policy.layers())


def test_ranks_take_one_precision_and_one_path(configure):
    settings = ("cluster.learner.zero_stage=2", "model.micro_batch_tokens=12", "algorithm.reference.beta=0")
    on_two_ranks(two_ranks_compile_and_compute_alike, configure(*settings))
