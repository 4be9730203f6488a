"""What the benchmarks share: a process for each contestant, and the workloads."""

import json
import os
import random
import subprocess
import sys
import tempfile
import time
from importlib import import_module
from pathlib import Path
from statistics import median

from rlsys.utils.allocator import ALLOCATOR

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SAMPLES, NEW_TOKENS = 8, 32
WORKLOADS = {"S": {"prompts": 4, "tokens": 64}, "L": {"prompts": 2, "tokens": 384}}


def apart(function, *, python=sys.executable, allocator=ALLOCATOR, **arguments):
    """Calls `function(scratch folder, **arguments)` in a new process, with glibc set as for a worker."""
    module = sys.modules[function.__module__].__spec__.name
    with tempfile.TemporaryDirectory() as scratch:
        command = [python, "-m", __name__, module, function.__name__, scratch, json.dumps(arguments)]
        env = os.environ | allocator | {"HF_HUB_DISABLE_TELEMETRY": "1", "CUDA_VISIBLE_DEVICES": ""}
        done = subprocess.run(command, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        if done.returncode:
            sys.exit(f"{done.stdout}\n{function.__name__} ended with status {done.returncode}")
        return json.loads(Path(scratch, "result.json").read_text())


def timed(function, *arguments, **options):
    start = time.perf_counter()
    result = function(*arguments, **options)
    return result, time.perf_counter() - start


def medians(rows):
    return {key: median(row[key] for row in rows) for key in rows[0]}


def fastest_precision():
    """Where bf16 is emulated, its matrix products are 10 to 100 times slower than float32's, for everyone."""
    from rlsys.model.precision import has_native_bf16

    return "bf16" if has_native_bf16() else "fp32"


def make_prompts(folder, count, tokens):
    """Random words, one token each. No two prompts start alike, so only groups share a prefix."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(folder)
    words = [text for i in range(300, 9000) if (text := tokenizer.decode([i]))[0] == " " and text[1:].isalpha()]
    words = [word for word in words if len(tokenizer.encode(word)) == 1]
    rng = random.Random(0)
    prompts = [first + "".join(rng.choices(words, k=tokens - 1)) for first in rng.sample(words, count)]
    assert all(len(tokenizer.encode(prompt)) == tokens for prompt in prompts)
    return prompts


def operations(config, sequences, steps):
    """Floating-point operations in one forward pass of a Llama over the prefix tree of `sequences`."""
    from rlsys.model.tree.prefix_tree import PrefixTree

    tree, width = PrefixTree.build(sequences), config.hidden_size
    heads = 2 * config.head_dim * (config.num_attention_heads + config.num_key_value_heads)
    linear = 2 * width * (heads + 3 * config.intermediate_size) * len(tree)
    attention = 4 * config.head_dim * config.num_attention_heads * int((tree.positions + 1).sum())
    return config.num_hidden_layers * (linear + attention) + head_operations(config, steps)


def head_operations(config, steps):
    return 2 * config.hidden_size * config.vocab_size * steps


def text_operations(config, prompts, tokens, new=NEW_TOKENS, samples=SAMPLES):
    """Where no two prompts, and no two samples, start alike."""
    import numpy as np

    sequences = [np.array([at] * tokens + [own] * (new - 1)) for at in range(prompts) for own in range(samples)]
    return operations(config, sequences, len(sequences) * new)


if __name__ == "__main__":
    module, name, scratch, arguments = sys.argv[1:]
    result = getattr(import_module(module), name)(Path(scratch), **json.loads(arguments))
    Path(scratch, "result.json").write_text(json.dumps(result))
