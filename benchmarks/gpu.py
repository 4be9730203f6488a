"""rlsys beside plain transformers, on a model of Qwen3-0.6B's shape with random weights: `python -m benchmarks.gpu`.

`step` times a GRPO step of a real job through Ray and DeepSpeed: sampling exactly --new-tokens, the reference's
log-probabilities, and one AdamW update of float32 master weights. Plain transformers does the same in one process, with
the fastest of several settings for each role. `kernels` times tree attention, the head's scores and the torch engine.
"""

import argparse
import multiprocessing
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, fields, replace
from functools import partial
from itertools import product
from pathlib import Path
from statistics import median

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

import rlsys
from benchmarks import common, observing
from rlsys.model.compiling import compiled_score_logits
from rlsys.model.loading import load_policy
from rlsys.objectives import score_logits
from rlsys.rollout.worker import RolloutWorker
from rlsys.trajectory import Request
from rlsys.utils.allocator import ALLOCATOR
from tests import gpu_checks, tiny
from tests.gpu import observed

VOCABULARY = 151_936
SHAPE = {
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "vocab_size": VOCABULARY,
    "tie_word_embeddings": True,
}
DTYPES = {"bf16": torch.bfloat16, "fp32": torch.float32}
BETA = 0.04
LR = 1e-6


@dataclass(frozen=True)
class Workload:
    prompts: int
    group_size: int
    prompt_tokens: int
    new_tokens: int
    warmup: int  # untimed steps, in which kernels are compiled
    steps: int
    layers: int

    @property
    def sequences(self):
        return self.prompts * self.group_size

    def draw(self, *shape):
        """Returns random token ids, none of them special."""
        return np.random.default_rng(shape).integers(3, VOCABULARY, shape)


WORKLOADS = {
    "cuda": Workload(prompts=8, group_size=8, prompt_tokens=512, new_tokens=256, warmup=2, steps=3, layers=28),
    # Only to try the benchmark. In float32, all 28 layers take 2.4 GB for each of the job's eight or so copies.
    "cpu": Workload(prompts=1, group_size=2, prompt_tokens=8, new_tokens=2, warmup=1, steps=1, layers=2),
}


@dataclass(frozen=True)
class Setup:
    folder: Path  # of the model
    device: str
    precision: str
    workload: Workload
    compiles: bool  # whether torch.compile is among the settings that are tried

    def seconds(self, work):
        """Returns the median time of `work()`, after the warm-up."""
        times = []
        for _ in range(self.workload.warmup + self.workload.steps):
            start = self.clock()
            work()
            times.append(self.clock() - start)
        return median(times[self.workload.warmup :])

    def clock(self):
        if self.device == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter()

    def load(self):
        model = transformers.AutoModelForCausalLM.from_pretrained(self.folder, dtype=DTYPES[self.precision])
        return model.to(self.device)

    def sample(self, model, prompts, **options):
        """Returns transformers' sequences, [prompts x group size, prompt tokens + new tokens]."""
        return model.generate(
            prompts,
            attention_mask=torch.ones_like(prompts),
            do_sample=True,
            top_k=0,
            num_return_sequences=self.workload.group_size,
            min_new_tokens=self.workload.new_tokens,
            max_new_tokens=self.workload.new_tokens,
            **options,
        )


def write_model(setup):
    """Writes the weights in bf16, as Qwen3's are published, and a tokenizer whose words are the ids."""
    special = {"eos_token_id": tiny.EOS, "pad_token_id": tiny.EOS}
    config = transformers.Qwen3Config(num_hidden_layers=setup.workload.layers, **SHAPE, **special)
    torch.manual_seed(0)
    with torch.device(setup.device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(setup.folder)
    words = [*tiny.TOKENS[:3], *map(str, range(3, VOCABULARY))]
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, unk_token="<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="</s>").save_pretrained(setup.folder)
    where = torch.cuda.get_device_name() if setup.device == "cuda" else f"{torch.get_num_threads()} CPU threads"
    print(f"{where}, {setup.precision}; torch {torch.__version__}, transformers {transformers.__version__}")
    print(f"{model.num_parameters():,} parameters; {setup.workload}")


def time_rlsys(setup, overrides):
    """Returns the median seconds of the step and of each role, and the peak bytes of each role's process."""
    workload = setup.workload
    steps = workload.warmup + workload.steps
    prompts = workload.draw(steps * workload.prompts, workload.prompt_tokens)
    rows = [{"prompt": " ".join(map(str, prompt))} for prompt in prompts]
    lengths = {"min_new_tokens": workload.new_tokens, "max_new_tokens": workload.new_tokens}
    settings = {
        "run": {"dir": str(setup.folder.with_name("run")), "steps": steps, "checkpoint_every": 0},
        "model": {"path": str(setup.folder), "precision": setup.precision},
        "data": {
            "train": tiny.write_rows(setup.folder.with_name("rows.jsonl"), rows),
            "prompts_per_step": workload.prompts,
            "max_prompt_tokens": workload.prompt_tokens,
        },
        "rewards": [{"fn": f"{observing.__file__}:scatter"}],
        "rollout": {"group_size": workload.group_size, **lengths},
        "algorithm": {"name": "grpo", "reference": {"beta": BETA, "divergence": "k3"}},
        "optimizer": {"lr": LR},
    }
    result, by_role = observed.train(rlsys.load_config(settings, overrides))
    timed = result.metrics[workload.warmup :]
    assert all(row["text/steps"] == workload.sequences * workload.new_tokens for row in timed)
    assert not any(row["reward/tied_groups"] or row["skipped_updates"] for row in timed)
    assert all(observation.devices == [setup.device] for role in by_role for observation in by_role[role])
    phases = {"rollout": "rollout", "reference": "reference", "learner": "learn", "step": "step"}
    seconds = {name: median(row[f"time/{phase}"] for row in timed) for name, phase in phases.items()}
    return seconds, {role: max(observation.peak_bytes for observation in by_role[role]) for role in by_role}


class PlainTrainer:
    """GRPO on transformers alone. Each role's method takes the settings that decide its speed."""

    def __init__(self, setup):
        self.setup = setup
        self.policy = setup.load()
        self.frozen = setup.load().requires_grad_(False)
        self.weights = list(self.policy.parameters())
        self.masters = [weight.detach().float() for weight in self.weights]  # in float32, the weights themselves
        self.optimizer = torch.optim.AdamW(self.masters, LR, weight_decay=0.0, fused=True)
        workload = setup.workload
        self.prompts = torch.tensor(workload.draw(workload.prompts, workload.prompt_tokens), device=setup.device)
        self.compiled_logprobs = torch.compile(self._logprobs, dynamic=False)

    def rollout(self, attention, compiles):
        """On a GPU, transformers compiles the decoding step into a CUDA graph if the cache is static."""
        self.policy.set_attn_implementation(attention)
        options = {"cache_implementation": "static"} if compiles else {}
        self.sequences = self.setup.sample(self.policy, self.prompts, **options)

    @torch.no_grad()
    def reference(self, attention, micro_batch, compiles):
        self.frozen.set_attn_implementation(attention)
        logprobs = self.compiled_logprobs if compiles else self._logprobs
        self.reference_logprobs = torch.cat([logprobs(self.frozen, part) for part in self.sequences.split(micro_batch)])

    def learner(self, attention, micro_batch, compiles):
        self.policy.set_attn_implementation(attention)
        workload = self.setup.workload
        rewards = torch.tensor(observing.scatter(self.sequences[:, workload.prompt_tokens :].tolist()))
        rewards = rewards.to(self.setup.device).view(workload.prompts, workload.group_size)
        advantages = ((rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-6)).view(-1, 1)
        self.policy.zero_grad()
        self.optimizer.zero_grad()
        for start in range(0, workload.sequences, micro_batch):
            rows = slice(start, start + micro_batch)
            logprobs = (self.compiled_logprobs if compiles else self._logprobs)(self.policy, self.sequences[rows])
            ratio = (logprobs - logprobs.detach()).exp()  # 1 with one update a batch, so nothing is clipped
            gap = self.reference_logprobs[rows] - logprobs
            losses = BETA * (gap.exp() - gap - 1) - ratio * advantages[rows]
            (losses.mean(1).sum() / workload.sequences).backward()
        for master, weight in zip(self.masters, self.weights, strict=True):
            master.grad = weight.grad.float()
        torch.nn.utils.clip_grad_norm_(self.masters, 1.0)
        self.optimizer.step()
        if self.setup.precision != "fp32":
            with torch.no_grad():
                torch._foreach_copy_(self.weights, self.masters)

    def _logprobs(self, model, sequences):
        new_tokens = self.setup.workload.new_tokens
        logits = model(sequences[:, :-1], use_cache=False, logits_to_keep=new_tokens).logits.float()
        return logits.gather(-1, sequences[:, -new_tokens:, None])[..., 0] - logits.logsumexp(-1)


def fastest_settings(setup, work, candidates):
    """Times `work(**settings)` for each candidate, and the fastest again compiled. Returns the winner."""

    def seconds(settings):
        label = f"transformers' {work.__name__} with {settings}"
        try:
            taken = setup.seconds(partial(work, **settings))
        except torch.OutOfMemoryError:
            print(f"{label}: out of memory")
            return float("inf")
        print(f"{label}: {taken:.3f} s")
        return taken

    timed = [(seconds(settings), settings) for settings in (given | {"compiles": False} for given in candidates)]
    if setup.compiles:
        settings = min(timed, key=lambda pair: pair[0])[1] | {"compiles": True}
        timed.append((seconds(settings), settings))
    return min(timed, key=lambda pair: pair[0])[1]


def time_transformers(setup):
    """Returns the median seconds of the step and of each role, and the peak bytes of the one process."""
    trainer = PlainTrainer(setup)
    attentions = ("sdpa", "eager")
    sizes = sorted({min(setup.workload.group_size * groups, setup.workload.sequences) for groups in (1, 2, 4)})
    scoring = [{"attention": attention, "micro_batch": size} for attention, size in product(attentions, sizes)]
    candidates = {"rollout": [{"attention": name} for name in attentions], "reference": scoring, "learner": scoring}
    best = {role: fastest_settings(setup, getattr(trainer, role), candidates[role]) for role in candidates}
    print(f"transformers' fastest: {best}")
    if setup.device == "cuda":
        torch.cuda.reset_peak_memory_stats()
    rows = []
    for _ in range(setup.workload.steps):
        row = {}
        for role, settings in best.items():
            start = setup.clock()
            getattr(trainer, role)(**settings)
            row[role] = setup.clock() - start
        rows.append(row | {"step": sum(row.values())})
    return common.medians(rows), {"step": observed.peak_bytes()}


def report_step(name, workload, seconds, peaks):
    print(f"\n{name:<14}{'seconds':>9}{'new tokens/s':>14}{'peak GiB':>10}")
    for role, taken in seconds.items():
        peak = f"{peaks[role] / 2**30:.2f}" if role in peaks else ""
        print(f"  {role:<12}{taken:>9.3f}{workload.sequences * workload.new_tokens / taken:>14,.1f}{peak:>10}")
    print()


def compare(setup, contestants):
    """Prints each one's time, and its ratio to the first."""
    times = {name: setup.seconds(work) for name, work in contestants.items()}
    first = next(iter(times.values()))
    print("; ".join(f"{name}: {1000 * taken:.1f} ms ({taken / first:.2f} x)" for name, taken in times.items()))


def compare_attention(setup):
    """A forward and a backward pass over one group."""
    workload = setup.workload
    policy = load_policy(gpu_checks.config_for(setup.folder, setup.precision))
    stock = setup.load()
    prompt = workload.draw(workload.prompt_tokens)
    group = [tiny.completion(prompt, chosen) for chosen in workload.draw(workload.group_size, workload.new_tokens)]
    (micro,) = policy.pack(group, 1 << 20).micro_batches
    sequences = torch.tensor(np.array([trajectory.segments[0].tokens for trajectory in group]), device=setup.device)

    def tree(fused):
        policy.uses_flex_attention = fused
        policy(micro.tree).sum().backward()

    contestants = {}
    if setup.device == "cuda":
        contestants["tree with FlexAttention"] = partial(tree, fused=True)
    else:
        print("FlexAttention is left out: on a CPU it has no backward pass")
    contestants["tree in blocks of SDPA"] = partial(tree, fused=False)
    contestants["separate sequences"] = lambda: stock.model(sequences, use_cache=False)[0].sum().backward()
    compare(setup, contestants)


def compare_scores(setup):
    """A chunk of the head's logits."""
    rows = min(448, setup.workload.sequences * setup.workload.new_tokens)
    logits, reference = torch.randn(2, rows, 1, VOCABULARY, device=setup.device)
    choices = torch.zeros(rows, 1, dtype=torch.long, device=setup.device)

    def score(function):
        scores = function(logits.detach().requires_grad_(), choices, reference_logits=reference, divergence="jsd")
        (scores.logprobs + scores.divergence).sum().backward()

    compare(setup, {"compiled scores": partial(score, compiled_score_logits), "eager": partial(score, score_logits)})


def compare_sampling(setup):
    workload = setup.workload
    lengths = {"min_new_tokens": workload.new_tokens, "max_new_tokens": workload.new_tokens}
    config = gpu_checks.config_for(setup.folder, setup.precision, group_size=workload.group_size, **lengths)
    prompts = workload.draw(workload.prompts, workload.prompt_tokens)
    requests = [Request(index, prompt, index) for index, prompt in enumerate(prompts)]
    ours = partial(RolloutWorker(config).generate, requests)
    theirs = partial(setup.sample, setup.load(), torch.tensor(prompts, device=setup.device))
    compare(setup, {"the torch engine": ours, "transformers' generate": theirs})


def apart(function, setup):
    """Returns `function(setup)` from a new process, whose memory is free again afterwards."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, setup).result()


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("benchmark", choices=["step", "kernels"])
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="for rlsys's job, as cluster.colocate=false")
    parser.add_argument("--device", choices=list(WORKLOADS), default="cuda")
    parser.add_argument("--engine", choices=["torch", "vllm"], default="torch", help="of rlsys's job")
    parser.add_argument("--precision", choices=list(DTYPES), help="default: bf16, except on a CPU that emulates it")
    purpose = "try torch.compile for transformers too (default: on a GPU)"
    parser.add_argument("--compile", action=argparse.BooleanOptionalAction, help=purpose)
    for field in fields(Workload):
        defaults = ", ".join(f"{getattr(workload, field.name)} on {device}" for device, workload in WORKLOADS.items())
        parser.add_argument(f"--{field.name.replace('_', '-')}", type=int, metavar="N", help=f"default: {defaults}")
    arguments = parser.parse_args()
    given = {field.name: size for field in fields(Workload) if (size := getattr(arguments, field.name)) is not None}
    arguments.workload = replace(WORKLOADS[arguments.device], **given)
    if min(given.values(), default=1) < 1 or arguments.workload.group_size < 2:
        parser.error("each size must be at least 1, and --group-size at least 2")
    if arguments.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch finds no GPU; --device=cpu tries the benchmark on the CPU")
    return arguments


def main():
    arguments = parse_arguments()
    if arguments.device == "cpu":
        os.environ.update(ALLOCATOR, CUDA_VISIBLE_DEVICES="")  # for the processes to come, as for rlsys's workers
    compiles = arguments.device == "cuda" if arguments.compile is None else arguments.compile
    precision = arguments.precision or ("bf16" if arguments.device == "cuda" else common.fastest_precision())
    with tempfile.TemporaryDirectory() as scratch:
        setup = Setup(Path(scratch, "model"), arguments.device, precision, arguments.workload, compiles)
        apart(write_model, setup)
        if arguments.benchmark == "kernels":
            for comparison in (compare_attention, compare_scores, compare_sampling):
                apart(comparison, setup)
            return
        ours = time_rlsys(setup, [f"rollout.engine={arguments.engine}", *arguments.overrides])
        report_step(f"rlsys, {arguments.engine}", setup.workload, *ours)  # at once, in case time runs out
        theirs = apart(time_transformers, setup)
    report_step(f"rlsys, {arguments.engine}", setup.workload, *ours)
    report_step("transformers", setup.workload, *theirs)
    print(f"A step of transformers takes {theirs[0]['step'] / ours[0]['step']:.2f} x the time of rlsys's")


if __name__ == "__main__":
    main()
