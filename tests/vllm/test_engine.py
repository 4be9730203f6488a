"""A real vLLM beside the learner, in one process."""

import asyncio
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch

from rlsys import InputError, RunError
from rlsys.model import weights
from rlsys.rollout.proposers.params import SamplingParams
from rlsys.rollout.worker import RolloutWorker
from rlsys.training.plan import make_plan
from rlsys.trajectory import Request
from tests import games, plain, seeing, tiny, worlds
from tests.local import LocalJob, random_rewards, requests_for
from tests.rollout.test_serving import after, episode, loading, run
from tests.vllm.conftest import VLLM, WIDE

SHAPED = "rollout={temperature: 0.6, top_p: 0.8, top_k: 9, min_new_tokens: 2, max_new_tokens: 12}"


def long_requests(count=3):
    """Over a block of the prefix cache."""
    rng = np.random.default_rng(0)
    return [Request(i, np.r_[tiny.BOS, rng.integers(3, len(tiny.TOKENS), 70 + i)], i) for i in range(count)]


def gap(job, groups):
    """The largest between the engine's log-probabilities and the learner's."""
    policy, found = job.learner.policy, []
    packed = policy.pack([t for group in groups for t in group.trajectories], 4096)
    ((kind, head),) = policy.heads(job.config.rollout.temperature).items()
    for micro in packed.micro_batches:
        rows, table = micro.rows[kind], packed.tables[kind]
        with torch.no_grad():
            own = head.logprobs(policy(micro.tree)[micro.nodes[kind]], table.choices[rows])
        found.append(float((own - table.sampler_logprobs[rows]).abs().max()))
    return max(found)


def follows_the_learner(config, requests):
    """The same prompts again and again, so that a stale cache would show. Returns the job and its first groups."""
    job = LocalJob(config)
    first = groups = job.rollout.generate(requests)
    for batch in range(2):
        assert gap(job, groups) < 1e-3
        job.train(groups, random_rewards(groups, batch))
        assert gap(job, groups) > 0.02
        job.sync()
        groups = job.rollout.generate(requests)
    assert gap(job, groups) < 1e-3 and groups[0].version == 2 and job.rollout.description == "vLLM"
    return job, first


@pytest.mark.parametrize(
    ("architecture", "overrides"),
    [
        ("llama", [SHAPED]),  # tied
        ("qwen3", ["rollout.temperature=1.5"]),
        ("llama", [SHAPED, "lora.rank=4"]),
        ("qwen3", ["lora={rank: 12, alpha: 100, targets: [q_proj, down_proj]}"]),
        ("llama", [SHAPED, "rollout.tensor_parallel=2"]),
        ("llama", ["lora.rank=8", "rollout.tensor_parallel=2"]),
    ],
)
def test_log_probabilities_are_the_learners_before_and_after_updates(
    configure_vllm, monkeypatch, architecture, overrides
):
    monkeypatch.setattr(weights, "BUCKET_BYTES", 30_000)  # which cuts through the layers that vLLM fuses
    config = configure_vllm(*overrides, architecture=architecture)
    job, first = follows_the_learner(config, long_requests())
    assert len(job.learner.buckets) > 3 or config.lora.rank
    stock = plain.load(config.model.path)
    for trajectory in first[0].trajectories:
        expected = plain.forward(stock, trajectory, config.rollout.temperature)[1].detach()
        np.testing.assert_allclose(trajectory.segments[0].steps["text"].logprobs[:, 0], expected, atol=1e-3)


def test_draws_follow_temperature_and_top_p_and_greedy_is_the_torch_engines(configure_vllm):
    config = configure_vllm("rollout={temperature: 2.5, top_p: 0.7, group_size: 1500, max_new_tokens: 1}")
    worker, requests = RolloutWorker(config), tiny.requests(4)
    (group,) = worker.generate(requests[:1])
    p = plain.forward(plain.load(config.model.path), group.trajectories[0], 2.5)[0][0].exp().detach().numpy()
    kept = np.array([p[p > own].sum() < 0.7 for own in p])
    counts = Counter(t.ids()[0] for t in group.trajectories)
    assert set(counts) == set(np.flatnonzero(kept)) and 1 < kept.sum() < len(p)
    np.testing.assert_allclose([counts[n] / 1500 for n in range(len(p))], p * kept / p[kept].sum(), atol=0.04)
    other = RolloutWorker(replace(config, rollout=replace(config.rollout, engine="torch")))
    ours, theirs = ([g.trajectories[0].ids() for g in w.generate(requests, evaluation=True)] for w in (worker, other))
    assert ours == theirs


def test_completions_end_by_the_same_rules_and_follow_their_seeds(configure_vllm):
    settings = "group_size: 48, min_new_tokens: 2, max_new_tokens: 8, temperature: 5, stop: [d, bg, fa]"
    worker, requests = RolloutWorker(configure_vllm(f"rollout={{{settings}}}")), long_requests(2)
    groups, endings = worker.generate(requests), set()
    for trajectory in (t for group in groups for t in group.trajectories):
        ids = trajectory.ids()
        texts = ["".join(tiny.TOKENS[token] for token in ids[:n]) for n in range(len(ids) + 1)]
        stops = [sum(map(text.count, ("d", "bg", "fa", "</s>"))) for text in texts]
        ends = [n for n in range(3, len(texts)) if stops[n] > stops[n - 1]]
        assert ends == ([] if trajectory.truncated else [len(ids)]) and tiny.EOS not in ids[:-1]
        endings.add(len(ids) if trajectory.truncated else tiny.TOKENS[ids[-1]])
    assert endings >= {8, "</s>", "cd", "d"}
    (alone,), (other,) = worker.generate(requests[1:]), worker.generate([replace(requests[1], seed=2)])
    ids = [[t.ids() for t in group.trajectories] for group in (groups[1], alone, other)]
    assert ids[0] == ids[1] != ids[2] and alone.diagnostics["unique_trajectories"] > 24
    assert alone.prefilled == 48 * (len(requests[1].tokens) - 64)


def test_requests_join_and_leave_between_tokens_each_with_its_temperature(configure_vllm):
    config = configure_vllm("rollout={min_new_tokens: 12, max_new_tokens: 12}")
    engine, requests, temperatures = RolloutWorker(config).engine, long_requests(4), [0.5, 2.0, 0.0, 1.0]
    step, in_flight = engine.llm.llm_engine.step, []
    engine.llm.llm_engine.step = lambda: in_flight.append(engine.llm.llm_engine.get_num_unfinished_requests()) or step()
    calls = [engine.generate(one, SamplingParams(2, heat)) for one, heat in zip(requests, temperatures, strict=True)]
    left = asyncio.wait_for(engine.generate(requests[0], SamplingParams(3)), 1e-3)
    too_long = engine.generate(Request("long", np.full(600, 5), 0), SamplingParams(1))
    *groups, cancelled, refused = run(*(after(2 * at, call) for at, call in enumerate(calls)), left, too_long)
    assert isinstance(cancelled, TimeoutError) and "vLLM refuses prompt 'long'" in str(refused)
    assert 8 in in_flight and in_flight[-1] == 2 and not engine.llm.llm_engine.has_unfinished_requests()
    for group, temperature in zip(groups, temperatures, strict=True):
        plain.assert_scored_as(plain.load(config.model.path), [group], temperature or 1, tolerance=1e-3)
    (turns,) = run(episode(engine, 0, prompt=requests[1].tokens))
    assert [turn.prefilled for turn in turns] == [72 - 64, 85 - 64, 98 - 96]  # its cache has whole blocks of 32


@pytest.mark.parametrize("lora", ["lora.rank=0", "lora={rank: 8, alpha: 64}"])
def test_weights_change_in_the_middle_of_a_completion(configure_vllm, lora):
    lengths = "rollout={min_new_tokens: 11, max_new_tokens: 12}"
    job, requests = LocalJob(configure_vllm(lora, lengths, "sync={streaming: true, offset: 2}")), long_requests(2)
    engine, versions = job.rollout.engine, {}
    for version in range(3):
        versions[version] = [{name: array.copy() for name, array in bucket.items()} for bucket in job.learner.weights()]
        groups = job.rollout.generate(requests)
        job.train(groups, random_rewards(groups, version))
    calls = (engine.generate(request, SamplingParams(3)) for request in requests)
    *groups, _ = run(*calls, loading(engine, {version: versions[version] for version in (1, 2)}, every=4))
    trajectories = [trajectory for group in groups for trajectory in group.trajectories]
    assert all(
        set(t.versions) == {0, 1, 2} and len(t.ids()) == 12 and tiny.EOS not in t.ids()[:-1] for t in trajectories
    )
    policy = job.learner.policy
    packed = policy.pack(trajectories, 4096)
    (micro,), table, sampled_by = (
        packed.micro_batches,
        packed.tables["text"],
        np.concatenate([t.versions for t in trajectories]),
    )
    rows = micro.rows["text"]
    for version, buckets in versions.items():
        with torch.no_grad():
            weights.load_buckets(policy.trained_parameters(), buckets)
            own = policy.heads()["text"].logprobs(policy(micro.tree)[micro.nodes["text"]], table.choices[rows])
        gaps, is_own = (own - table.sampler_logprobs[rows]).abs()[:, 0], torch.tensor(sampled_by)[rows] == version
        assert gaps[is_own].max() < 1e-3 and gaps[~is_own].max() > 0.01


def test_turns(configure_vllm, tmp_path):
    games.turns_keep_their_ids_and_only_they_are_trained(configure_vllm, tmp_path)


def test_an_agents_calls_have_limits_of_their_own(configure_vllm):
    sampling = "rollout={temperature: 12, group_size: 16, max_new_tokens: 8}"
    plan = make_plan(configure_vllm("rewards=[]", "env.agent=tests.programs:limited", sampling))
    (group,) = games.play(plan.config, [plan.train[0].request(0, with_row=True)])
    short, stopped = zip(
        *([s.steps["text"].choices[:, 0] for s in made.segments] for made in group.trajectories), strict=True
    )
    stops = [tiny.TOKENS.index(letter) for letter in "efgh"]
    assert max(map(len, short)) == 2 and max(map(len, stopped)) > 2
    assert any(ids[-1] in stops for ids in stopped) and not any(np.isin(ids[:-1], stops).any() for ids in stopped)
    assert [made.environment_reward for made in group.trajectories] == [0] * 16


def test_frames_are_sampled_among_the_codes_from_bounded_memory(configure_world, tmp_path):
    folder = worlds.write_model(tmp_path / "world", **WIDE)
    sampled = ("rollout={proposer: sample, temperature: 0.7, top_p: 0.9}", "eval.beams=1")
    plan = make_plan(configure_world(f"model.path={folder}", *sampled, *VLLM))
    job, (group, *_) = follows_the_learner(plan.config, requests_for(plan.train[:3]))
    assert {code for t in group.trajectories for code in t.ids("visual")} <= set(range(worlds.CODES))
    assert group.diagnostics["retained"][-1] == [1, 3, 4] and group.diagnostics["unique_trajectories"] == 4
    assert np.shape(group.pixels) == (4, 4, 16, 16, 3)
    assert len(job.rollout.generate(requests_for(plan.held_out[:1]), evaluation=True)[0].trajectories) == 1


@pytest.mark.parametrize(
    ("architecture", "override"),
    [("smolvlm", "model.train_vision=false"), ("qwen3_vl", "model.train_vision=true"), ("qwen2_vl", "lora.rank=8")],
)
def test_images(configure_seeing, tmp_path, architecture, override):
    folder = seeing.write_model(tmp_path / "model", architecture, head=32)
    plan = make_plan(configure_seeing(architecture, f"model.path={folder}", override, "rollout.temperature=2", *VLLM))
    job, groups = follows_the_learner(plan.config, requests := requests_for(plan.train))
    placeholder = job.learner.policy.processor.placeholder
    assert all(placeholder not in t.ids() for group in groups for t in group.trajectories)
    with pytest.raises(RunError, match="lays out the images of prompt 1 in other tokens"):
        job.rollout.generate([replace(requests[0], tokens=requests[0].tokens[1:])])


@pytest.mark.parametrize("shards", [1, 2])
def test_weights_that_lack_a_parameter_are_refused(configure_vllm, shards):
    job = LocalJob(configure_vllm(f"rollout.tensor_parallel={shards}"))
    with pytest.raises(RunError, match="lack 1 of"):
        job.rollout.load(1, [dict(list(next(job.learner.weights()).items())[1:])])


def test_a_parameter_that_vllm_did_not_get_is_noticed(configure_vllm):
    job = LocalJob(configure_vllm(architecture="qwen3"))
    tensors = [(n.removeprefix("model."), torch.tensor(a)) for n, a in next(job.learner.weights()).items()]
    missed = job.rollout.engine.llm.collective_rpc("take_weights", args=(tensors[:-1], [], False))
    assert missed == [["lm_head.weight"]]


def test_what_vllm_cannot_run_is_an_input_error(configure_vllm, configure, model):
    with pytest.raises(InputError, match=r"rollout\.vllm: vLLM did not start .*no_such_setting"):
        RolloutWorker(configure_vllm("rollout.vllm.no_such_setting=1"))
    folder = model(architectures=("OwnForCausalLM",))
    (folder / "config.json").write_text((folder / "config.json").read_text().replace("LlamaFor", "OwnFor"))
    with pytest.raises(InputError, match=r"rollout\.engine: vLLM .* does not know the architecture OwnForCausalLM"):
        RolloutWorker(configure(f"model.path={folder}", *VLLM))
    assert RolloutWorker(configure()).description == "torch (there is no GPU)"
