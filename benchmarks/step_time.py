"""Seconds a training step, rlsys against TRL's GRPOTrainer: `python -m benchmarks.step_time`.

Both train SmolLM2-135M-Instruct on the same prompts, with 8 samples a prompt, exactly 32 new tokens, beta 0.04,
non-zero advantages in every group and one update a step. rlsys runs before and after TRL, as a machine's speed drifts.
"""

import argparse
import json
import time
from functools import partial
from statistics import median

from transformers import TrainerCallback

from benchmarks import common, observing
from benchmarks.common import MODEL, NEW_TOKENS, SAMPLES, WORKLOADS, apart
from rlsys.utils.model_files import locate_model

BETA, LR, WARMUP = 0.04, 1e-6, 2
PASSES = 5  # forward in rollout, reference and learner, and a backward pass that costs two
# Attention, micro-batch size, and optionally `compiled` (TRL's own torch_compile) or `fused` (each norm and MLP
# compiled, which also reaches generation and the reference). TRL runs with each, and its fastest counts.
TRL_SETTINGS = {
    "fp32": {"S": ["eager:8", "sdpa:8", "sdpa:8:compiled", "sdpa:8:fused"], "L": ["sdpa:4", "sdpa:4:compiled"]},
    "bf16": {
        "S": ["eager:8", "sdpa:8", "eager:8:compiled", "eager:8:fused"],
        "L": ["eager:2", "sdpa:4", "eager:2:fused"],
    },
}


def job_settings(folder, precision):
    """Returns the sections of rlsys's config that decide the work of a step."""
    return {
        "model": {"path": folder, "kind": "text", "precision": precision},
        "rollout": {"group_size": SAMPLES, "max_new_tokens": NEW_TOKENS, "min_new_tokens": NEW_TOKENS},
        "algorithm": {"name": "grpo", "reference": {"beta": BETA}},
        "optimizer": {"lr": LR},
    }


def run_rlsys(scratch, prompts, tokens, precision, steps):
    folder = str(locate_model(MODEL))
    texts = common.make_prompts(folder, prompts * (WARMUP + steps), tokens)
    (scratch / "train.jsonl").write_text("".join(json.dumps({"prompt": text}) + "\n" for text in texts))
    config = job_settings(folder, precision) | {
        "run": {"dir": str(scratch / "run"), "steps": WARMUP + steps, "checkpoint_every": 0},
        "data": {"train": str(scratch / "train.jsonl"), "prompts_per_step": prompts},
    }
    rows = observing.train(config, scratch)[-steps:]
    assert all(row["text/steps"] == prompts * SAMPLES * NEW_TOKENS for row in rows)
    assert not any(row["reward/tied_groups"] or row["skipped_updates"] for row in rows)
    return [row | {"outside": 1 - row["model"] / row["seconds"]} for row in rows]


class StepClock(TrainerCallback):
    """Notes the `seconds` of each of a trainer's steps."""

    def __init__(self):
        self.seconds = []

    def on_step_begin(self, *_, **__):
        self._start = time.perf_counter()

    def on_step_end(self, *_, **__):
        self.seconds.append(time.perf_counter() - self._start)


def trl_settings(scratch, precision, setting, prompts, steps, **more):
    import torch
    from trl import GRPOConfig

    attention, micro_batch, *compiling = setting.split(":")
    return GRPOConfig(
        output_dir=str(scratch),
        model_init_kwargs={
            "dtype": torch.bfloat16 if precision == "bf16" else torch.float32,
            "attn_implementation": attention,
        },
        bf16=precision == "bf16",
        use_cpu=True,
        torch_compile=compiling == ["compiled"],
        gradient_checkpointing=False,
        optim="adamw_torch_fused",
        per_device_train_batch_size=int(micro_batch),
        gradient_accumulation_steps=prompts * SAMPLES // int(micro_batch),
        num_generations=SAMPLES,
        beta=BETA,
        learning_rate=LR,
        max_steps=steps,
        save_strategy="no",
        report_to=[],
        **more,
    )


def run_trl(scratch, prompts, tokens, precision, steps, setting, narrow_head=False):
    from datasets import Dataset
    from trl import GRPOTrainer

    if narrow_head:
        restrict_trls_head(tokens)
    clock, folder = StepClock(), str(locate_model(MODEL))
    lengths = {"max_completion_length": NEW_TOKENS, "generation_kwargs": {"min_new_tokens": NEW_TOKENS}}
    settings = trl_settings(scratch, precision, setting, prompts, WARMUP + steps, **lengths)
    dataset = Dataset.from_dict({"prompt": common.make_prompts(folder, prompts * (WARMUP + steps), tokens)})
    trainer = GRPOTrainer(folder, observing.scatter, args=settings, train_dataset=dataset, callbacks=[clock])
    if setting.endswith(":fused"):
        for module in (*trainer.model.modules(), *trainer.ref_model.modules()):
            if type(module).__name__ in ("LlamaMLP", "LlamaRMSNorm"):
                module.compile(dynamic=True)
    trainer.train()
    return median(clock.seconds[WARMUP:])


def restrict_trls_head(prompt_tokens):
    """On a GPU, TRL projects only the positions that predict the completion. On a CPU it projects them all."""
    import torch
    from trl.trainer import utils

    whole, length = utils._ChunkedLogProbFunction, prompt_tokens + NEW_TOKENS - 1

    class Restricted:
        @staticmethod
        def apply(hidden, weight, bias, labels, *rest):
            assert len(hidden) % length == 0
            rows = torch.arange(len(hidden)).view(-1, length)[:, -NEW_TOKENS:].flatten()
            parts = whole.apply(hidden[rows], weight, bias, labels[rows], *rest)
            return [x if x is None else x.new_zeros(len(hidden), *x.shape[1:]).index_copy(0, rows, x) for x in parts]

    utils._ChunkedLogProbFunction = Restricted


def product_rate(precision):
    """Returns the operations a second of the fastest of 50 large matrix products."""
    import torch

    from rlsys.model import onednn

    square = torch.randn(2048, 2048, dtype=torch.bfloat16 if precision == "bf16" else torch.float32)
    products = [partial(torch.mm, square, square), partial(onednn.product, square, onednn.pack(square))]
    return 2 * len(square) ** 3 / min(common.timed(product)[1] for product in products * 25)


def floor(_, prompts, tokens, precision):
    """Returns a step's operations, and `product_rate`."""
    from transformers import AutoConfig

    config = AutoConfig.from_pretrained(locate_model(MODEL))
    return PASSES * common.text_operations(config, prompts, tokens), product_rate(precision)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--precision", choices=list(TRL_SETTINGS), help="default: bf16 where the hardware has it")
    parser.add_argument("--trl", nargs="+", metavar="SETTING", help="to try for TRL, such as sdpa:4:fused")
    parser.add_argument("--steps", type=int, default=3, help="measured steps")
    purpose = "the workloads on which TRL also runs with its head restricted"
    parser.add_argument("--restricted-head", nargs="*", choices=WORKLOADS, default=["S"], help=purpose)
    arguments = parser.parse_args()
    precision = arguments.precision or common.fastest_precision()
    for name in arguments.workloads:
        work = WORKLOADS[name] | {"precision": precision}
        job, settings = work | {"steps": arguments.steps}, arguments.trl or TRL_SETTINGS[precision][name]
        rows = apart(run_rlsys, **job)
        theirs, best = min((apart(run_trl, **job, setting=setting), setting) for setting in settings)
        narrow = apart(run_trl, **job, setting=best, narrow_head=True) if name in arguments.restricted_head else None
        ours, (needed, rate) = common.medians(rows := rows + apart(run_rlsys, **job)), apart(floor, **work)
        step, every = ours["seconds"], ", ".join(f"{row['seconds']:.1f}" for row in rows)
        phases = ", ".join(f"{key} {ours[f'time/{key}']:.2f}" for key in ("rollout", "reference", "learn", "publish"))
        print(f"{name}, {precision}: rlsys {step:.2f} s ({every}); {phases}; {ours['outside']:.1%} outside the model")
        print(f"  TRL ({best}) {theirs:.2f} s, ratio {theirs / step:.2f}")
        if narrow:
            print(f"  TRL with its head restricted {narrow:.2f} s, ratio {narrow / step:.2f}")
        print(f"  floor {needed / rate:.2f} s: {needed / 1e9:.0f} GFLOP at {rate / 1e9:.0f} a second", flush=True)


if __name__ == "__main__":
    main()
