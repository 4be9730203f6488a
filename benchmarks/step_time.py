"""Seconds a training step, rlsys against TRL's GRPOTrainer: `python -m benchmarks.step_time`.

Both train SmolLM2-135M-Instruct on the same prompts, with 8 samples a prompt, exactly 32 new tokens, beta 0.04,
non-zero advantages in every group and one update a step. Each run has a process of its own, and they take turns.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
import zlib
from pathlib import Path
from statistics import median

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SAMPLES, NEW_TOKENS, BETA, LR = 8, 32, 0.04, 1e-6
WORKLOADS = {"S": {"prompts": 4, "tokens": 64}, "L": {"prompts": 2, "tokens": 384}}
# Attention and micro-batch size. TRL runs with each, and its fastest counts.
TRL_SETTINGS = {"S": ["eager:8", "sdpa:8"], "L": ["sdpa:4"]}
# rlsys sets these for its actors; TRL gets them too.
ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(16 << 30)}


def scatter(completion_ids, **_):
    """A reward that differs within every group, and costs nothing."""
    return [zlib.crc32(str(ids).encode()) / 2**32 for ids in completion_ids]


def make_prompts(folder, count, tokens):
    """Random words, one token each. No two prompts start alike, so only groups share a prefix."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(folder)
    words = [text for i in range(300, 9000) if (text := tokenizer.decode([i]))[0] == " " and text[1:].isalpha()]
    words = [word for word in words if len(tokenizer.encode(word)) == 1]
    rng = random.Random(0)
    prompts = [first + "".join(rng.choices(words, k=tokens - 1)) for first in rng.sample(words, count)]
    assert all(len(tokenizer.encode(prompt)) == tokens for prompt in prompts)
    return [{"prompt": prompt} for prompt in prompts]


def run_rlsys(job, folder, rows, scratch):
    import rlsys

    (scratch / "train.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    config = {
        "run": {"dir": str(scratch / "run"), "steps": job["steps"], "checkpoint_every": 0},
        "model": {"path": folder, "precision": job["precision"]},
        "data": {"train": str(scratch / "train.jsonl"), "prompts_per_step": job["prompts"]},
        "rewards": [{"fn": f"{__file__}:scatter"}],
        "rollout": {"group_size": SAMPLES, "max_new_tokens": NEW_TOKENS, "min_new_tokens": NEW_TOKENS},
        "algorithm": {"name": "grpo", "reference": {"beta": BETA}},
        "optimizer": {"lr": LR},
    }
    metrics = rlsys.train(config).metrics
    assert all(row["text/steps"] == job["prompts"] * SAMPLES * NEW_TOKENS for row in metrics)
    assert not any(row["reward/tied_groups"] or row["skipped_updates"] for row in metrics)
    return [{key[5:]: value for key, value in row.items() if key.startswith("time/")} for row in metrics]


def run_trl(job, folder, rows, scratch):
    import torch
    from datasets import Dataset
    from transformers import TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    class Clock(TrainerCallback):
        def on_step_begin(self, *_, **__):
            self.start = time.perf_counter()

        def on_step_end(self, *_, **__):
            times.append({"step": time.perf_counter() - self.start})

    times = []
    attention, micro_batch = job["setting"].split(":")
    settings = GRPOConfig(
        output_dir=str(scratch),
        model_init_kwargs={
            "dtype": torch.bfloat16 if job["precision"] == "bf16" else torch.float32,
            "attn_implementation": attention,
        },
        bf16=job["precision"] == "bf16",
        use_cpu=not torch.cuda.is_available(),
        gradient_checkpointing=False,
        optim="adamw_torch_fused",
        per_device_train_batch_size=int(micro_batch),
        gradient_accumulation_steps=job["prompts"] * SAMPLES // int(micro_batch),
        num_generations=SAMPLES,
        max_completion_length=NEW_TOKENS,
        generation_kwargs={"min_new_tokens": NEW_TOKENS},
        beta=BETA,
        learning_rate=LR,
        max_steps=job["steps"],
        save_strategy="no",
        report_to=[],
    )
    dataset = Dataset.from_list(rows)
    GRPOTrainer(folder, reward_funcs=scatter, args=settings, train_dataset=dataset, callbacks=[Clock()]).train()
    return times


def run_job(job, scratch):
    from rlsys.model_files import locate_model

    folder = str(locate_model(MODEL))
    rows = make_prompts(folder, job["prompts"] * job["steps"], job["tokens"])
    times = (run_trl if job["setting"] else run_rlsys)(job, folder, rows, scratch)
    (scratch / "times.json").write_text(json.dumps(times))


def measure(job, warmup):
    """The median seconds of each phase, after the warm-up."""
    with tempfile.TemporaryDirectory() as scratch:
        command = [sys.executable, "-m", __spec__.name, "--job", json.dumps(job), scratch]
        env = os.environ | ALLOCATOR | {"HF_HUB_DISABLE_TELEMETRY": "1"}
        done = subprocess.run(command, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        if done.returncode:
            sys.exit(done.stdout)
        times = json.loads(Path(scratch, "times.json").read_text())[warmup:]
    return {phase: median(row[phase] for row in times) for phase in times[0]}


def fastest_precision():
    """Where bf16 is emulated, its matrix products are 10 to 100 times slower than float32's, for both trainers."""
    import torch

    native = torch.cuda.is_available() or any(map(torch.cpu.get_capabilities().get, ("amx_bf16", "avx512_bf16")))
    return "bf16" if native else "fp32"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--precision", choices=["fp32", "bf16"], help="default: bf16 where the hardware has it")
    parser.add_argument("--trl", nargs="+", metavar="ATTENTION:MICRO_BATCH", help="the settings to try for TRL")
    parser.add_argument("--warmup", type=int, default=2)
    parser.add_argument("--steps", type=int, default=3, help="measured steps")
    parser.add_argument("--job", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.job:
        run_job(json.loads(arguments.job[0]), Path(arguments.job[1]))
        return
    precision = arguments.precision or fastest_precision()
    for name in arguments.workloads:
        job = WORKLOADS[name] | {"precision": precision, "steps": arguments.warmup + arguments.steps}
        ours = measure(job | {"setting": None}, arguments.warmup)
        print(f"{name} {precision} rlsys:", ", ".join(f"{phase} {seconds:.2f} s" for phase, seconds in ours.items()))
        theirs = []
        for setting in arguments.trl or TRL_SETTINGS[name]:
            theirs.append(measure(job | {"setting": setting}, arguments.warmup)["step"])
            print(f"{name} {precision} TRL {setting}: step {theirs[-1]:.2f} s")
        print(f"{name}: rlsys is {min(theirs) / ours['step']:.2f} times as fast as TRL at its best")


if __name__ == "__main__":
    main()
