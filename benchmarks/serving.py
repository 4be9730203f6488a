"""How little the engine waits, on a tiny model: `python -m benchmarks.serving`.

First a job whose tool is sometimes slow, and then completions with a long tail of lengths.
"""

import json
import random
import time
from dataclasses import replace

import numpy as np

import rlsys
from benchmarks.common import SAMPLES, apart

PROMPTS, TURNS, TURN_TOKENS, STEPS = 8, 6, 8, 4
USUAL_SECONDS, SLOW_SECONDS, SLOW_SHARE = 0.05, 3.0, 1 / 20
SLOTS, MEDIAN_LENGTH, LONGEST = 256, 40, 500


class SlowTool:
    """Its reward is its pause, so an episode's reward is the time that it could not have saved."""

    def step(self, text):
        seconds = SLOW_SECONDS if random.random() < SLOW_SHARE else USUAL_SECONDS
        time.sleep(seconds)
        return rlsys.Reply("ab", seconds)


def train_with_slow_tools(scratch, steps, sync):
    from tests import tiny

    return rlsys.train(
        {
            "run": {"dir": str(scratch / "run"), "steps": steps, "max_logged_samples": PROMPTS * SAMPLES},
            "model": {"path": str(tiny.write_model(scratch / "model"))},
            "data": {"train": tiny.write_rows(scratch / "rows.jsonl", tiny.task_rows()), "prompts_per_step": PROMPTS},
            "rollout": {"group_size": SAMPLES, "min_new_tokens": TURN_TOKENS, "max_new_tokens": TURN_TOKENS},
            "env": {"fn": f"{__file__}:SlowTool", "max_turns": TURNS},
            "sync": sync,
        }
    )


def slow_tools(scratch):
    """Returns for each step the seconds of its rollout, and the pauses of its slowest episode."""
    result = train_with_slow_tools(scratch, STEPS, {})
    samples = list(map(json.loads, (result.run_dir / "samples.jsonl").read_text().splitlines()))
    assert len(samples) == STEPS * PROMPTS * SAMPLES and all(row["rollout/turns"] == TURNS for row in result.metrics)
    return [
        (row["time/rollout"], max(sample["reward"] for sample in samples if sample["step"] == row["step"]))
        for row in result.metrics
    ]


def long_tail(scratch):
    """Returns the share of slots that are busy while requests wait, the steps taken, and those of fixed batches."""
    from rlsys.config.schema import Config, ModelConfig, RolloutConfig
    from rlsys.rollout.text_format import TextCandidate
    from rlsys.rollout.worker import RolloutWorker
    from tests import tiny

    rollout = RolloutConfig(engine="torch", group_size=SAMPLES, max_sequences=SLOTS, max_new_tokens=LONGEST)
    model = ModelConfig(str(tiny.write_model(scratch, max_position_embeddings=1024)), "text")
    worker = RolloutWorker(Config(model=model, rollout=replace(rollout, min_new_tokens=LONGEST)))
    rng, lengths, take = np.random.default_rng(0), {}, TextCandidate.take

    def take_until_its_length(candidate, *step):
        take(candidate, *step)
        if candidate not in lengths:
            lengths[candidate] = MEDIAN_LENGTH * rng.lognormal()
        candidate.is_done |= len(candidate.added) >= lengths[candidate]

    loop, steps = worker.engine.loop, []
    choose = loop._choose

    def counting():
        steps.append((len(worker.engine.decoder.hidden), bool(loop.waiting)))
        return choose()

    TextCandidate.take, loop._choose = take_until_its_length, counting
    groups = worker.generate(tiny.requests(4 * SLOTS // SAMPLES))
    counts = np.array([trajectory.count() for group in groups for trajectory in group.trajectories])
    in_batches = int(counts.reshape(-1, SLOTS).max(1).sum())
    return np.mean([rows for rows, waiting in steps if waiting]) / SLOTS, len(steps), in_batches


def main():
    for seconds, pauses in apart(slow_tools):
        print(f"slow tools: rollout {seconds:.2f} s, longest pauses {pauses:.2f} s, ratio {seconds / pauses:.2f}")
    busy, steps, in_batches = apart(long_tail)
    print(f"long tail: {busy:.1%} of slots busy while requests wait; {steps} steps, and {in_batches} in batches")


if __name__ == "__main__":
    main()
