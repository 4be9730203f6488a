"""The workers of a job in this process, with real DeepSpeed and no Ray."""

import json
import tempfile
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
from deepspeed import utils as zero

from rlsys.config.algorithm import PRESETS
from rlsys.data.dataset import demonstration
from rlsys.learner.algorithm import Algorithm
from rlsys.learner.engine import STAGE_3, STATES, Rendezvous
from rlsys.learner.shares import share_batch
from rlsys.learner.worker import LearnerWorker
from rlsys.reference.worker import ReferenceWorker
from rlsys.rollout.worker import RolloutWorker
from rlsys.training.plan import make_plan
from rlsys.trajectory import completions_of
from tests import plain, tiny

# Otherwise ZeRO-3 would keep every parameter of a tiny model whole.
STAGE_3.update(dict.fromkeys(STAGE_3, 0))

RL_PRESETS = [name for name in PRESETS if name not in ("sft", "distill")]


class LocalJob:
    def __init__(self, config, rendezvous=None):
        self.config, self.version = config, 0
        self.rollout = RolloutWorker(config)
        self.learner = LearnerWorker(config, rendezvous or Rendezvous(str(Path(tempfile.mkdtemp(), "store"))))
        has_worker = config.algorithm.reference.beta and not config.reference_on_learners
        self.reference = ReferenceWorker(config) if has_worker else None
        if self.reference:
            self.learner.module.set_reference_heads(self.reference.frozen_heads())

    def sync(self):
        by_rank = self.learner.engine.gather(list(self.learner.weights()))
        self.rollout.load(self.version, [bucket for buckets in by_rank for bucket in buckets])

    def train(self, groups, rewards):
        self.version += 1
        references = self.reference and self.reference.score(groups)
        return train(self.learner, self.config, groups, rewards, references)

    def state(self):
        engine = self.learner.engine
        return {(name, state): whole_state(engine, name, state).clone() for name in engine.shapes for state in STATES}


def whole_state(engine, name, state):
    """By DeepSpeed's own gathering, of which a checkpoint uses nothing."""
    if engine._stage == 0:
        return engine._stage_0_state(name, state)
    if state == "weights":
        return zero.safe_get_full_fp32_param(engine._parameters[name])
    return zero.safe_get_full_optimizer_state(engine._parameters[name], state)


def save(learner, folder):
    """Writes a rank's files of a checkpoint. Returns the counters, and the digests from its receipt."""
    counters = learner.begin_saving(folder, ())
    learner.finish_saving()
    receipt = folder / f"receipt-{learner.engine.rank}"
    files = json.loads(receipt.read_text())
    receipt.unlink()
    return counters, files


def train(learner, config, groups, rewards, references=None):
    """The driver's part too. The rank gets no groups but those of its share."""
    engine, batch, made = learner.engine, learner._counters.version, list(map(completions_of, groups))
    algorithm = Algorithm(config)
    stale = any(group.version != batch for group in groups) and not config.is_decoupled
    shares, advantages = share_batch(algorithm, batch, made, rewards, engine.ranks, stale=stale)
    share = shares[engine.rank]
    own = (parts and {slot: parts[slot] for slot in share.slots} for parts in (groups, references))
    metrics, critic = learner.train(share, *own)
    return metrics, advantages | {key: value for part in engine.gather(critic) for key, value in part.items()}


def random_rewards(groups, seed):
    """With a tied group where there are several, and an unscored trajectory."""
    rng = np.random.default_rng(seed)
    rewards = [rng.random(len(group.trajectories)).tolist() for group in groups]
    if len(groups) > 2:
        rewards[1] = [0.35] * len(rewards[1])
    rewards[0][1] = None
    return rewards


def requests_for(prompts):
    return [prompt.request(seed) for seed, prompt in enumerate(prompts)]


@patch("torch.nn.functional.linear", torch.nn.functional.linear)  # as `stock_linear`, for each of a rank's cases
def compare_with_plain(config, rendezvous=None, prompts=3):
    """Trains a fresh batch, a stale one and a fresh one, beside the plain formulas. Returns the learner's metrics."""
    plan = make_plan(config) if not config.kind.writes_text or config.algorithm.supervised else None
    config = plan.config if plan else config
    job, oracle, history = LocalJob(config, rendezvous), plain.Trainer(config), []
    for batch in range(3):
        if batch != 1:
            job.sync()
        taken = plan and plan.train[batch : batch + prompts]
        if config.algorithm.supervised:
            groups, rewards = [demonstration(prompt, config, batch) for prompt in taken], [[0.0]] * prompts
        else:
            groups = job.rollout.generate(requests_for(taken) if plan else tiny.requests(prompts, batch))
            rewards = random_rewards(groups, batch)
        history.append(metrics := job.train(groups, rewards)[0])
        expected = oracle.train(groups, rewards)
        np.testing.assert_allclose([metrics["loss/total"], metrics["grad_norm"]], expected, rtol=1e-3, atol=1e-5)
        plain.assert_same_state(job.state(), oracle.state())
    return history
