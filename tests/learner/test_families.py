"""Each family of the manual's table, as a tiny random model of the real class, beside plain transformers."""

import pickle

import numpy as np
import peft
import pytest
import torch

from rlsys.learner.export import export_model
from rlsys.model.tree.prefix_tree import PrefixTree
from rlsys.runs.migration import with_lora_experts
from rlsys.training.overview import describe
from rlsys.training.plan import make_plan
from rlsys.trajectory import Request
from tests import families, plain, tiny
from tests.local import LocalJob, random_rewards, save
from tests.ranks import on_two_ranks

ARCHITECTURES = [family.text for family in families.AS_TEXT]
WITH_EXPERTS = [family.text for family in families.AS_TEXT if family.has_experts]
# The first two start alike, and each is longer than a pass.
PROMPTS = [[0, *range(3, 16), 4], [0, *range(3, 12), 5, 5, 5, 6], [0, 9]]


@pytest.fixture
def configure_family(configure, model):
    def config(architecture, *overrides):
        settings = f"model={{path: {model(architecture)}, kind: text, micro_batch_tokens: 12}}"
        return make_plan(configure(settings, "rollout={max_new_tokens: 4, temperature: 2}", *overrides)).config

    return config


def generate(job, prompts=PROMPTS):
    job.sync()
    return job.rollout.generate([Request(at, np.array(prompt), job.version + at) for at, prompt in enumerate(prompts)])


def count_embedded(policy):
    counts = []
    policy.model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: counts.append(ids[0].numel()))
    return counts


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_every_role_computes_a_prefix_once_and_a_job_trains_resumes_and_exports(
    configure_family, tmp_path, architecture
):
    config = configure_family(architecture)
    job, oracle = LocalJob(config), plain.Trainer(config)
    in_reference, in_learner = count_embedded(job.reference.policy), count_embedded(job.learner.policy)
    groups = generate(job)
    rewards = [np.random.default_rng(slot).random(4).tolist() for slot in range(3)]
    metrics, _ = job.train(groups, rewards)
    np.testing.assert_allclose([metrics["loss/total"], metrics["grad_norm"]], oracle.train(groups, rewards), 1e-3, 1e-5)
    plain.assert_same_state(job.state(), oracle.state())
    assert metrics["policy/logprob_gap"] < 1e-4

    distinct = len(PrefixTree.build([t.segments[0].tokens for group in groups for t in group.trajectories]))
    assert sum(in_reference) == sum(in_learner) == metrics["policy/computed_tokens"] == distinct and len(in_learner) > 4
    assert sum(group.prefilled for group in groups) == len(PrefixTree.build(list(map(np.array, PROMPTS))))

    counters, _ = save(job.learner, tmp_path)
    export_model(config, tmp_path, tmp_path / "export")
    groups = generate(job)
    plain.assert_scored_as(plain.load(tmp_path / "export"), groups, 2)
    job.train(groups, rewards)
    unbroken = job.state()
    job.learner.restore(tmp_path, counters)
    job.train(groups, rewards)
    plain.assert_same_state(job.state(), unbroken, tolerance=0)


@pytest.mark.parametrize("architecture", WITH_EXPERTS)
def test_lora_reaches_the_experts(configure_family, tmp_path, architecture):
    config = configure_family(architecture, "lora={rank: 2, alpha: 8}", "algorithm.reference.beta=0")
    job = LocalJob(config)
    job.train(groups := generate(job), random_rewards(groups, 0))
    save(job.learner, tmp_path)
    export_model(config, tmp_path, tmp_path / "adapter")
    export_model(config, tmp_path, tmp_path / "merged", merge=True)
    base, merged = plain.load(config.model.path), plain.load(tmp_path / "merged")
    stacks = [name for name, weight in base.named_parameters() if ".experts." in name and weight.dim() == 3]
    assert stacks and not any(torch.equal(base.get_parameter(name), merged.get_parameter(name)) for name in stacks)
    torch.testing.assert_close(dict(job.learner.policy.adapters.merged_weights()), dict(merged.named_parameters()))
    groups = generate(job)
    for trained in (merged, peft.PeftModel.from_pretrained(base, tmp_path / "adapter")):
        plain.assert_scored_as(trained, groups, 2)


def two_ranks_make_the_update_of_one(rendezvous, cases):
    for config, groups, rewards, expected in pickle.loads(cases):
        job, gathered = LocalJob(config, rendezvous), []
        weights = list(job.learner.policy.parameters())

        def note(*_, weights=weights, gathered=gathered):
            gathered.append(np.mean([weight.numel() > 0 for weight in weights]))

        def watch(_, args, note=note):
            if args[0].requires_grad:
                args[0].register_hook(note)

        job.learner.policy.layers()[0].register_forward_pre_hook(watch)
        job.train(groups, rewards)
        plain.assert_same_state(job.state(), expected)
        assert config.lora.rank or max(gathered) < 0.5, "a backward pass has ended with most layers still gathered"


def test_zero_3_with_ranks_that_differ_in_their_passes_and_their_experts(configure_family):
    """One rank has a long prompt with continuations. The other has one token, which leaves most experts unused."""
    cases = []
    settings = [(architecture, "lora.rank=0") for architecture in ARCHITECTURES]
    for architecture, lora in [*settings, ("qwen3_5_moe", "lora.rank=2"), ("gpt_oss", "lora.rank=2")]:
        common = (lora, "algorithm.reference.beta=0", f"model.activation_checkpointing={architecture != 'gpt_oss'}")
        job = LocalJob(configure_family(architecture, *common))
        long, short = generate(job, [PROMPTS[0], [0]])
        short = type(short)((tiny.completion([0], [3]), tiny.completion([0], [4])) * 12)
        groups, rewards = [long, short], [[0, 1, 0.5, 0.2], [0, 1] * 12]
        job.train(groups, rewards)
        cases.append(
            (configure_family(architecture, *common, "cluster.learner.zero_stage=3"), groups, rewards, job.state())
        )
    on_two_ranks(two_ranks_make_the_update_of_one, pickle.dumps(cases))  # torch would open a file for each tensor


@pytest.mark.parametrize("architecture", [*ARCHITECTURES, *tiny.SEPARATE, "gpt2"])
def test_the_plan_says_which_path_a_model_gets(configure, model, architecture):
    said = describe(make_plan(configure(f"model={{path: {model(architecture)}, kind: text}}")), {}, None)["prefixes"]
    assert said.startswith("not shared" if architecture in tiny.SEPARATE else "computed once")
    assert ("recurrent" in said) == (architecture in ("qwen3_5", "qwen3_5_moe", "lfm2"))


def test_a_run_that_began_without_adapters_on_its_experts_goes_on_without(configure):
    config, before_the_key = configure("lora.rank=2"), {"lora.rank": 2}
    assert [with_lora_experts(config, stored).lora.experts for stored in ({}, before_the_key)] == [True, False]
    assert not with_lora_experts(configure("lora={rank: 2, targets: [q_proj]}"), {}).lora.experts


def test_the_manuals_table_is_that_of_these_tests():
    assert families.PAGE.read_text() == families.page() and "| LFM2 |" in families.page(), "run `make docs`"
