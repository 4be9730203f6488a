"""Tiny real models with random weights, and tasks that they can learn."""

import json
from pathlib import Path

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, processors

from rlsys.trajectory import TEXT, Request, Segment, Steps, Trajectory

TOKENS = ["<s>", "</s>", "<unk>", *"abcdefgh :?", "ab", "cd"]
BOS, EOS = 0, 1
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.content }}:{% endfor %}"
    "{% if add_generation_prompt %}{{ cue | default('?') }}{% endif %}"
)

_ATTENTION = {"num_attention_heads": 4, "num_key_value_heads": 2, "intermediate_size": 48}
ARCHITECTURES = {
    "llama": _ATTENTION | {"tie_word_embeddings": True},
    "qwen3": _ATTENTION | {"head_dim": 16},
    "gemma2": _ATTENTION
    | {
        "head_dim": 8,
        "query_pre_attn_scalar": 4,
        "sliding_window": 4,
        "attn_logit_softcapping": 1.5,
        "final_logit_softcapping": 2.0,
    },
    "gpt2": {"n_head": 4, "scale_attn_by_inverse_layer_idx": True},  # with dropout, which must stay off
    "mistral": _ATTENTION | {"sliding_window": 5},
    "granite": _ATTENTION | {"logits_scaling": 3.0, "attention_multiplier": 0.4, "embedding_multiplier": 2.0},
    "cohere": _ATTENTION | {"logit_scale": 0.5},
    "phi": _ATTENTION,  # a bias in the head
    "mixtral": _ATTENTION | {"num_local_experts": 3},
}
# These cannot share prefixes: ALiBi, and a state-space model.
SEPARATE = {
    "bloom": {"n_head": 4},
    "mamba": {"state_size": 4, "tie_word_embeddings": False},
}


def write_model(folder, architecture="llama", spread=0.2, **changes):
    """`spread` is wide by default, so that attention is far from uniform and a wrong mask shows."""
    settings = {"vocab_size": len(TOKENS), "hidden_size": 32, "num_hidden_layers": 2, "initializer_range": spread}
    settings |= {"bos_token_id": BOS, "eos_token_id": EOS, "pad_token_id": None, "max_position_embeddings": 512}
    config = transformers.AutoConfig.for_model(architecture, **settings | (ARCHITECTURES | SEPARATE)[architecture])
    config.update(changes)
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokenizer = Tokenizer(models.BPE({t: i for i, t in enumerate(TOKENS)}, [("a", "b"), ("c", "d")], unk_token="<unk>"))
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    tokenizer.decoder = decoders.Fuse()
    special = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "</s>", "unk_token": "<unk>"}
    fast = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=TEMPLATE, **special)
    fast.save_pretrained(folder)
    return Path(folder)


_ROUTED = {"moe_intermediate_size": 64, "n_routed_experts": 4, "num_experts_per_tok": 2, "n_shared_experts": 1}
_ROUTED |= {"n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
_GATED = {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 1, "linear_num_value_heads": 2}
_GATED |= {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "head_dim": 32}
_GATED |= {"rope_parameters": {"rope_type": "default", "rope_theta": 20.0, "mrope_section": [2, 1, 1]}}
_YARN = {"rope_type": "yarn", "rope_theta": 10000.0, "factor": 4.0, "original_max_position_embeddings": 128}
_YARN |= {"mscale": 1.0, "mscale_all_dim": 1.0, "beta_fast": 32.0, "beta_slow": 1.0}
_WINDOWED = {"head_dim": 32, "sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
# With sizes that vLLM's CPU kernels take. Their files may hold other names and tensors than a policy's parameters.
FAMILIES = {
    "qwen3_5": _GATED,
    "qwen3_5_moe": _GATED
    | {"moe_intermediate_size": 64, "shared_expert_intermediate_size": 64, "num_experts": 4, "num_experts_per_tok": 2},
    "gemma3_text": _WINDOWED | {"query_pre_attn_scalar": 16},
    # Its last two layers read the keys and values of the first two, and each layer has an embedding of its own.
    "gemma4_text": _WINDOWED
    | {"num_hidden_layers": 4, "layer_types": _WINDOWED["layer_types"] * 2, "num_kv_shared_layers": 2}
    | {"global_head_dim": 64, "hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": len(TOKENS)},
    "gpt_oss": _WINDOWED | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "qwen3_moe": {"head_dim": 32, "moe_intermediate_size": 64, "num_experts": 4, "num_experts_per_tok": 2},
    "glm4_moe": _ROUTED | {"head_dim": 32},
    # vLLM's CPU kernel for latent attention has only these sizes.
    "deepseek_v3": _ROUTED
    | {"q_lora_rank": 32, "kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 128, "v_head_dim": 128}
    | {"topk_method": "noaux_tc", "scoring_func": "sigmoid", "rope_parameters": _YARN},
    "lfm2": {
        "layer_types": ["conv", "full_attention"],
        "block_auto_adjust_ff_dim": False,
        "conv_dim": 64,
        "block_dim": 64,
    },
}
CONVERTED = FAMILIES | {
    "ernie4_5_moe": {"moe_intermediate_size": 64, "moe_num_experts": 4, "moe_k": 2},
    "hrm_text": {"head_dim": 32},  # one stored tensor holds several parameters
}


def write_converted_model(folder, architecture, dtype=torch.float32, **changes):
    """One of CONVERTED, as its makers store it: with a router's bias and sinks that matter, or with a vision tower."""
    settings = {"vocab_size": len(TOKENS), "hidden_size": 64, "num_hidden_layers": 2, "intermediate_size": 64}
    settings |= {"num_attention_heads": 2, "num_key_value_heads": 2, "max_position_embeddings": 512}
    settings |= {"bos_token_id": BOS, "eos_token_id": EOS, "pad_token_id": None, "initializer_range": 0.1}
    settings |= CONVERTED[architecture] | changes
    family, has_tower = transformers.AutoModelForCausalLM, architecture.startswith("qwen3_5")
    if has_tower:
        vision = {"depth": 1, "num_heads": 2, "hidden_size": 64, "intermediate_size": 16, "out_hidden_size": 64}
        settings = {"text_config": settings, "vision_config": vision | {"num_position_embeddings": 16}}
        family = transformers.AutoModelForImageTextToText
    write_model(folder)  # for its tokenizer
    torch.manual_seed(0)
    model = family.from_config(transformers.AutoConfig.for_model(architecture, **settings), dtype=dtype)
    for name, tensor in model.state_dict(keep_vars=True).items():
        if name.endswith("e_score_correction_bias"):
            tensor.data = 0.3 * torch.randn(tensor.shape)
        elif name.endswith("sinks"):
            tensor.data = torch.randn_like(tensor)
        elif name.endswith("A_log"):
            tensor.data -= 5  # so that a state lasts for many tokens
    model.save_pretrained(folder, save_original_format=not has_tower)  # Qwen3.5 stores its experts fused
    return Path(folder)


def only_trace(function, *, options=None, compile=torch.compile, **settings):
    """Stands in for `torch.compile`, without Inductor and its `options`."""
    return compile(function, backend="aot_eager", **settings)


def write_rows(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def task_rows(count=12):
    """The answer is e after a, and f after b."""
    prompts = [f"{'cdgh'[i % 4] * (1 + i // 4)} {'ab'[i % 2]}" for i in range(count)]
    return [{"id": f"row-{i}", "prompt": prompt, "answer": "ef"[i % 2]} for i, prompt in enumerate(prompts)]


def supervised_rows(count=12):
    """The completion is the answer, once to three times."""
    return [row | {"completion": row["answer"] * (1 + i // 4 % 3)} for i, row in enumerate(task_rows(count))]


def requests(count, seed=0):
    rng = np.random.default_rng(seed)
    prompts = [[BOS, *rng.integers(3, len(TOKENS), 2 + 3 * (i % 4))] for i in range(count)]
    return [Request(i, np.array(prompt, np.int32), 100 * seed + i) for i, prompt in enumerate(prompts)]


def completion(prompt, chosen):
    """A text trajectory, as if sampled."""
    choices = np.array(chosen)[:, None]
    steps = Steps(len(prompt) - 1 + np.arange(len(chosen)), choices, np.zeros(choices.shape, np.float32))
    return Trajectory((Segment(np.array([*prompt, *chosen[:-1]]), {TEXT: steps}),))
