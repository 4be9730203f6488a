"""The decoder's attention in bf16 beside float64, on this process's device."""

import numpy as np
import torch
from transformers import AttentionInterface

from rlsys.model.loading import load_model
from rlsys.model.policy import Policy
from rlsys.model.tree.attention import IMPLEMENTATION
from rlsys.rollout.engines.torch.cached_decoder import CachedDecoder
from rlsys.rollout.engines.torch.decoder import Arrival
from rlsys.utils.tensors import local_device
from tests import tiny

ROWS = 3
# Rounding the weights and the output to bf16 costs 2**-8 of the largest value each.
TOLERANCE = 2**-7


@torch.inference_mode()
def decoding_error(folder, softcap, monkeypatch):
    """Returns the largest error of attention's output over 12 tokens, as a share of the largest value.

    The model has one layer, whose scores pass 100.
    """
    changes = {"attn_logit_softcapping": softcap, "sliding_window": 512, "layer_types": ["full_attention"]}
    model = load_model(tiny.write_model(folder, "gemma2", spread=1.0, num_hidden_layers=1, **changes), torch.bfloat16)
    model.set_attn_implementation(IMPLEMENTATION)
    policy = Policy(model.to(local_device()))
    decoder = CachedDecoder(policy, 4096, 1e9)
    attend = AttentionInterface._global_mapping[IMPLEMENTATION]
    calls = []

    def recording(layer, query, key, value, *arguments, **options):
        output, weights = attend(layer, query, key, value, *arguments, **options)
        calls.append([part[0].double() for part in (query, key, value, output.transpose(1, 2))])
        return output, weights

    monkeypatch.setitem(AttentionInterface._global_mapping, IMPLEMENTATION, recording)
    rng = np.random.default_rng(0)
    decoder.join([Arrival([rng.integers(3, len(tiny.TOKENS), 40)] * ROWS)])
    for _ in range(12):
        decoder.advance(rng.integers(3, len(tiny.TOKENS), ROWS))

    (_, *prompt, _), *steps = calls
    keys, values = (part.repeat_interleave(2, 0)[:, None].expand(-1, ROWS, -1, -1) for part in prompt)
    errors = []
    largest_score = 0
    for query, key, value, output in steps:  # each is [heads, rows, size]
        keys = torch.cat([keys, key.repeat_interleave(2, 0)[:, :, None]], 2)
        values = torch.cat([values, value.repeat_interleave(2, 0)[:, :, None]], 2)
        scores = torch.einsum("hrs,hrks->hrk", query, keys) * model.config.query_pre_attn_scalar**-0.5
        scores = (scores / softcap).tanh() * softcap if softcap else scores
        largest_score = max(largest_score, scores.max())
        errors.append((output - torch.einsum("hrk,hrks->hrs", scores.softmax(-1), values)).abs().max())
    assert largest_score > 100
    return float(max(errors) / values.abs().max())
