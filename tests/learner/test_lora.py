import peft
import pytest
import torch
from safetensors.torch import load_file

from rlsys import InputError
from rlsys.learner.export import export_model
from rlsys.learner.storage import part_files
from rlsys.training.plan import make_plan
from tests import plain, tiny
from tests.local import LocalJob, random_rewards, save


def step(job, batch):
    job.sync()
    groups = job.rollout.generate(tiny.requests(3, batch))
    return groups, job.train(groups, random_rewards(groups, batch))[0]


def with_adapters(config, state):
    """The plain trainer, with W + alpha / rank x B A written out in place of peft."""
    oracle, scale = plain.Trainer(config), config.lora.alpha / config.lora.rank
    oracle.model.requires_grad_(False)
    oracle.parameters = {name: state[name, kind].clone().requires_grad_() for name, kind in state if kind == "weights"}
    for name in [name for name in oracle.parameters if ".lora_A." in name]:
        a, b = oracle.parameters[name], oracle.parameters[name.replace("_A.", "_B.")]
        layer = oracle.model.get_submodule(name.removeprefix("policy.model.").partition(".lora_A")[0])
        layer.register_forward_hook(lambda _, inputs, output, a=a, b=b: output + scale * inputs[0] @ a.T @ b.T)
    oracle.adam = torch.optim.AdamW(oracle.parameters.values(), config.optimizer.lr, eps=1e-3, weight_decay=0)
    return oracle


@pytest.mark.parametrize(("architecture", "stage"), [("llama", 0), ("gpt2", 1), ("qwen3", 2), ("llama", 3)])
def test_adapters_get_the_plain_update(configure, model, architecture, stage):
    layout = (f"cluster.learner.zero_stage={stage}", f"model.activation_checkpointing={stage > 1}")
    config = configure(f"model.path={model(architecture)}", "lora={rank: 3, alpha: 6}", *layout)
    job = LocalJob(config)
    oracle = with_adapters(config, job.state())
    for batch in range(3):
        groups, metrics = step(job, batch)
        expected = oracle.train(groups, random_rewards(groups, batch))
        assert [metrics["loss/total"], metrics["grad_norm"]] == pytest.approx(expected, rel=1e-3, abs=1e-5)
        assert metrics["policy/logprob_gap"] < 1e-4
        plain.assert_same_state(job.state(), oracle.state())
    assert metrics["reference/divergence"] > 0


def test_a_hundred_syncs_in_bf16_leave_the_base_weights_as_they_were(configure):
    job = LocalJob(configure("lora.rank=2", "model.precision=bf16"))
    before = {name: weight.clone() for name, weight in job.rollout.engine.policy.named_parameters()}
    for batch in range(100):
        step(job, batch) if batch % 20 == 0 else job.sync()
    for policy in (job.rollout.engine.policy, job.learner.policy):
        moved = {name for name, weight in policy.named_parameters() if not torch.equal(weight, before[name])}
        assert moved == {name for name in before if ".lora_" in name}


def test_only_adapters_are_stored_and_both_exports_give_the_trained_model(configure, tmp_path):
    job = LocalJob(config := configure("lora={rank: 2, targets: [q_proj, up_proj]}"))
    step(job, 0)
    counters, _ = save(job.learner, tmp_path)
    stored = {name: t for file in part_files(tmp_path, "weights") for name, t in load_file(file).items()}
    assert len(stored) == len(next(job.learner.weights())) == 8 and all(".lora_" in name for name in stored)
    assert make_plan(config).published == sum(tensor.numel() for tensor in stored.values())
    (other := LocalJob(config)).learner.restore(tmp_path, counters)
    plain.assert_same_state(other.state(), job.state(), tolerance=0)

    export_model(config, tmp_path, tmp_path / "adapter")
    export_model(config, tmp_path, tmp_path / "merged", merge=True)
    trajectory = step(job, 1)[0][0].trajectories[0]
    sampled = pytest.approx(trajectory.segments[0].steps["text"].logprobs[:, 0], abs=1e-4)
    adapted = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter")
    models = adapted, plain.load(tmp_path / "merged"), plain.load(config.model.path)
    assert [plain.forward(m, trajectory)[1].detach().numpy() == sampled for m in models] == [True, True, False]
    with pytest.raises(InputError, match="it is an adapter"):
        make_plan(configure(f"algorithm.reference.model={tmp_path / 'adapter'}"))


def test_a_layer_that_the_model_lacks_is_named(configure):
    with pytest.raises(InputError, match=r"lora\.targets: the model has no linear layer 'query'; it has down_proj"):
        make_plan(configure("lora={rank: 2, targets: [query]}"))
