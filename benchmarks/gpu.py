"""The CUDA paths against their plain peers, on a Llama of 0.5B with random weights. Needs torch and transformers."""

import statistics
import tempfile
import time

import numpy as np
import torch
import transformers

from rlsys.arrays import local_device
from rlsys.objectives import score_logits
from rlsys.policies.compiling import compiled
from rlsys.policies.loading import load_policy
from rlsys.rollout.worker import RolloutWorker
from rlsys.trajectory import Request
from tests import gpu_checks, tiny

MODEL = {"hidden_size": 896, "num_hidden_layers": 24, "num_attention_heads": 14, "head_dim": 64}
MODEL |= {"intermediate_size": 4864, "vocab_size": 150_000, "max_position_embeddings": 4096}
PROMPTS, PROMPT, GROUP, NEW = 4, 1024, 8, 128


def seconds(work):
    """The median of 5, after 2."""
    times = []
    for _ in range(7):
        torch.cuda.synchronize()
        start = time.perf_counter()
        work()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times[2:])


def report(what, ours, peer, theirs):
    ours, theirs = seconds(ours), seconds(theirs)
    print(f"{what}: {1000 * ours:.1f} ms; {peer}: {1000 * theirs:.1f} ms; ratio {theirs / ours:.2f}")


def main():
    device, rng = local_device(), np.random.default_rng(0)
    print(torch.cuda.get_device_name())
    with tempfile.TemporaryDirectory() as folder:
        tiny.write_model(folder, spread=0.02, **MODEL)
        config = gpu_checks.config_for(folder, "bf16", group_size=GROUP, min_new_tokens=NEW, max_new_tokens=NEW)
        policy, worker = load_policy(config), RolloutWorker(config)
        stock = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16).to(device)
    prompts = rng.integers(3, len(tiny.TOKENS), (PROMPTS, PROMPT))
    made = [tiny.completion(p, rng.integers(3, len(tiny.TOKENS), NEW)) for p in prompts for _ in range(GROUP)]
    (micro,) = policy.pack(made, 1 << 20).micro_batches
    rows = torch.tensor(np.array([t.segments[0].tokens for t in made]), device=device)

    def tree(fused):
        policy.compiles = fused
        policy(micro.tree).sum().backward()

    def separate():
        for part in rows.split(GROUP):
            stock.model(part, use_cache=False).last_hidden_state.sum().backward()

    report("tree with FlexAttention", lambda: tree(True), "tree in blocks of SDPA", lambda: tree(False))
    report("tree with FlexAttention", lambda: tree(True), "separate sequences", separate)

    logits, reference = (torch.randn(448, 1, MODEL["vocab_size"], device=device) for _ in range(2))

    def score(function):
        scores = function(logits.requires_grad_(), rows.new_zeros(448, 1), reference_logits=reference, divergence="jsd")
        (scores.logprobs + scores.divergence).sum().backward()

    report("a chunk's scores, compiled", lambda: score(compiled(score_logits)), "eager", lambda: score(score_logits))

    requests = [Request(index, prompt, index) for index, prompt in enumerate(prompts)]
    options = {"do_sample": True, "top_k": 0, "num_return_sequences": GROUP, "min_new_tokens": NEW}
    ids = torch.tensor(prompts, device=device)
    report(
        "the torch engine",
        lambda: worker.generate(requests),
        "transformers' generate",
        lambda: stock.generate(ids, max_new_tokens=NEW, **options),
    )


if __name__ == "__main__":
    main()
