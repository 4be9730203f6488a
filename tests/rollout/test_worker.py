from dataclasses import replace

import numpy as np
import pytest
import torch

from rlsys import RunError
from rlsys.rollout.proposers.sampling import draw
from rlsys.rollout.worker import RolloutWorker
from rlsys.utils.tensors import to_array
from tests import plain, tiny


def trajectories(groups):
    return [trajectory for group in groups for trajectory in group.trajectories]


@pytest.mark.parametrize("architecture", [*tiny.ARCHITECTURES, *tiny.FAMILIES, *tiny.SEPARATE])
def test_recorded_log_probabilities_are_the_models_own(configure, model, monkeypatch, architecture):
    """With rows that join and leave, prefill in several passes, and settings that shape the proposal."""
    config = configure(
        f"model={{path: {model(architecture)}, kind: text, micro_batch_tokens: 7}}",
        "rollout={temperature: 0.6, top_p: 0.95, top_k: 12, min_new_tokens: 2, max_new_tokens: 40, max_sequences: 12}",
    )
    worker = RolloutWorker(config)
    worker.engine.format.completions.tokenizer.end_ids = [1, 4, 9, 12]  # so that any random weights end often
    groups = worker.generate(tiny.requests(6))
    assert len({trajectory.count() for trajectory in trajectories(groups)}) > 2
    plain.assert_scored_as(plain.load(model(architecture)), groups, 0.6)


def test_greedy_evaluation_is_transformers_own(configure, model):
    stock, requests = plain.load(model()), tiny.requests(6)
    for request, group in zip(requests, RolloutWorker(configure()).generate(requests, evaluation=True), strict=True):
        expected = stock.generate(torch.tensor(request.tokens)[None].long(), max_new_tokens=6, do_sample=False)
        assert [t.ids() for t in group.trajectories] == [expected[0, len(request.tokens) :].tolist()]


def test_prompts_are_computed_once_and_finished_rows_leave(configure):
    worker, seen = RolloutWorker(configure("rollout.max_new_tokens=30", "rollout.temperature=3")), []
    worker.engine.policy.model.get_input_embeddings().register_forward_pre_hook(
        lambda _, ids: seen.append(ids[0].numel())
    )
    requests = tiny.requests(4)
    lengths = np.array([trajectory.count() for trajectory in trajectories(worker.generate(requests))])
    assert seen[0] == len({tuple(r.tokens[: n + 1]) for r in requests for n in range(len(r.tokens))})
    assert seen[1:] == [(lengths > step).sum() for step in range(1, lengths.max())] and seen[-1] < 8


def test_a_group_depends_on_its_seed_and_not_on_its_neighbours(configure):
    worker, requests = RolloutWorker(configure()), tiny.requests(4)

    def ids(requests):
        return [trajectory.ids() for trajectory in trajectories(worker.generate(requests))]

    assert ids(requests) == [row for request in requests for row in ids([request])]
    assert ids(requests) != ids([replace(request, seed=request.seed + 50) for request in requests])


def test_the_end_token_is_a_step_although_it_is_also_the_pad_token(configure):
    config = configure("rollout={group_size: 32, min_new_tokens: 2, temperature: 5}")
    found = trajectories(RolloutWorker(config).generate(tiny.requests(2)))
    assert {t.truncated for t in found} == {True, False}
    for trajectory in found:
        ids = trajectory.ids()
        assert tiny.EOS not in ids[:-1] and "</s>" not in trajectory.text
        assert (ids[-1] != tiny.EOS) == trajectory.truncated
        assert len(ids) == 6 if trajectory.truncated else len(ids) >= 3


def test_stop_strings_end_a_completion_inside_and_across_tokens(configure):
    stops = ("d", "e", "bg", "hf", "fa")
    settings = "group_size: 128, max_new_tokens: 20, temperature: 5"
    free, stopped = (
        trajectories(RolloutWorker(configure(f"rollout={{{settings}, stop: {stop}}}")).generate(tiny.requests(2)))
        for stop in ([], list(stops))
    )
    ended_by = set()
    for whole, cut in zip(free, stopped, strict=True):
        pieces = [tiny.TOKENS[token] for token in whole.ids()]
        texts = ["".join(pieces[: n + 1]) for n in range(len(pieces))]
        length = next((n + 1 for n, text in enumerate(texts) if any(stop in text for stop in stops)), None)
        assert cut.ids() == whole.ids()[:length]
        if length:
            assert not cut.truncated and cut.text.endswith(stops) and whole.text.startswith(cut.text)
            ended_by.add(pieces[length - 1])
    assert ended_by >= {"e", "cd", "f", "ab"}


def test_new_weights_give_what_a_fresh_model_gives(configure, model):
    """The embeddings are tied, and the prompts were seen before."""
    worker, other = RolloutWorker(configure()), plain.load(model(spread=0.3))
    worker.generate(tiny.requests(2))
    bucket = {f"model.{name}": to_array(parameter) for name, parameter in other.named_parameters()}
    worker.load(7, [bucket])
    groups = worker.generate(tiny.requests(2))
    assert groups[0].version == 7
    plain.assert_scored_as(other, groups)
    with pytest.raises(RunError, match="lack 1 of"):
        worker.load(8, [dict(list(bucket.items())[1:])])
    worker.load(9, [{name: array * np.nan for name, array in bucket.items()}])
    with pytest.raises(RunError, match="not finite"):
        worker.generate(tiny.requests(2))


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [0.1, 0.5, 0, 0.15, 0.25, 0]),
        ({"top_p": 0.7}, [0, 2 / 3, 0, 0, 1 / 3, 0]),
        ({"top_p": 0.01}, [0, 1, 0, 0, 0, 0]),
        ({"top_k": 3}, [0, 5 / 9, 0, 1.5 / 9, 2.5 / 9, 0]),
        ({"top_k": 99, "top_p": 0.8}, [0, 5 / 9, 0, 1.5 / 9, 2.5 / 9, 0]),
    ],
)
def test_draws_follow_the_distribution(options, expected):
    uniforms = torch.cat([torch.arange(10_000) / 10_000, torch.tensor([1 - 2**-24])])
    logits = torch.tensor([0.1, 0.5, 0, 0.15, 0.25, 0]).log().expand(len(uniforms), -1)
    shares = torch.bincount(draw(logits, uniforms, **options), minlength=6) / len(uniforms)
    assert shares.tolist() == pytest.approx(expected, abs=1e-3)
    assert [share == 0 for share in shares] == [share == 0 for share in expected]
