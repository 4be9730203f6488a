"""The torch engine as a server: whatever joins, leaves or is evicted, a request gets the plain model's numbers."""

import asyncio
from dataclasses import replace

import numpy as np
import pytest

from rlsys import InputError
from rlsys.rollout.engines.torch import token_loop
from rlsys.rollout.engines.torch.engine import TorchEngine
from rlsys.rollout.proposers.params import SamplingParams, Search, Turn
from rlsys.rollout.worker import RolloutWorker
from rlsys.training.plan import make_plan
from rlsys.trajectory import Request
from rlsys.utils.tensors import to_array
from tests import games, plain, tiny

# Windows and caps; sinks; a convolution; linear attention.
ARCHITECTURES = ["gemma2", "gpt_oss", "lfm2", "qwen3_5"]


@pytest.fixture
def start(configure, model):
    def engine(architecture="llama", rollout="", passes=4096):
        settings = f"model={{path: {model(architecture)}, kind: text, micro_batch_tokens: {passes}}}"
        return TorchEngine(configure(settings, f"rollout={{{rollout}}}"))

    return engine


async def after(steps, call):
    for _ in range(steps):
        await asyncio.sleep(0)
    return await call


async def episode(engine, member, turns=3, prompt=(0, *range(3, 16))):
    """Returns a group for each turn. Each observation is as long as the member's number."""
    tokens, groups = np.array(prompt), []
    for number in range(turns):
        request = Request(0, tokens, 0)
        groups.append(
            await after(3 * member, engine.generate(request, SamplingParams(1), Turn(member, member, number)))
        )
        tokens = np.concatenate([tokens, groups[-1].trajectories[0].ids(), [5] * (member + 1)])
    engine.forget(member)
    return groups


def run(*calls):
    async def together():
        return await asyncio.gather(*calls, return_exceptions=True)

    return asyncio.run(together())


def buckets_of(model):
    return [{f"model.{name}": to_array(parameter) for name, parameter in model.named_parameters()}]


def scaled_models(load, count):
    """By version, a model whose weights are larger than those of the one before."""
    models = {version: load() for version in range(count)}
    for version, model in models.items():
        for parameter in model.parameters():
            parameter.data *= 1 + version / 10
    return models


async def loading(engine, versions, every):
    """Gives a busy engine each of the `versions` in turn, after `every` steps."""
    for version, buckets in versions.items():
        await after(every, asyncio.sleep(0))
        engine.load(version, buckets)


def new_inputs(episodes):
    """The distinct tokens of the episodes that no decoding step has read, counted without the cache's help."""
    turns = [turn.trajectories[0].segments[0] for turns in episodes for turn in turns]
    prompts = {tuple(turn.tokens[: at + 1]) for turn in turns for at in range(turn.steps["text"].positions[0] + 1)}
    decoded = {tuple(turn.tokens[: at + 1]) for turn in turns for at in turn.steps["text"].positions[1:]}
    return len(prompts - decoded)


@pytest.mark.parametrize("architecture", [*ARCHITECTURES, "bloom"])
def test_requests_of_all_sorts_join_and_leave_between_tokens(start, model, architecture):
    engine, requests = start(architecture, "max_new_tokens: 14, max_sequences: 9", passes=6), tiny.requests(8)
    settings = [
        SamplingParams(4, 0.5),
        SamplingParams(1, 2.0),
        SamplingParams(4, search=Search(2)),
        SamplingParams(2, 0),
    ] * 2
    calls = [after(2 * at, engine.generate(*pair)) for at, pair in enumerate(zip(requests, settings, strict=True))]
    left = asyncio.wait_for(engine.generate(requests[3], SamplingParams(3)), 1e-3)
    *groups, turns, cancelled = run(*calls, episode(engine, 1), left)
    assert isinstance(cancelled, TimeoutError)
    stock = plain.load(model(architecture))
    plain.assert_scored_as(stock, turns)
    for request, params, group in zip(requests, settings, groups, strict=True):
        plain.assert_scored_as(stock, [group], params.temperature or 1)
        (alone,) = run(engine.generate(request, params))
        assert [t.ids() for t in group.trajectories] == [t.ids() for t in alone.trajectories]
    assert architecture == "bloom" or not engine.decoder.cache.pools


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_a_turn_computes_only_what_is_new_unless_it_was_evicted(start, model, architecture):
    roomy = start(architecture, "max_new_tokens: 5, min_new_tokens: 5")
    episodes = run(*(episode(roomy, member) for member in range(5)))
    assert sum(turn.prefilled for turns in episodes for turn in turns) == new_inputs(episodes)

    one_episode = roomy.decoder.cost(14 + 2 * 10, 5, 1) * roomy.cache_bytes
    tight = start(architecture, f"max_new_tokens: 5, min_new_tokens: 5, cache_gb: {1.1 * one_episode / 1e9:.12f}")
    write, sizes = tight.decoder.attend, []

    def attend(*arguments):
        sizes.append(sum(pool.nbytes for pair in tight.decoder.cache.pools.values() for pool in pair))
        return write(*arguments)

    tight.decoder.attend = attend
    evicted = run(*(episode(tight, member) for member in range(5)))
    assert sum(turn.prefilled for turns in evicted for turn in turns) > 1.5 * new_inputs(evicted)
    assert max(sizes) <= 1.1 * one_episode
    for turns in (*episodes, *evicted):
        plain.assert_scored_as(plain.load(model(architecture)), turns)


@pytest.mark.parametrize("architecture", ["llama", "qwen3_5"])
def test_requests_that_come_later_find_a_running_ones_prefix(start, architecture):
    engine, system = start(architecture, "min_new_tokens: 6"), [0, *range(3, 16)]
    requests = [Request(last, np.array([*system, last, 3]), 0) for last in (4, 5, 6, 6)]
    groups = run(*(after(at, engine.generate(request, SamplingParams(2))) for at, request in enumerate(requests)))
    # A recurrent layer's state is kept at a fork only once a second request has shown where that is.
    assert [group.prefilled for group in groups] == [16, 16 if architecture == "qwen3_5" else 2, 2, 0]


@pytest.mark.parametrize("architecture", ["llama", "qwen3_5"])
def test_nothing_that_is_kept_outlives_new_weights(start, model, architecture):
    engine, other = start(architecture), plain.load(model(architecture))
    (request,) = tiny.requests(1)
    (first,) = run(engine.generate(request, SamplingParams(1), Turn("kept", 0, 0)))
    for parameter in other.parameters():
        parameter.data *= 1.3
    engine.load(1, buckets_of(other))
    longer = replace(request, tokens=np.append(request.tokens, first.trajectories[0].ids()))
    (second,) = run(engine.generate(longer, SamplingParams(1), Turn("kept", 0, 1)))
    assert second.prefilled == len(longer.tokens)
    plain.assert_scored_as(other, [second])


@pytest.mark.parametrize("architecture", [*ARCHITECTURES, "bloom"])
def test_weights_change_in_the_middle_of_a_completion(start, model, architecture):
    engine = start(architecture, "max_new_tokens: 12, min_new_tokens: 11, max_sequences: 7")
    models = scaled_models(lambda: plain.load(model(architecture)), 3)
    calls = [engine.generate(request, SamplingParams(3)) for request in tiny.requests(3)]
    new_weights = loading(engine, {version: buckets_of(models[version]) for version in (1, 2)}, every=3)
    *groups, turns, _ = run(*calls, episode(engine, 0, turns=2), new_weights)
    assert [set(group.trajectories[0].versions) for group in groups] == [{0, 1, 2}, {0, 1, 2}, {2}]
    plain.assert_scored_by_version(models, [*groups, *turns])


def test_weights_change_in_the_middle_of_a_frame(configure_world):
    plan = make_plan(configure_world("rollout={proposer: sample, diversity_penalty: 0.1}"))
    engine, models = TorchEngine(plan.config), scaled_models(lambda: plain.load_for(plan.config), 4)
    new_weights = loading(engine, {version: buckets_of(models[version]) for version in (1, 2, 3)}, every=2)
    group, _ = run(engine.generate(plan.train[0].request(0), SamplingParams(3)), new_weights)
    assert set(group.trajectories[0].versions) == {0, 1, 2, 3}
    plain.assert_scored_by_version(models, [group])


def test_a_request_over_the_budget_is_refused_and_harms_no_other(start, model):
    engine, requests = start(rollout="cache_gb: 0.00005"), tiny.requests(4)
    long = Request("long", np.full(400, 5), 0)
    first, refused, *rest = run(*(engine.generate(one, SamplingParams(4)) for one in (requests[0], long, *requests)))
    assert isinstance(refused, InputError)
    assert "5e-05 GB is too little for prompt 'long', whose 400 tokens and 4 x 6 new ones may need" in str(refused)
    with pytest.raises(InputError, match="does not bound a model that runs separate sequences"):
        start("bloom", "cache_gb: 1")
    plain.assert_scored_as(plain.load(model()), [first, *rest])


def test_places_are_refilled_while_requests_wait_and_a_call_repeats_whatever_came_before(configure):
    worker = RolloutWorker(configure("rollout={max_sequences: 32, max_new_tokens: 80, temperature: 3}"))
    loop, choose, busy = worker.engine.loop, worker.engine.loop._choose, []

    def counting():
        busy.extend([len(worker.engine.decoder.hidden)] if loop.waiting else [])
        return choose()

    def logprobs(requests):
        groups = worker.generate(requests)
        return [t.segments[0].steps["text"].logprobs.tobytes() for group in groups for t in group.trajectories]

    loop._choose = counting
    first = logprobs(tiny.requests(32))
    assert max(busy) == 32 and np.mean(busy) > 0.85 * 32
    logprobs(tiny.requests(5, seed=1))
    assert logprobs(tiny.requests(32)) == first


def test_an_episode_waits_for_no_other(configure, tmp_path):
    """The first environment answers only once another episode has played all its turns."""
    (tmp_path / "mine.py").write_text(
        "import asyncio, itertools, threading, rlsys\nNUMBERS, ENDED = itertools.count(), threading.Event()\n"
        "asyncio.run(asyncio.sleep(0))\n"
        "class Game:\n  def __init__(self): self.number, self.turns = next(NUMBERS), 0\n"
        "  def step(self, text):\n    self.turns += 1\n    if self.turns == 3: ENDED.set()\n"
        "    return rlsys.Reply('a', self.number > 0 or ENDED.wait(20))"
    )
    plan = make_plan(configure(games.ONE_TOKEN, f"env={{fn: '{tmp_path}/mine.py:Game', max_turns: 3}}"))
    (group,) = games.play(plan.config, [plan.train[0].request(0, with_row=True)])
    assert [trajectory.environment_reward for trajectory in group.trajectories] == [3] * 4


@pytest.mark.parametrize("architecture", ["gemma2", "qwen3_5"])
@pytest.mark.parametrize("params", [SamplingParams(3), SamplingParams(4, search=Search(2, penalty=1.0))])
def test_requests_that_outgrow_the_cache_take_turns_and_choose_the_same(
    start, model, monkeypatch, architecture, params
):
    monkeypatch.setattr(token_loop, "_HEADROOM", 2)
    lengths, requests = "max_new_tokens: 24, min_new_tokens: 16", tiny.requests(4)
    roomy = start(architecture, lengths)
    expected = run(*(roomy.generate(request, params) for request in requests))
    tight = start(architecture, lengths)
    tight.decoder._most_slots = 140
    tight.decoder.clear()
    groups = run(*(tight.generate(request, params) for request in requests))
    assert sum(group.prefilled for group in groups) > 1.5 * sum(group.prefilled for group in expected)
    assert [t.ids() for g in groups for t in g.trajectories] == [t.ids() for g in expected for t in g.trajectories]
    plain.assert_scored_as(plain.load(model(architecture)), groups)
