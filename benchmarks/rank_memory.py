"""A learner rank's memory on 1, 2 and 4 ranks, and that of the other roles, beside what the planner expects."""

import argparse
import copy
import json
import multiprocessing
import os
import re
import tempfile
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
import transformers

import rlsys
from tests import tiny

# Every tensor is then a mapping of its own, so the process holds what a GPU's allocator would count.
EXACT_ALLOCATOR = {"MALLOC_MMAP_THRESHOLD_": "65536", "ONEDNN_PRIMITIVE_CACHE_CAPACITY": "0"}
SHAPE = {"hidden_size": 768, "num_hidden_layers": 12, "num_attention_heads": 12, "num_key_value_heads": 4}
SHAPE |= {"vocab_size": 16384, "intermediate_size": 3072, "head_dim": 64, "max_position_embeddings": 4096}
MODELS = {
    "dense": ("qwen3", {}),
    "experts": ("qwen3_moe", {"num_experts": 16, "num_experts_per_tok": 2, "moe_intermediate_size": 192}),
}
STAGE_3 = "cluster.learner.zero_stage=3"
LONG = "rollout.max_new_tokens=512"
# Each has a model, a role, a number of ranks, and overrides.
CASES = {
    "ZeRO 3, 1 rank": ("dense", "learner", 1, [STAGE_3]),
    "ZeRO 3, 2 ranks": ("dense", "learner", 2, [STAGE_3]),
    "ZeRO 3, 4 ranks": ("dense", "learner", 4, [STAGE_3]),
    "ZeRO 3, 2 ranks, with the reference": (
        "dense",
        "learner",
        2,
        [STAGE_3, "algorithm.reference.beta=0.04", "cluster.reference.on_learners=true"],
    ),
    "ZeRO 3, 2 ranks, experts": ("experts", "learner", 2, [STAGE_3]),
    "ZeRO 3, 2 ranks, optimiser offloaded": ("dense", "learner", 2, [STAGE_3, "cluster.learner.offload=optimizer"]),
    "ZeRO 2, 2 ranks": ("dense", "learner", 2, []),
    "ZeRO 1, 2 ranks": ("dense", "learner", 2, ["cluster.learner.zero_stage=1"]),
    "ZeRO 0": ("dense", "learner", 1, ["cluster.learner.zero_stage=0"]),
    "float32, ZeRO 2, 2 ranks": ("dense", "learner", 2, ["model.precision=fp32"]),
    "float32, long": ("dense", "learner", 1, ["model.precision=fp32", LONG]),
    "LoRA, long": ("dense", "learner", 1, ["lora.rank=16", LONG]),
    "ZeRO 3, long": ("dense", "learner", 1, [STAGE_3, LONG]),
    "ZeRO 3, long, experts": ("experts", "learner", 1, [STAGE_3, LONG]),
    "ZeRO 3, long, checkpointed": ("dense", "learner", 1, [STAGE_3, LONG, "model.activation_checkpointing=true"]),
    "reference, float32, long": ("dense", "reference", 1, ["model.precision=fp32", LONG]),
    "torch engine, float32, long": ("dense", "rollout", 1, ["model.precision=fp32", LONG, "rollout.group_size=16"]),
}


def status(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


class Peaks(dict):
    """By phase, the most bytes by which this process has grown since it was made, its libraries' code apart."""

    def __init__(self):
        self._start = status("RssAnon")

    @contextmanager
    def phase(self, name):
        Path("/proc/self/clear_refs").write_text("5")
        yield
        self[name] = status("VmHWM") - status("RssFile") - self._start


def write_model(folder, architecture, changes):
    tiny.write_model(folder)  # for its tokenizer
    config = transformers.AutoConfig.for_model(architecture, **SHAPE | changes, eos_token_id=tiny.EOS)
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)


def job(folder, ranks, overrides):
    """Each rank gets one group."""
    settings = {
        "model": {"path": str(folder), "kind": "text", "precision": "bf16", "compile": False},
        "data": {"train": "unused", "prompts_per_step": ranks, "max_prompt_tokens": 16},
        "rewards": [{"fn": "exact_match"}],
        "rollout": {"group_size": 4, "max_new_tokens": 8, "engine": "torch"},
        "algorithm": {"reference": {"beta": 0}},
        "cluster": {"learner": {"workers": ranks}},
    }
    return rlsys.load_config(settings, overrides)


def random_groups(config):
    from rlsys.trajectory import Group

    rng = np.random.default_rng(0)

    def tokens(count):
        return rng.integers(3, SHAPE["vocab_size"], count).tolist()

    prompts = [tokens(config.data.max_prompt_tokens) for _ in range(config.data.prompts_per_step)]
    members = range(config.rollout.group_size)
    length = config.rollout.max_new_tokens
    return [Group(tuple(tiny.completion(prompt, tokens(length)) for _ in members)) for prompt in prompts]


def measure_learner(config, rank, scratch):
    from rlsys.learner import worker
    from rlsys.learner.engine import Rendezvous, join_ranks
    from rlsys.model import loading
    from tests.local import train

    rendezvous = Rendezvous(str(scratch / "store"), rank, config.cluster.learner.workers)
    join_ranks(rendezvous, torch.device("cpu"))
    groups = random_groups(config)
    rewards = [list(range(config.rollout.group_size))] * len(groups)
    peaks = Peaks()
    load = worker._load

    def measured_load(config):
        with peaks.phase("loading"):
            return load(config)

    worker._load = measured_load
    load_model = loading.load_model
    loading.load_model = lambda *given, **named: copy.deepcopy(
        load_model(*given, **named)
    )  # out of its file, as on a GPU
    learner = worker.LearnerWorker(config, rendezvous)
    with peaks.phase("working"):
        train(learner, config, groups, rewards)
    with peaks.phase("idle"):
        pass
    with peaks.phase("saving"):
        learner.begin_saving(scratch, ())
        learner.finish_saving()
    return peaks


def measure_reference(config, rank, scratch):
    from rlsys.reference.worker import ReferenceWorker

    peaks = Peaks()
    worker = ReferenceWorker(config)
    with peaks.phase("working"):
        worker.score(random_groups(config))
    return peaks


def measure_rollout(config, rank, scratch):
    from rlsys.rollout.engines.torch import engine
    from rlsys.rollout.worker import RolloutWorker

    engine.pack_linears = lambda *_, **__: None  # a second copy of the weights, which only a CPU has
    config.rollout.min_new_tokens = config.rollout.max_new_tokens - 1
    peaks = Peaks()
    worker = RolloutWorker(config)
    with peaks.phase("working"):
        worker.generate(tiny.requests(1))
    return peaks


def run_rank(role, config, rank, scratch):
    torch.set_num_threads(max(1, os.cpu_count() // config.cluster.learner.workers))
    peaks = {"learner": measure_learner, "reference": measure_reference, "rollout": measure_rollout}[role]
    (scratch / f"{rank}.json").write_text(json.dumps(peaks(config, rank, scratch)))
    if role == "learner":
        torch.distributed.barrier()
    os._exit(0)


def measure(role, config):
    """Returns by phase the bytes of the process that has most."""
    context = multiprocessing.get_context("forkserver")
    with tempfile.TemporaryDirectory() as scratch:
        ranks = range(config.cluster.learner.workers)
        processes = [context.Process(target=run_rank, args=(role, config, rank, Path(scratch))) for rank in ranks]
        for process in processes:
            process.start()
        for process in processes:
            process.join()
        by_rank = [json.loads(Path(scratch, f"{rank}.json").read_text()) for rank in ranks]
    return {phase: max(peaks[phase] for peaks in by_rank) for phase in by_rank[0]}


def planned(role, config):
    from rlsys.sizing.memory import role_memory
    from rlsys.sizing.workload import Workload

    memory = role_memory(role, Workload.of(config, device="cpu"), engine="torch")
    return memory.peak + memory.offloaded


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=[""], help="parts of the names of those to run")
    arguments = parser.parse_args()
    os.environ.update(EXACT_ALLOCATOR, GLOO_SOCKET_IFNAME="lo", DS_ACCELERATOR="cpu")
    multiprocessing.set_forkserver_preload(["tests.local", "transformers.models.qwen3_moe.modeling_qwen3_moe", "peft"])
    with tempfile.TemporaryDirectory() as folder:
        for name, (architecture, changes) in MODELS.items():
            write_model(Path(folder, name), architecture, changes)
        for name, (model, role, ranks, overrides) in CASES.items():
            if any(part in name for part in arguments.cases):
                config = job(Path(folder, model), ranks, overrides)
                peaks = measure(role, config)
                peaks["planned"] = planned(role, config)
                figures = ", ".join(f"{phase} {size / 1e6:,.0f}" for phase, size in peaks.items())
                print(f"{name}: MB {figures} ({peaks['planned'] / peaks['working'] - 1:+.0%})", flush=True)


if __name__ == "__main__":
    main()
