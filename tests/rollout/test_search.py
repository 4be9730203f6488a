from dataclasses import replace
from functools import cache, partial

import numpy as np
import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from rlsys import RunError
from rlsys.rollout.engines.torch import cached_decoder
from rlsys.rollout.engines.torch.decoder import Arrival
from rlsys.rollout.worker import RolloutWorker
from rlsys.trajectory import VISUAL
from tests import plain, plain_search, tiny, worlds

NEAR_TIE = 1e-4
load = cache(plain.load)


def plain_video_search(folder, scene, recent, temperature=1.0, **options):
    def predict(tokens):
        prefix = plain_search.frame_prefix(scene, tokens, recent)
        return plain_search.next_logprobs(load(folder), prefix, worlds.CODES, temperature)

    size = len(scene.anchor)
    return plain_search.search(predict, scene.horizon * size, frame=size, **options)


def assert_same(group, beams, kind):
    assert [trajectory.ids(kind) for trajectory in group.trajectories] == [beam.tokens for beam in beams]
    for trajectory, beam in zip(group.trajectories, beams, strict=True):
        recorded = np.concatenate([segment.steps[kind].logprobs[:, 0] for segment in trajectory.segments])
        np.testing.assert_allclose(recorded, beam.logprobs, atol=1e-4)
    assert group.diagnostics["search_scores"] == pytest.approx([beam.score for beam in beams], abs=1e-3)
    assert group.diagnostics["model_log_scores"] == pytest.approx([sum(beam.logprobs) for beam in beams], abs=1e-3)


@settings(max_examples=30)
@given(
    architecture=st.sampled_from(["llama", "gemma2", "mistral", "bloom"]),
    shape=st.tuples(st.integers(1, 3), st.integers(1, 5), st.integers(1, 3)),
    search=st.tuples(st.integers(1, 3), st.integers(1, 3), st.sampled_from([0, 0.1, 1.5, 30])),
    recent=st.integers(1, 3),
    budget=st.sampled_from([1, 30, 4096]),
    spare=st.sampled_from([1, 32]),
    seed=st.integers(0, 1000),
)
def test_grouped_search_agrees_with_an_uncached_one(world, architecture, shape, search, recent, budget, spare, seed):
    """Several scenes at once; windowed and capped attention; a stock cache; a cache that fills up and is collected."""
    (groups, beams, penalty), folder, scenes = search, world(architecture), worlds.scenes(*shape, seed)
    rollout = {"group_size": groups, "beams": beams, "diversity_penalty": penalty, "temperature": 0.8}
    config = worlds.bare_config(folder, recent=recent, proposer="grouped_beam", **rollout)
    config.model.micro_batch_tokens = budget
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cached_decoder, "_SPARE_TOKENS", spare)
        found = RolloutWorker(config, pixels=False).generate(worlds.requests(scenes))
    for scene, group in zip(scenes, found, strict=True):
        state, parents, margin = plain_video_search(
            folder, scene, recent, 0.8, groups=groups, beams=beams, penalty=penalty
        )
        assume(margin > NEAR_TIE)
        assert_same(group, [own[0] for own in state], VISUAL)
        assert group.diagnostics["parents"] == parents
        tokens, size = group.trajectories[-1].ids(VISUAL), len(scene.anchor)
        for frame, segment in enumerate(group.trajectories[-1].segments, 1):
            assert segment.tokens.tolist() == plain_search.frame_prefix(scene, tokens[: frame * size - 1], recent)


def test_beam_is_one_group_that_returns_its_best_half(world):
    scenes = worlds.scenes(2)
    worker = RolloutWorker(worlds.bare_config(world(), proposer="beam", group_size=4), pixels=False)
    for scene, group in zip(scenes, worker.generate(worlds.requests(scenes)), strict=True):
        assert_same(group, plain_video_search(world(), scene, 2, groups=1, beams=8)[0][0][:4], VISUAL)
        assert group.diagnostics["unique_trajectories"] == 4


def test_evaluation_commits_the_best_of_four_beams_after_each_frame(world):
    scenes = worlds.scenes(6)
    found = RolloutWorker(worlds.bare_config(world()), pixels=False).generate(worlds.requests(scenes), evaluation=True)
    search = partial(plain_video_search, world(), recent=2, groups=1, beams=4)
    for scene, group in zip(scenes, found, strict=True):
        assert_same(group, search(scene, commit=True)[0][0], VISUAL)
    assert [g.trajectories[0].ids(VISUAL) for g in found] != [search(scene)[0][0][0].tokens for scene in scenes]


@pytest.mark.parametrize("architecture", ["llama", "bloom"])
def test_sampled_frames_are_codes_with_the_models_own_probabilities(world, architecture):
    scenes = worlds.scenes(3)
    config = worlds.bare_config(world(architecture), group_size=4, temperature=1.5, top_k=5)
    for scene, group in zip(scenes, RolloutWorker(config, pixels=False).generate(worlds.requests(scenes)), strict=True):
        assert group.diagnostics["unique_trajectories"] == 4
        for trajectory in group.trajectories:
            tokens = trajectory.ids(VISUAL)
            prefixes = (plain_search.frame_prefix(scene, tokens[:at], 2) for at in range(len(tokens)))
            every = [plain_search.next_logprobs(load(world(architecture)), p, worlds.CODES, 1.5) for p in prefixes]
            recorded = np.concatenate([segment.steps[VISUAL].logprobs[:, 0] for segment in trajectory.segments])
            np.testing.assert_allclose(recorded, np.array(every)[range(len(tokens)), tokens], atol=1e-4)


def test_only_new_and_distinct_tokens_are_computed(world):
    """With no penalty the four groups of one beam are the same, so a prefill is that of one history."""
    config = worlds.bare_config(world(), proposer="grouped_beam", group_size=4, beams=1, diversity_penalty=0)
    worker, seen, (scene,) = RolloutWorker(config, pixels=False), [], worlds.scenes(1, horizon=4, size=3)
    worker.engine.policy.model.get_input_embeddings().register_forward_pre_hook(
        lambda _, ids: seen.append(ids[0].numel())
    )
    (group,) = worker.generate(worlds.requests([scene]))
    before, after = (segment.tokens[:17] for segment in group.trajectories[0].segments[2:])
    forgotten = 17 - int(np.flatnonzero(before != after)[0])
    # Context, anchor and action; two codes for each row; the last code and an action; once the window slides, its rest.
    assert seen == [7, 4, 4, 3, 4, 4, 3, 4, 4, forgotten, 4, 4] and 5 < forgotten <= 10


@torch.inference_mode()
def test_a_reorder_moves_no_key_and_a_prompt_is_held_once(world):
    decoder = RolloutWorker(worlds.bare_config(world()), pixels=False).engine.decoder
    assert decoder.join([Arrival([np.arange(16)] * 4)]) == [16]
    decoder.advance(np.arange(4))
    pools = [pool for pair in decoder.cache.pools.values() for pool in pair]
    before = [pool[:21].clone() for pool in pools]  # the padding, the prompt, and a token of each row
    decoder.select(np.array([3, 3, 0, 1]))
    decoder.advance(np.arange(4))
    assert [id(pool) for pair in decoder.cache.pools.values() for pool in pair] == list(map(id, pools))
    assert all(len(new) == 25 and torch.equal(old, new[:21]) for old, new in zip(before, pools, strict=True))


@pytest.mark.parametrize("architecture", ["llama", "gemma2", "gpt2", "qwen3_5", "bloom", "mamba"])
@pytest.mark.parametrize(("proposer", "groups", "beams"), [("grouped_beam", 3, 2), ("beam", 1, 6)])
def test_text_beams_that_end_stop_growing_and_keep_their_score(configure, model, architecture, proposer, groups, beams):
    rollout = f"proposer: {proposer}, group_size: 3, diversity_penalty: 2, min_new_tokens: 1, max_new_tokens: 7"
    worker = RolloutWorker(configure(f"model={{path: {model(architecture)}, kind: text}}", f"rollout={{{rollout}}}"))
    ends = worker.engine.format.completions.tokenizer.end_ids = [1, 4, 9, 12]
    requests, lengths = tiny.requests(5), set()
    for request, group in zip(requests, worker.generate(requests), strict=True):

        def predict(tokens, prompt=request.tokens):
            return plain_search.next_logprobs(load(model(architecture)), [*prompt.tolist(), *tokens])

        state = plain_search.search(predict, 7, groups, beams, 2, ends, shortest=1)[0]
        expected = [beam for own in state for beam in own[: 3 // groups]]
        assert_same(group, expected, "text")
        assert [t.truncated for t in group.trajectories] == [not beam.ended for beam in expected]
        lengths |= {len(beam.tokens) for beam in expected}
    assert len(lengths) > 1


def test_beam_search_of_text_is_transformers_own(configure, model):
    worker, requests = RolloutWorker(configure("eval.beams=3", "rollout.min_new_tokens=6")), tiny.requests(4)
    for request, group in zip(requests, worker.generate(requests, evaluation=True), strict=True):
        options = {"max_new_tokens": 6, "min_new_tokens": 6, "do_sample": False, "num_beams": 3, "length_penalty": 0}
        expected = load(model()).generate(torch.tensor(request.tokens)[None].long(), **options)
        assert group.trajectories[0].ids() == expected[0, len(request.tokens) :].tolist()


def test_a_search_never_pads_a_group_with_impossible_candidates(world):
    worker = RolloutWorker(worlds.bare_config(world(), proposer="beam", group_size=8), pixels=False)
    (scene,) = worlds.scenes(1, horizon=2, size=1)
    assert worker.generate(worlds.requests([scene]))[0].diagnostics["unique_trajectories"] == 8
    with pytest.raises(RunError, match="fewer different candidates"):
        worker.generate(worlds.requests([replace(scene, actions=scene.actions[:2])]))
