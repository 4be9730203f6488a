"""Checks of each kernel against plain transformers and torch, on this process's device.

A check returns its largest error as text, or raises Failure. None needs Ray or DeepSpeed.
"""

import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlsys.config.schema import Config, ModelConfig
from rlsys.doctor.checks import Failure, Skipped
from rlsys.doctor.job import TOLERANCE, compare, plain_logprobs, plain_model, write_model
from rlsys.model.compiling import compiled_score_logits, why_no_cpu_compiler
from rlsys.model.head import CHUNK_ELEMENTS, Head
from rlsys.model.loading import load_policy
from rlsys.model.packed_linears import pack_linears
from rlsys.model.policy import Policy
from rlsys.model.precision import TYPES, has_native_bf16
from rlsys.model.tree.prefix_tree import PrefixTree
from rlsys.objectives import score_logits
from rlsys.rollout.engines.torch.cached_decoder import CachedDecoder
from rlsys.rollout.engines.torch.decoder import Arrival
from rlsys.utils.tensors import local_device

_PROMPT_LENGTHS = (150, 3, 40)  # with their completions, they span several blocks of each kernel
_GROUP_SIZE = 4
_LAST_CHUNK_ROWS = 7


def job_precision() -> str:
    """Returns the precision that `model.precision: auto` chooses on this device."""
    return "bf16" if has_native_bf16() else "fp32"


def check_on_tiny_model(kernel: str, compiled: bool, gpus: int = 0) -> str:
    """Checks a kernel in a job's precision. If that costs no second compilation, also in float32, which hides less."""
    if gpus and local_device().type != "cuda":
        raise Skipped("torch cannot use this node's GPU")
    precisions = dict.fromkeys([job_precision()] if compiled else ["fp32", job_precision()])
    with tempfile.TemporaryDirectory(prefix="rlsys-") as name:
        folder = write_model(Path(name))
        check = {
            "attention": lambda precision: check_tree_attention(folder, precision, compiled=compiled),
            "head": lambda precision: check_head(precision, compiled=compiled),
            "decoders": lambda precision: check_decoders(folder, precision),
        }[kernel]
        return f"on {local_device().type}, " + ", ".join(f"{precision} {check(precision)}" for precision in precisions)


def check_cpu_kernels() -> str:
    """Checks the C++ kernels of attention and of decoding, on a model in float32."""
    if local_device().type != "cpu":
        raise Skipped("this process has a GPU")
    if reason := why_no_cpu_compiler():
        raise Skipped(reason)
    with tempfile.TemporaryDirectory(prefix="rlsys-") as name:
        folder = write_model(Path(name))
        attention = check_tree_attention(folder, compiled=True)
        return f"attention {attention}, decoding {check_decoders(folder, compiled=True)}"


def check_tree_attention(folder: Path, precision: str = "fp32", *, compiled: bool = False) -> str:
    """Checks the log-probabilities and all gradients of the text model in `folder`, maybe on `compiled` kernels."""
    policy = _load(folder, precision, compiled)
    plain = plain_model(folder)
    rng = np.random.default_rng(0)
    classes = plain.config.vocab_size
    prompts = [rng.integers(classes, size=length) for length in _PROMPT_LENGTHS]
    lengths = [5 + 30 * index for index in range(_GROUP_SIZE)]
    sequences = [np.append(prompt, rng.integers(classes, size=length)) for prompt in prompts for length in lengths]
    tree = PrefixTree.build(sequences)
    ours = _logprobs(policy, policy(tree)[policy.tensor(np.concatenate(tree.paths))])
    expected = torch.cat([plain_logprobs(plain, sequence.tolist()) for sequence in sequences])
    choices = torch.from_numpy(rng.integers(classes, size=(len(expected), 1)))
    for logprobs in (ours, expected):
        logprobs.gather(-1, choices.to(logprobs.device)).mean().backward()
    pairs = {"log-probabilities": (_centered(ours), _centered(expected))}
    for (name, parameter), plain_parameter in zip(policy.model.named_parameters(), plain.parameters(), strict=True):
        pairs[f"the gradient of {name}"] = parameter.grad, plain_parameter.grad
    return compare(pairs, TOLERANCE[precision])


def check_head(precision: str = "fp32", *, compiled: bool = False) -> str:
    """Checks the loss and gradients of the chunked head over two chunks, with entropy and without."""
    device = local_device()
    classes = 8192
    width = 32
    rows = CHUNK_ELEMENTS[device.type] // classes + _LAST_CHUNK_ROWS
    last = slice(-_LAST_CHUNK_ROWS, None)
    last_scale = rows / _LAST_CHUNK_ROWS  # or an error in the last chunk would not show
    score = compiled_score_logits if compiled else score_logits
    torch.manual_seed(0)
    hidden = torch.randn(rows, width).to(device, TYPES[precision]).requires_grad_()
    weight = torch.randn(classes, width).to(device, TYPES[precision]).requires_grad_()
    head = Head(weight, temperature=2.0)
    with torch.no_grad():
        reference = replace(head, weight=weight.roll(1, 0)).logits(hidden)
    choices = torch.randint(classes, (rows, 1), device=device)

    def chunk_loss(chunk: slice, logits: Tensor) -> Tensor:
        options = {"reference_logits": reference[chunk], "divergence": "jsd", "entropy": chunk.start > 0}
        scores = score(logits, choices[chunk], **options)
        total = torch.stack([part.sum() for part in vars(scores).values() if part is not None]).sum()
        return total if chunk.start == 0 else last_scale * total

    ours = head.loss(hidden, chunk_loss)
    log_p = (hidden.float() @ weight.float().T / head.temperature).log_softmax(-1)
    losses = log_p.gather(-1, choices)[:, 0] + _plain_jsd(log_p, reference[:, 0].log_softmax(-1))
    expected = losses[: last.start].sum() + last_scale * (losses[last].sum() - (log_p[last].exp() * log_p[last]).sum())
    results = ((loss, *torch.autograd.grad(loss, (hidden, weight))) for loss in (ours, expected))
    names = ("the loss", "the gradient of the hidden states", "the gradient of the head")
    return compare(dict(zip(names, zip(*results, strict=True), strict=True)), TOLERANCE[precision])


@torch.inference_mode()
def check_decoders(folder: Path, precision: str = "fp32", *, compiled: bool = False) -> str:
    """Checks the log-probabilities of rows that leave and of beams that fork, on the text model in `folder`."""
    policy = _load(folder, precision, compiled)
    pack_linears(policy, compiles=compiled)
    plain = plain_model(folder)
    rng = np.random.default_rng(0)
    classes = plain.config.vocab_size
    prompts = [rng.integers(classes, size=length) for length in _PROMPT_LENGTHS]
    pairs = {}
    for name in ("sampling", "beams"):
        decoder = CachedDecoder(policy, pass_tokens=128, cache_bytes=1e9)
        decoder.join([Arrival([prompt] * _GROUP_SIZE, group=index) for index, prompt in enumerate(prompts)])
        rows = [prompt.tolist() for prompt in prompts for _ in range(_GROUP_SIZE)]
        for _ in range(6):
            if name == "beams":
                parents = np.arange(len(rows)) // _GROUP_SIZE * _GROUP_SIZE + rng.integers(_GROUP_SIZE, size=len(rows))
            else:
                parents = np.delete(np.arange(len(rows)), rng.integers(len(rows)))  # one row ends
            tokens = rng.integers(classes, size=len(parents))
            decoder.select(parents)
            decoder.advance(tokens)
            rows = [[*rows[parent], int(token)] for parent, token in zip(parents, tokens, strict=True)]
        expected = torch.stack([plain_logprobs(plain, row)[-1] for row in rows])
        pairs[f"the log-probabilities of {name}"] = _centered(_logprobs(policy, decoder.hidden)), _centered(expected)
    return compare(pairs, TOLERANCE[precision])


def _load(folder: Path, precision: Any, compiled: bool) -> Policy:
    policy = load_policy(Config(model=ModelConfig(str(folder), "text", precision, compile=False)))
    if policy.separate_because:
        raise Failure(f"the model does not run on tree attention: {policy.separate_because}")
    if compiled:  # here, as a job on a CPU would compile nothing for so narrow a model
        policy.uncompiled_because = None
        policy.uses_flex_attention = policy.device.type == "cuda"
    return policy


def _logprobs(policy: Policy, hidden: Tensor) -> Tensor:
    return policy.token_head().logits(hidden)[:, 0].log_softmax(-1)


def _centered(logprobs: Tensor) -> Tensor:
    """Removes the offset that all classes share, behind which an error would hide."""
    return logprobs - logprobs.mean(-1, keepdim=True)


def _plain_jsd(log_p: Tensor, log_q: Tensor) -> Tensor:
    log_mean = torch.logaddexp(log_p, log_q) - np.log(2)
    kl_p, kl_q = ((side.exp() * (side - log_mean)).sum(-1) for side in (log_p, log_q))
    return (kl_p + kl_q) / 2
