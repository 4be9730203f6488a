"""Where one step's time goes, by phase and by operator: `python -m benchmarks.operators`.

The workers of the step benchmark run in one process, without Ray. Each phase stands beside its floor: its arithmetic at
the rate of the fastest large matrix product, or the bytes that it must move at the rate of a large copy.
"""

import argparse
import time
from collections import Counter, defaultdict
from contextlib import contextmanager, nullcontext
from statistics import median

import numpy as np
import torch

from benchmarks import common
from benchmarks.common import MODEL, NEW_TOKENS, SAMPLES, WORKLOADS, apart
from benchmarks.step_time import job_settings, product_rate
from rlsys.utils.model_files import locate_model

STEPS, SHOWN = 3, 8
# For each parameter: the norm reads the gradient; AdamW reads it, and reads and writes the weight and two moments.
OPTIMISER_BYTES = 8 * 4


class Phases:
    """Notes the `seconds` of each phase of a step, and if it is `profiled` those of its `operators` too."""

    def __init__(self, profiled=False):
        self._profiled = profiled
        self.seconds = Counter()
        self.operators = defaultdict(Counter)

    @contextmanager
    def phase(self, name):
        with torch.profiler.profile() if self._profiled else nullcontext() as profile:
            start = time.perf_counter()
            yield
            self.seconds[name] += time.perf_counter() - start
        if self._profiled:
            self.operators[name].update(own_seconds(profile.profiler.kineto_results.events()))


def own_seconds(events):
    """Returns the seconds in each operator, less those in the operators that it calls."""
    seconds, enclosing = Counter(), []
    for start, length, name in sorted((event.start_ns(), -event.duration_ns(), event.name()) for event in events):
        name = "compiled kernels" if "compiled" in name.lower() else name.rpartition("::")[2]
        while enclosing and enclosing[-1][0] <= start:
            enclosing.pop()
        if enclosing:
            seconds[enclosing[-1][1]] += length / 1e9
        seconds[name] -= length / 1e9
        enclosing.append((start - length, name))
    return seconds


def profile_step(_, prompts, tokens, precision, overrides):
    """Returns by phase the median seconds of some steps, the seconds by operator in one more, and the floor."""
    from transformers import AutoTokenizer

    import rlsys
    from rlsys.trajectory import Request
    from tests import local

    folder = str(locate_model(MODEL))
    settings = job_settings(folder, precision) | {"data": {"train": "unused"}, "rewards": [{"fn": "exact_match"}]}
    job = local.LocalJob(rlsys.load_config(settings, overrides))
    texts = iter(common.make_prompts(folder, prompts * (STEPS + 2), tokens))
    encode, rng = AutoTokenizer.from_pretrained(folder).encode, np.random.default_rng(0)
    history = []

    def as_phase(owner, method, name):
        function = getattr(owner, method)

        def call(*arguments, **options):
            with history[-1].phase(name):
                return function(*arguments, **options)

        setattr(owner, method, call)

    as_phase(job.rollout, "generate", "rollout")
    as_phase(job.reference, "score", "reference")
    as_phase(job.learner.engine, "forward", "forward, and the head's backward")
    as_phase(job.learner.engine, "backward", "backward")
    as_phase(job.learner.engine, "step", "optimiser")
    as_phase(job, "sync", "publishing")
    for step in range(STEPS + 2):
        history.append(Phases(profiled=step > STEPS))
        groups = job.rollout.generate([Request(at, np.array(encode(next(texts))), at) for at in range(prompts)])
        job.train(groups, rng.random((prompts, SAMPLES)).tolist())
        job.sync()
    floors = _floors(job.learner.policy, prompts, tokens, precision)
    return {
        name: (median(phases.seconds[name] for phases in history[1:-1]), history[-1].operators[name], floor)
        for name, floor in floors.items()
    }


def _floors(policy, prompts, tokens, precision):
    config, rate = policy.model.config, product_rate(precision)
    whole = common.text_operations(config, prompts, tokens) / rate
    head = common.head_operations(config, prompts * SAMPLES * NEW_TOKENS) / rate
    layers = whole - head
    source = torch.ones(1 << 26)
    copy = source.clone()
    byte = min(common.timed(copy.copy_, source)[1] for _ in range(10)) / (2 * source.nbytes)
    parameters = sum(weight.numel() for weight in policy.parameters())
    weights = sum(weight.nbytes for weight in policy.parameters())
    # The learner multiplies by the head four times: for its logits, the reference's, and two gradients.
    return {
        "rollout": max(whole, NEW_TOKENS * weights * byte),
        "reference": layers,
        "forward, and the head's backward": layers + 4 * head,
        "backward": 2 * layers,
        "optimiser": OPTIMISER_BYTES * parameters * byte,
        "publishing": 2 * weights * byte,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--precision", choices=["fp32", "bf16"], help="default: bf16 where the hardware has it")
    parser.add_argument("overrides", nargs="*", help="for the job's config, such as model.compile=false")
    arguments = parser.parse_args()
    precision = arguments.precision or common.fastest_precision()
    for name in arguments.workloads:
        phases = apart(profile_step, **WORKLOADS[name], precision=precision, overrides=arguments.overrides)
        total, floor = (sum(phase[at] for phase in phases.values()) for at in (0, 2))
        print(f"{name}, {precision}: {total:.2f} s, floor {floor:.2f}")
        for phase, (seconds, operators, floor) in phases.items():
            largest = ", ".join(f"{key} {value:.2f}" for key, value in Counter(operators).most_common(SHOWN))
            print(f"  {phase}: {seconds:.2f} s, floor {floor:.2f}\n    {largest}", flush=True)


if __name__ == "__main__":
    main()
