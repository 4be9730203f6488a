"""A training step on episodes of several turns, rlsys against TRL's GRPOTrainer: `python -m benchmarks.episodes`.

SmolLM2-135M-Instruct plays 8 episodes of one prompt. Each has 8 turns of exactly 24 tokens, with 64 tokens of tool
output between them. TRL's tool loop needs calls that a model writes, so its `rollout_func` plays them as that loop
does: one `generate` over the whole histories for each turn.

With `--endpoint`, it sets the rollout of such episodes as a chat through `env.fn` beside that through `env.agent`.
"""

import argparse
import json
import os
import time
from statistics import median

import rlsys
from benchmarks import common, observing
from benchmarks.common import MODEL, SAMPLES, apart
from benchmarks.step_time import BETA, LR, StepClock, trl_settings
from rlsys.utils.model_files import locate_model

TURNS, TURN_TOKENS, TOOL_TOKENS = 8, 24, 64


class Tool:
    def __init__(self, outputs):
        self._outputs = iter(outputs)

    def step(self, text):
        return rlsys.Reply(next(self._outputs, None))


def agent(base_url, api_key, model, prompt, outputs):
    from openai import OpenAI

    client, messages = OpenAI(base_url=base_url, api_key=api_key), prompt
    for output in [*outputs, ""]:
        reply = client.chat.completions.create(model=model, messages=messages).choices[0].message
        messages += [reply, {"role": "user", "content": output}]


def texts(prompt_tokens):
    """Returns the model's folder, two prompts, and the tool's outputs."""
    folder = str(locate_model(MODEL))
    return folder, common.make_prompts(folder, 2, prompt_tokens), common.make_prompts(folder, TURNS - 1, TOOL_TOKENS)


def run_rlsys(scratch, prompt_tokens, precision):
    """Returns the metrics of the second step."""
    folder, prompts, outputs = texts(prompt_tokens)
    (scratch / "train.jsonl").write_text("".join(json.dumps({"prompt": text}) + "\n" for text in prompts))
    config = {
        "run": {"dir": str(scratch / "run"), "steps": 2, "checkpoint_every": 0},
        "model": {"path": folder, "precision": precision},
        "data": {"train": str(scratch / "train.jsonl"), "prompts_per_step": 1},
        "rollout": {"group_size": SAMPLES, "max_new_tokens": TURN_TOKENS, "min_new_tokens": TURN_TOKENS},
        "env": {"fn": f"{__file__}:Tool", "args": {"outputs": outputs}, "max_turns": TURNS},
        "algorithm": {"name": "grpo", "reference": {"beta": BETA}},
        "optimizer": {"lr": LR},
    }
    (row,) = observing.train(config, scratch)
    assert row["text/steps"] == SAMPLES * TURNS * TURN_TOKENS
    return row


def run_rollouts(scratch, prompt_tokens, precision, env):
    """Returns the median seconds and prefilled tokens of the rollouts after the first. All rewards tie."""
    folder, prompts, outputs = texts(prompt_tokens)
    (scratch / "train.jsonl").write_text("".join(json.dumps({"prompt": text}) + "\n" for text in prompts))
    config = {
        "run": {"dir": str(scratch / "run"), "steps": 4, "checkpoint_every": 0},
        "model": {"path": folder, "precision": precision},
        "data": {"train": str(scratch / "train.jsonl"), "prompts_per_step": 1, "as_chat": True},
        "rollout": {"group_size": SAMPLES, "max_new_tokens": TURN_TOKENS, "min_new_tokens": TURN_TOKENS},
        "env": env | {"args": {"outputs": outputs}, "max_turns": TURNS},
        "rewards": [{"fn": "length"}],
        "algorithm": {"reference": {"beta": 0}},
    }
    rows = rlsys.train(config).metrics[1:]
    assert all((row["rollout/turns"], row["rollout/segments"]) == (TURNS, 1) for row in rows)
    return median(row["time/rollout"] for row in rows), median(row["rollout/prefilled"] for row in rows)


def compare_with_endpoint(work):
    seconds = {}
    for key, name in (("fn", "Tool"), ("agent", "agent")):
        seconds[key], prefilled = apart(run_rollouts, **work, env={key: f"{__file__}:{name}"})
        print(f"env.{key}, {work['precision']}: rollout {seconds[key]:.1f} s, prefilled {prefilled:,}", flush=True)
    print(f"ratio {seconds['agent'] / seconds['fn']:.2f}")


def run_trl(scratch, prompt_tokens, precision, setting):
    """Returns the seconds of one step, and of its rollout. A step takes minutes, so it has no warm-up."""
    os.environ["TRL_EXPERIMENTAL_SILENCE"] = "1"
    import torch
    from datasets import Dataset
    from trl import GRPOTrainer

    folder, prompts, outputs = texts(prompt_tokens)
    rollout_seconds = []

    @torch.no_grad()
    def play(prompts, trainer):
        began, encode, model = time.perf_counter(), trainer.processing_class.encode, trainer.model
        ids, mask = torch.tensor(list(map(encode, prompts))), []
        lengths = {"min_new_tokens": TURN_TOKENS, "max_new_tokens": TURN_TOKENS}
        for output in [*map(encode, outputs), []]:
            ids = model.generate(
                ids, attention_mask=torch.ones_like(ids), do_sample=True, top_k=0, use_cache=True, **lengths
            )
            ids = torch.cat([ids, torch.tensor([output], dtype=ids.dtype).expand(len(ids), -1)], 1)
            mask += [1] * TURN_TOKENS + [0] * len(output)
        rollout_seconds.append(time.perf_counter() - began)
        prompt_ids, completion_ids = ids[:, :prompt_tokens].tolist(), ids[:, prompt_tokens:].tolist()
        return {
            "prompt_ids": prompt_ids,
            "completion_ids": completion_ids,
            "logprobs": None,
            "env_mask": [mask] * len(ids),
        }

    longest = TURNS * TURN_TOKENS + (TURNS - 1) * TOOL_TOKENS
    settings = trl_settings(scratch, precision, setting, prompts=1, steps=1, max_completion_length=longest)
    clock, dataset = StepClock(), Dataset.from_dict({"prompt": prompts})
    options = {"args": settings, "train_dataset": dataset, "callbacks": [clock], "rollout_func": play}
    GRPOTrainer(folder, observing.scatter, **options).train()
    return clock.seconds[0], rollout_seconds[0]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prompt-tokens", type=int, default=common.WORKLOADS["L"]["tokens"])
    parser.add_argument("--trl", nargs="+", default=["sdpa:2"], metavar="ATTENTION:MICRO_BATCH")
    parser.add_argument("--endpoint", action="store_true")
    arguments = parser.parse_args()
    work = {"prompt_tokens": arguments.prompt_tokens, "precision": common.fastest_precision()}
    if arguments.endpoint:
        compare_with_endpoint(work)
        return
    ours = apart(run_rlsys, **work)
    inputs = arguments.prompt_tokens + SAMPLES * (TURNS - 1) * TOOL_TOKENS
    phases = ", ".join(f"{key} {ours[f'time/{key}']:.0f}" for key in ("rollout", "reference", "learn"))
    print(f"rlsys, {work['precision']}: {ours['seconds']:.0f} s ({phases})")
    prefilled = ours["rollout/prefilled"]
    print(f"  prefilled {prefilled:,} tokens, {prefilled / inputs:.3f} times the distinct inputs", flush=True)
    for setting in arguments.trl:
        seconds, rollout = apart(run_trl, **work, setting=setting)
        print(
            f"TRL ({setting}): {seconds:.0f} s (rollout {rollout:.0f}), ratio {seconds / ours['seconds']:.2f}",
            flush=True,
        )


if __name__ == "__main__":
    main()
