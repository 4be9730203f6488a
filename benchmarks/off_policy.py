"""REINFORCE, GRPO and REC, on and off policy: `python -m benchmarks.off_policy`.

A 2-layer Llama is taught part of the way to sort six digits, and then post-trained through Ray with a reward of 1 for
a wholly right answer. Finished runs are kept in the output folder, so the command can be stopped and given again.
With `--streaming`, it compares them in streaming runs.
"""

import argparse
import io
import itertools
import json
import random
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from multiprocessing import get_context
from pathlib import Path

import numpy as np

import rlsys
from rlsys.cluster.connection import connect

ALGORITHMS = {
    "REINFORCE": {"name": "reinforce"},
    "GRPO": {"name": "grpo", "reference": {"beta": 0.0}},
    "REC, importance sampling": {"name": "rec", "weight": "importance_sampling"},
    "REC": {"name": "rec"},
}
SCHEDULES = {"on-policy": {}, "interval 20": {"interval": 20}, "offset 10": {"offset": 10}}
STREAMING_ALGORITHMS = {name: ALGORITHMS[name] for name in ("REINFORCE", "GRPO", "REC")}
STREAMING_ALGORITHMS["REC, decoupled"] = {"name": "rec", "importance_cap": 2}
STREAMING_SCHEDULES = {f"streaming {offset}": {"streaming": True, "offset": offset} for offset in (4, 16)}
SEEDS = (0, 1, 2)
TOKENS = ["<s>", "</s>", "=", *"0123456789"]
DIGITS, STEPS, START_ACCURACY = 6, 150, 0.25


def write_task(folder):
    """Writes the data, and returns the training rows."""
    numbers = [f"{number:0{DIGITS}}" for number in random.Random(0).sample(range(10**DIGITS), 8256)]
    rows = [{"prompt": f"{number}=", "answer": "".join(sorted(number))} for number in numbers]
    for name, part in (("eval", rows[:256]), ("train", rows[256:])):
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in part))
    return rows[256:]


def write_model(folder, rows):
    """Supervised training, until a sampled answer is right with the probability START_ACCURACY."""
    import torch
    import transformers
    from tokenizers import Tokenizer, decoders, models

    core = Tokenizer(models.BPE({token: index for index, token in enumerate(TOKENS)}, []))
    core.decoder = decoders.Fuse()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="</s>")
    ids = torch.tensor(tokenizer([f"{row['prompt']}{row['answer']}</s>" for row in rows])["input_ids"])
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = transformers.LlamaConfig(vocab_size=len(TOKENS), bos_token_id=0, eos_token_id=1, **sizes)
    model = transformers.LlamaForCausalLM(config)
    optimizer, accuracy = torch.optim.AdamW(model.parameters(), 1e-3), 0.0
    while accuracy < START_ACCURACY:
        batch = ids[torch.randint(len(ids), (256,))]
        logprobs = model(batch).logits[:, DIGITS:-1].log_softmax(-1).gather(-1, batch[:, DIGITS + 1 :, None])
        accuracy = logprobs.sum(1).exp().mean().item()
        optimizer.zero_grad()
        (-logprobs.mean()).backward()
        optimizer.step()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def train_all(folder, lr, runs):
    """One embedded Ray serves several runs. Each worker has one thread, so that runs can go side by side."""
    roles = {role: {"cpus": 0.1} for role in ("rollout", "learner")}
    results = {}
    with connect(None):
        for algorithm, schedule, seed in runs:
            name = f"{algorithm} {schedule} lr {lr:g} seed {seed}".replace(",", "").replace(" ", "-")
            config = {
                "run": {
                    "dir": str(folder / name),
                    "steps": STEPS,
                    "seed": seed,
                    "eval_every": 0,
                    "checkpoint_every": 0,
                },
                "model": {"path": str(folder / "start")},
                "data": {
                    "train": str(folder / "train.jsonl"),
                    "eval": str(folder / "eval.jsonl"),
                    "prompts_per_step": 16,
                },
                "eval": {"temperature": 1.0, "group_size": 4},
                "rewards": [{"fn": "exact_match"}],
                "rollout": {"group_size": 8, "max_new_tokens": DIGITS + 1},
                "algorithm": (ALGORITHMS | STREAMING_ALGORITHMS)[algorithm],
                "optimizer": {"lr": lr},
                "sync": (SCHEDULES | STREAMING_SCHEDULES)[schedule],
                "cluster": roles,
            }
            if schedule == "streaming 16":  # or the engine would have no room for so many groups, and none get that old
                config["rollout"]["max_sequences"] = 2048
            with redirect_stdout(io.StringIO()):
                results[algorithm, schedule, seed] = rows = rlsys.train(config).metrics
            print(f"{name}: held out {rows[0]['eval/reward']:.2f} to {rows[-1]['eval/reward']:.2f}", flush=True)
    return results


def report(results, algorithms, schedules, picture):
    import matplotlib.pyplot as plt

    figure, axes = plt.subplots(1, len(schedules), figsize=(12, 3.6), sharey=True, layout="constrained")
    print(f"\nAccuracy of held-out samples after {STEPS} steps, mean (least to most)\n\n| | {' | '.join(schedules)} |")
    print("|---" * (1 + len(schedules)) + "|")
    for algorithm in algorithms:
        cells = []
        for schedule, axis in zip(schedules, axes, strict=True):
            runs = [results[algorithm, schedule, seed] for seed in SEEDS]
            final = [rows[-1]["eval/reward"] for rows in runs]
            cells.append(f"{np.mean(final):.2f} ({min(final):.2f} to {max(final):.2f})")
            if schedule in STREAMING_SCHEDULES:
                cells[-1] += (
                    f", staleness {np.mean([row['policy/staleness'] for rows in runs for row in rows[1:]]):.1f}"
                )
            curves = np.array([[row["reward/mean"] for row in rows[1:]] for rows in runs])
            curves, steps = curves.reshape(len(SEEDS), -1, 5).mean(-1), np.arange(3, STEPS, 5)
            axis.plot(steps, curves.mean(0), label=algorithm)
            axis.fill_between(steps, curves.min(0), curves.max(0), alpha=0.15)
            axis.set(title=schedule, xlabel="step", ylim=(0, 1))
        print(f"| {algorithm} | {' | '.join(cells)} |")
    axes[0].set_ylabel("training reward")
    axes[0].legend(loc="lower right")
    figure.savefig(picture, dpi=100)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/off-policy"))
    parser.add_argument("--lr", type=float, default=3e-4)
    parser.add_argument("--jobs", type=int, default=2, help="runs side by side; each needs about a core")
    parser.add_argument("--streaming", action="store_true")
    arguments = parser.parse_args()
    compared = (STREAMING_ALGORITHMS, STREAMING_SCHEDULES) if arguments.streaming else (ALGORITHMS, SCHEDULES)
    folder, jobs = arguments.out.absolute(), arguments.jobs
    folder.mkdir(parents=True, exist_ok=True)
    rows = write_task(folder)
    if not (folder / "start/tokenizer.json").exists():
        write_model(folder / "start", rows)
    runs = list(itertools.product(*compared, SEEDS))
    with ProcessPoolExecutor(jobs, get_context("spawn")) as pool:
        parts = [pool.submit(train_all, folder, arguments.lr, runs[job::jobs]) for job in range(jobs)]
        results = {key: rows for part in parts for key, rows in part.result().items()}
    report(results, *compared, folder / ("streaming.png" if arguments.streaming else "off_policy.png"))


if __name__ == "__main__":
    main()
