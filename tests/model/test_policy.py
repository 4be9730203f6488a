import numpy as np
import pytest
import torch
import transformers

from rlsys import InputError
from rlsys.config.schema import Config, ModelConfig
from rlsys.model.loading import load_policy, read_policy
from rlsys.model.probes import Float32Arithmetic, probe
from rlsys.model.tree import blockwise_attention as tree_attention
from rlsys.model.tree.packing import Direction
from rlsys.objectives import score_logits
from rlsys.trajectory import TEXT
from tests import plain, tiny
from tests.model.test_head import PeakMemory

EVERY_ARCHITECTURE = [*tiny.ARCHITECTURES, *tiny.FAMILIES, *tiny.SEPARATE]


def trajectories():
    """Two prompts that start alike and a lone one, with repeated and forking completions."""
    rng = np.random.default_rng(0)
    prompts = [[0, 4, 5, 6, 7, 8, 9], [0, 4, 5, 9, 3], [6]]
    completions = [[3, 4, 5, 1], [3, 4, 5, 1], [3, 4, 9], [1], rng.integers(3, 16, 12).tolist()]
    return [tiny.completion(prompt, chosen) for prompt in prompts for chosen in completions]


def score(policy, budget, mix):
    packed, head = policy.pack(trajectories(), budget), policy.heads(0.7)[TEXT]
    logprobs = torch.zeros(len(packed.tables[TEXT]))
    losses = {}
    for direction, micro in packed.schedule():
        rows = micro.rows[TEXT]

        def chunk_loss(chunk, logits, rows=rows):
            scores = score_logits(logits, packed.tables[TEXT].choices[rows[chunk]]).logprobs[:, 0]
            logprobs[rows[chunk]] = scores.detach()
            return (scores * mix[rows[chunk]]).sum()

        if direction is Direction.FORWARD:
            losses[micro] = head.loss(policy(micro.tree, micro.link)[micro.nodes[TEXT]], chunk_loss)
        else:
            losses.pop(micro).backward()
            micro.link.release()
    return logprobs


@pytest.mark.parametrize("architecture", EVERY_ARCHITECTURE)
@pytest.mark.parametrize(("budget", "recompute"), [(4096, False), (12, True)])
def test_log_probabilities_and_gradients_are_the_plain_forward_passs(
    model, monkeypatch, architecture, budget, recompute
):
    monkeypatch.setitem(tree_attention._BLOCK, "cpu", 7)
    policy = load_policy(Config(model=ModelConfig(str(model(architecture)), "text")))
    stock = plain.load(model(architecture))
    assert policy.shares_prefixes == (architecture not in tiny.SEPARATE), policy.separate_because
    if recompute:
        policy.checkpoint_activations()
    expected = torch.cat([plain.forward(stock, trajectory, 0.7)[1] for trajectory in trajectories()]).float()
    mix = torch.randn(len(expected), generator=torch.Generator().manual_seed(0))
    (expected * mix).sum().backward()

    torch.testing.assert_close(score(policy, budget, mix), expected.detach(), atol=1e-4, rtol=1e-5)
    for (name, ours), theirs in zip(policy.model.named_parameters(), stock.parameters(), strict=True):
        assert (ours.grad - theirs.grad).norm() <= 1e-4 * theirs.grad.norm() + 1e-4, name


def test_a_shared_prefix_is_embedded_once(model):
    policy, seen = load_policy(Config(model=ModelConfig(str(model())))), []
    policy.model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: seen.append(ids[0].numel()))
    group = [tiny.completion([0] + [5] * 99, [first, 4, 4, 4]) for first in range(3, 11)]
    policy(policy.pack(group, 4096).micro_batches[0].tree)
    assert seen == [100 + 8 * 3]


def test_activation_checkpointing_keeps_less(model):
    def saved_elements(recompute):
        policy, sizes = load_policy(Config(model=ModelConfig(str(model())))), []
        if recompute:
            policy.checkpoint_activations()
        with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.numel()) or x, lambda x: x):
            policy(policy.pack(trajectories(), 4096).micro_batches[0].tree)
        return sum(sizes)

    assert saved_elements(True) < saved_elements(False) / 4


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("change", [lambda x: 30 * (x / 30).tanh(), lambda x: x * 0.92, lambda x: x * 0.995])
def test_an_unknown_head_is_refused(model, monkeypatch, precision, change):
    forward = transformers.LlamaForCausalLM.forward

    def changed(*args, **kwargs):
        output = forward(*args, **kwargs)
        output.logits = change(output.logits)
        return output

    monkeypatch.setattr(transformers.LlamaForCausalLM, "forward", changed)
    with pytest.raises(InputError, match=r"model\.path: LlamaForCausalLM changes its logits"):
        load_policy(Config(model=ModelConfig(str(model()), precision=precision)))


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_slight_mixing_outside_attention_is_noticed(model, monkeypatch, precision):
    mlp = transformers.models.llama.modeling_llama.LlamaMLP
    forward = mlp.forward
    monkeypatch.setattr(mlp, "forward", lambda self, x: forward(self, x + 0.005 * x.cumsum(1)))
    assert "differ" in load_policy(Config(model=ModelConfig(str(model()), precision=precision))).separate_because


@pytest.mark.parametrize("architecture", EVERY_ARCHITECTURE)
def test_probes_judge_a_bf16_model_as_in_float32_and_leave_it_as_it_was(model, architecture):
    config = Config(model=ModelConfig(str(model(architecture)), "text", "bf16"))
    policy, stored = load_policy(config), read_policy(config, torch.bfloat16)
    assert policy.shares_prefixes == (architecture not in tiny.SEPARATE), policy.separate_because
    for tensors in (torch.nn.Module.named_parameters, torch.nn.Module.named_buffers):
        torch.testing.assert_close(dict(tensors(policy)), dict(tensors(stored)), rtol=0, atol=0)


def test_float32_arithmetic_is_that_of_the_converted_model(model):
    stock, tokens = plain.load(model()).bfloat16(), torch.tensor([[0, 4, 5, 6]])
    with torch.no_grad():
        with Float32Arithmetic():
            logits = stock(tokens).logits
        torch.testing.assert_close(logits, stock.float()(tokens).logits)


def test_probes_hold_one_layers_matrix_in_float32_and_never_the_embedding(model):
    folder = model(vocab_size=20_000, hidden_size=256, intermediate_size=1024, tie_word_embeddings=False)
    policy = read_policy(Config(model=ModelConfig(str(folder))), torch.bfloat16)
    weights = sum(parameter.nbytes for parameter in policy.parameters())
    with PeakMemory(ignored=policy.parameters()) as memory:
        probe(policy, Config().kind)
    assert 256 * 1024 * 4 < memory.peak < weights / 4
