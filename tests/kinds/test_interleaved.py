"""Text and bits in one trajectory, against the plain per-trajectory formula."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

from rlsys import InputError
from rlsys.data.dataset import demonstration
from rlsys.learner.export import export_model
from rlsys.rewards.arguments import RewardInputs
from rlsys.rollout.worker import RolloutWorker
from rlsys.training.plan import make_plan
from rlsys.trajectory import TEXT, VISUAL
from tests import drawing, plain, tiny
from tests.local import RL_PRESETS, LocalJob, random_rewards, requests_for, save
from tests.ranks import on_two_ranks

BEGIN, END = (tiny.TOKENS.index(token) for token in (drawing.BEGIN, drawing.END))


def load(folder):
    weights = {name: w.requires_grad_() for name, w in load_file(Path(folder, "bits.safetensors")).items()}
    return plain.load(folder), weights


def replay(policy, prompt, trajectory, size, temperature=1.0):
    """From the choices alone, by the rule for images. For each step: its kind, all log-probabilities, the chosen."""
    (model, weights), steps = policy, trajectory.segments[0].steps
    waiting = {kind: list(own.choices) for kind, own in steps.items()}
    inputs, taken = list(model.get_input_embeddings()(torch.tensor(prompt).long())), []
    left = size if prompt[-1] == BEGIN else 0
    while any(waiting.values()):
        kind = VISUAL if left else TEXT
        taken.append((kind, len(inputs) - 1, choice := torch.tensor(waiting[kind].pop(0)).long()))
        inputs.append(
            weights["embedding.weight"] @ (2.0 * choice - 1) if left else model.get_input_embeddings()(choice[0])
        )
        inputs += [model.get_input_embeddings()(torch.tensor(END))] * (left == 1)
        left = left - 1 if left else size * int(choice == BEGIN)
    output = model(inputs_embeds=torch.stack(inputs)[None], output_hidden_states=True, use_cache=False)
    bits = (output.hidden_states[-1][0] @ weights["head.weight"].T + weights["head.bias"]).unflatten(1, (-1, 2))
    for kind, at, choice in taken:
        every = ((bits[at] if kind == VISUAL else output.logits[0, at, None]).double() / temperature).log_softmax(-1)
        yield kind, every, every[range(len(choice)), choice]


def generate(worker, plan, count=4):
    return plan.train[:count], worker.generate(requests_for(plan.train[:count]))


@pytest.mark.parametrize(("architecture", "bits"), [("llama", 3), ("gemma2", 1024), ("bloom", 3)])
def test_rows_switch_on_their_own_and_record_the_models_probabilities(configure_drawing, architecture, bits):
    plan = make_plan(
        configure_drawing("rollout={group_size: 12, temperature: 2}", architecture=architecture, bits=bits)
    )
    policy, counts, unfinished = load(plan.config.model.path), set(), 0
    for prompt, group in zip(*generate(RolloutWorker(plan.config), plan), strict=True):
        offered, cut = RewardInputs(plan.config, prompt, group).lists(), []
        for trajectory, text, images in zip(
            group.trajectories, offered["completions"], offered["drawn_images"], strict=True
        ):
            steps, replayed = trajectory.segments[0].steps, list(replay(policy, prompt.tokens, trajectory, 2, 2))
            for kind, own in steps.items():
                np.testing.assert_allclose(own.logprobs, [c.detach() for k, _, c in replayed if k == kind], atol=2e-4)
            drawn, begun = trajectory.count(VISUAL), trajectory.ids().count(BEGIN) + (prompt.tokens[-1] == BEGIN)
            assert text.count("<image>") == len(images) == drawn // 2 and trajectory.count() <= 10
            assert not len(images) or np.array_equal(
                images[..., 0].reshape(-1, bits), steps[VISUAL].choices[: drawn // 2 * 2]
            )
            cut.append(begun > len(images))
            assert (trajectory.truncated and trajectory.count() == 10) or not cut[-1]
            counts.add(len(images))
        assert group.diagnostics["unfinished_images"] == np.mean(cut)
        unfinished += sum(cut)
    assert counts >= {0, 1, 2} and unfinished


def test_bits_are_drawn_with_their_probabilities(configure_drawing):
    plan = make_plan(configure_drawing("rollout={group_size: 2000, max_new_tokens: 1, top_k: 1}"))
    worker = RolloutWorker(plan.config)
    (group,), (greedy,) = (worker.generate(requests_for(plan.train[1:2]), evaluation=e) for e in (False, True))
    ((_, every, _),) = replay(load(plan.config.model.path), plan.train[1].tokens, group.trajectories[0], 2)
    ones = np.mean([trajectory.segments[0].steps[VISUAL].choices[0] for trajectory in group.trajectories], 0)
    np.testing.assert_allclose(ones, every[:, 1].exp().detach(), atol=0.04)
    assert greedy.trajectories[0].segments[0].steps[VISUAL].choices[0].tolist() == every.argmax(-1).tolist()


def the_gradient_is_that_of_the_plain_formula(rendezvous, configs):
    for config in configs:
        plan = make_plan(config)
        job = LocalJob(plan.config, rendezvous)
        prompts, groups = generate(job.rollout, plan, 3)
        job.train(groups, random_rewards(groups, 0))
        # The same groups are now stale, so their ratios are against the sampler's.
        before, rewards = job.state(), [np.random.default_rng(n).random(4).tolist() for n in range(3)]
        metrics, _ = job.train(groups, rewards)

        reference, (model, weights) = load(config.model.path), load(config.model.path)
        named = {f"policy.model.{n}": p for n, p in model.named_parameters()} | {
            f"policy.bits.{n}": p for n, p in weights.items()
        }
        for name, parameter in named.items():
            parameter.data = before[name, "weights"]
        losses, clipped = [], []
        for prompt, group, own in zip(prompts, groups, rewards, strict=True):
            for trajectory, reward in zip(group.trajectories, own, strict=True):
                advantage, steps = (reward - np.mean(own)) / (np.std(own, ddof=1) + 1e-6), []
                old = {kind: list(recorded.logprobs) for kind, recorded in trajectory.segments[0].steps.items()}
                both = (replay(policy, prompt.tokens, trajectory, 2) for policy in ((model, weights), reference))
                for (kind, every, chosen), (_, frozen, _) in zip(*both, strict=True):
                    ratio = (chosen - torch.tensor(old[kind].pop(0))).exp()
                    surrogate = torch.min(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage)
                    steps.append((0.5 * plain.full_divergence("jsd", every, frozen.detach()) - surrogate).mean())
                    clipped += ((ratio - 1).abs() > 0.2).tolist() * (kind == VISUAL)
                losses.append(torch.stack(steps).mean())
        (loss := torch.stack(losses).mean()).backward()
        assert 0.05 < np.mean(clipped) < 0.95 and metrics["visual/clip_fraction"] == pytest.approx(np.mean(clipped))
        assert metrics["loss/total"] == pytest.approx(loss.item(), abs=1e-5) and metrics["text/steps"]
        # With beta1 = 0, AdamW's first moment is the last gradient.
        ours = {key: value for key, value in job.state().items() if key[1] == "exp_avg"}
        plain.assert_same_state(ours, {(name, "exp_avg"): parameter.grad for name, parameter in named.items()})


def test_two_ranks_give_the_plain_gradient_with_some_bits_clipped(configure_drawing):
    common = ("optimizer={beta1: 0, max_grad_norm: 0}", "algorithm.reference.beta=0.5", "model.micro_batch_tokens=20")
    configs = [
        configure_drawing(
            *common, f"cluster.learner.zero_stage={stage}", f"algorithm.reference.payload={payload}", bits=bits
        )
        for stage, payload, bits in [(0, "logits", 3), (2, "logits", 1024), (3, "hidden", 3)]
    ]
    on_two_ranks(the_gradient_is_that_of_the_plain_formula, configs)


@pytest.mark.parametrize("name", RL_PRESETS)
def test_every_objective_moves_the_bits_towards_the_reward(configure_drawing, name):
    plan = make_plan(configure_drawing(f"algorithm.name={name}", "rollout={group_size: 16, max_new_tokens: 3}"))
    job, inked = LocalJob(plan.config), []
    for batch in range(8):
        job.sync()
        groups = job.rollout.generate([replace(requests_for(plan.train[1:2])[0], seed=batch)])
        inked.append(drawing.ink(groups[0].pixels))
        assert job.train(groups, inked[-1:])[0]["policy/logprob_gap"] < 1e-4
    assert np.mean(inked[-2:]) > np.mean(inked[:2]) + 0.1


def test_supervised_steps_are_the_text_and_the_bits_but_no_forced_token(configure_drawing, tmp_path):
    bits = np.array([[[1, 0, 0], [1, 1, 0]], [[0, 0, 1], [0, 1, 0]]], np.uint8)
    for number, image in enumerate(bits):
        Image.fromarray(255 * image).save(tmp_path / f"{number}.png")
    rows = [{"prompt": "a", "completion": "e<image><image>f", "completion_images": ["0.png", "1.png"]}]
    rows += [{"prompt": "ag", "completion": "<image>", "completion_images": "1.png"}]
    plan = make_plan(
        configure_drawing(f"data.train={tiny.write_rows(tmp_path / 'rows.jsonl', rows)}", "algorithm.name=sft")
    )
    groups, policy = [demonstration(prompt, plan.config, 0) for prompt in plan.train], load(plan.config.model.path)
    first, second = (group.trajectories[0] for group in groups)
    assert ["".join(tiny.TOKENS[t] for t in own.ids()) for own in (first, second)] == ["eggf</s>", "</s>"]
    assert np.array_equal(first.segments[0].steps[VISUAL].choices, bits.reshape(4, 3))
    steps = [
        c.mean().item()
        for p, t in zip(plan.train, (first, second), strict=True)
        for *_, c in replay(policy, p.tokens, t, 2)
    ]
    assert LocalJob(plan.config).train(groups, [[0.0]] * 2)[0]["loss/total"] == pytest.approx(-np.mean(steps), abs=1e-5)

    rows[0]["completion_images"].pop()
    with pytest.raises(InputError, match="row 1: the completion has 2 <image> tags, and completion_images has 1"):
        make_plan(
            configure_drawing(f"data.train={tiny.write_rows(tmp_path / 'rows.jsonl', rows)}", "algorithm.name=sft")
        )


def test_a_users_layers_on_a_plain_model_are_trained_and_exported(configure_drawing, model, tmp_path):
    own = f"interleaved={{layers: {drawing.__file__}:layers, begin_token: g, end_token: h}}"
    plan = make_plan(configure_drawing(f"model.path={model()}", own, "algorithm.reference.payload=hidden"))
    job = LocalJob(plan.config)
    groups = generate(job.rollout, plan)[1]
    metrics = job.train(groups, random_rewards(groups, 0))[0]
    assert metrics["visual/divergence"] < 1e-6 and metrics["policy/logprob_gap"] < 1e-4
    job.sync()
    save(job.learner, tmp_path)
    export_model(plan.config, tmp_path, tmp_path / "model")
    again = RolloutWorker(make_plan(configure_drawing(f"model.path={tmp_path}/model", own)).config)
    torch.testing.assert_close(again.engine.policy.state_dict(), job.rollout.engine.policy.state_dict())
    with pytest.raises(InputError, match=r"bits.safetensors is damaged, or does not fit interleaved.layers"):
        RolloutWorker(make_plan(configure_drawing(f"model.path={tmp_path}/model")).config)
    with pytest.raises(InputError, match=r"interleaved.layers: .*\[steps, 6\]; for 3 steps they gave .* \[3, 3\]"):
        RolloutWorker(make_plan(configure_drawing(own, "interleaved.layers_args={outputs: 1}")).config)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("interleaved.codec_args.bits=4", r"interleaved.bits: .*interleaved.json has 3, but the codec has 4"),
        ("interleaved.steps=5", "interleaved.steps: this config has 5, but"),
        ("interleaved.codec_args.fault=flat", r"interleaved.codec: decode must return floats \[1, 3, height, width\]"),
        ("interleaved.codec=null", "interleaved.codec: is required"),
        ("rollout.proposer=beam", "rollout.proposer: a step of bits"),
        ("model.kind=text", "interleaved.codec: is for model.kind interleaved, and this model's is text"),
        ("model.train_vision=true", "model.train_vision: is for model.kind vision_language"),
    ],
)
def test_what_does_not_fit_is_refused_with_its_key(configure_drawing, override, message):
    with pytest.raises(InputError, match=message):
        make_plan(configure_drawing(override))


def test_an_interleaved_model_is_not_taken_for_text(configure, configure_drawing):
    with pytest.raises(InputError, match=r"model\.kind: is text, but .* holds"):
        make_plan(configure(f"model.path={configure_drawing().model.path}", "model.kind=text"))
