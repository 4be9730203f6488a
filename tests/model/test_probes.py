"""Separate sequences are for models that need them. A fault in rlsys must raise."""

import pytest
import torch
import transformers

from rlsys.config.schema import Config, ModelConfig
from rlsys.errors import InputError
from rlsys.kinds.vision_language import tower
from rlsys.kinds.vision_language.policy import VisionLanguagePolicy
from rlsys.model.loading import load_policy
from rlsys.model.policy import Policy
from rlsys.model.probes import probe
from rlsys.model.tree import attention
from rlsys.model.tree.blockwise_attention import TreeAttention
from rlsys.model.tree.prefix_tree import PrefixTree
from tests import seeing

SIZES = {"vocab_size": 32, "hidden_size": 32, "num_hidden_layers": 2, "intermediate_size": 48, "pad_token_id": None}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.2}
FAULTS = [
    (TypeError, lambda *_: torch.compile(abs, no_such_argument=1)),
    (AttributeError, lambda *_: torch.ones(1).no_such_attribute),
    (AttributeError, lambda *_: None.dtype),
    (AttributeError, lambda *_: attention._mask().no_such_attribute),
    (AttributeError, lambda *_: transformers.modeling_outputs.BaseModelOutputWithPast().no_such_attribute),
    (KeyError, lambda *_: {}["inputs_embeds"]),
    (ValueError, lambda *_: int("a")),
]


@pytest.fixture(scope="module")
def vision_config(tmp_path_factory):
    folder = seeing.write_model(tmp_path_factory.mktemp("qwen2_vl"), "qwen2_vl")
    return Config(model=ModelConfig(str(folder), "vision_language"))


@pytest.mark.parametrize(("kind", "fault"), FAULTS)
def test_a_fault_in_our_attention_is_raised(model, monkeypatch, kind, fault):
    monkeypatch.setattr(TreeAttention, "attend", fault)
    with pytest.raises(kind, match="tried LlamaForCausalLM on a prefix tree"):
        load_policy(Config(model=ModelConfig(str(model()))))


@pytest.mark.parametrize(("kind", "fault"), FAULTS)
@pytest.mark.parametrize(("owner", "name"), [(tower, "encode"), (VisionLanguagePolicy, "positions")])
def test_a_fault_in_our_image_code_is_raised(vision_config, monkeypatch, owner, name, kind, fault):
    monkeypatch.setattr(owner, name, fault)
    with pytest.raises(kind, match="on a prefix tree"):
        load_policy(vision_config)


@pytest.mark.parametrize(
    ("architecture", "reason"),
    [
        ("doge", "its layers compute with their attention mask"),
        ("diffllama", "its layers do not each attend once"),
    ],
)
def test_a_model_that_cannot_use_our_attention_runs_separate_sequences(architecture, reason):
    config = transformers.AutoConfig.for_model(architecture, **SIZES)
    policy = Policy(transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager"))
    tokens = torch.tensor([[5, 9, 3, 7], [5, 9, 4, 8]])
    expected = policy.text_model(input_ids=tokens).last_hidden_state
    probe(policy, Config().kind)
    assert policy.separate_because == reason
    tree = PrefixTree.build(list(tokens.numpy()))
    for path, states in zip(tree.paths, expected, strict=True):
        torch.testing.assert_close(policy(tree)[path], states)


def test_a_model_that_reads_more_than_hidden_states_runs_separate_sequences(vision_config, monkeypatch):
    family = transformers.models.qwen2_vl.modeling_qwen2_vl
    language_forward, whole_forward = family.Qwen2VLTextModel.forward, family.Qwen2VLModel.forward

    def with_cross_attentions(self, **inputs):
        return transformers.modeling_outputs.BaseModelOutputWithPastAndCrossAttentions(
            **language_forward(self, **inputs)
        )

    def reading_cross_attentions(self, **inputs):
        with self.language_model.register_forward_hook(lambda _, __, output: output.cross_attentions):
            return whole_forward(self, **inputs)

    monkeypatch.setattr(family.Qwen2VLTextModel, "forward", with_cross_attentions)
    monkeypatch.setattr(family.Qwen2VLModel, "forward", reading_cross_attentions)
    assert load_policy(vision_config).separate_because == "it reads cross_attentions from its language model"


def test_a_language_model_with_a_further_input_runs_separate_sequences(vision_config, monkeypatch):
    """As Gemma 3n has, with an embedding for each layer."""
    family = transformers.models.qwen2_vl.modeling_qwen2_vl
    language_forward, whole_forward = family.Qwen2VLTextModel.forward, family.Qwen2VLModel.forward

    def taking(self, per_layer_inputs=None, **inputs):
        return language_forward(self, **inputs)

    def giving(self, **inputs):
        return whole_forward(self, per_layer_inputs=inputs["input_ids"], **inputs)

    monkeypatch.setattr(family.Qwen2VLTextModel, "forward", taking)
    monkeypatch.setattr(family.Qwen2VLModel, "forward", giving)
    assert load_policy(vision_config).separate_because == "its language model also takes per_layer_inputs"


def test_a_model_that_attends_to_later_tokens_is_refused(configure, model):
    with pytest.raises(InputError, match="LlamaForCausalLM is not causal"):
        load_policy(configure(f"model.path={model(is_causal=False)}"))
