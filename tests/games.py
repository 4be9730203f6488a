"""Environments and tools, and checks of them that hold for either engine."""

import asyncio
import itertools
import time

import numpy as np

from rlsys.rollout.agents.environments import Reply

ONE_TOKEN = "rollout={max_new_tokens: 1, stop: [a, b, c, d, e, f, g, h, ' ', ':', '?', '<s>', '<unk>']}"
WHISPER = (ONE_TOKEN, f"env.fn={__file__}:Whisper", "rollout.group_size=32", "data.prompts_per_step=2", "run.steps=80")
WHISPER += ("optimizer={lr: 0.002, eps: 1e-8}", "algorithm={advantage: group_centered, entropy_coef: 0.02}")
_UNITS = itertools.count()
ROWS = [{"prompt": "c", "cue": cue, "answer": answer} for cue, answer in ("ae", "bf")]


def play(config, requests, rollout=None, *, isolated=False):
    """The groups of a rollout worker and, if the job has episodes, an environment worker, both in this process."""
    from rlsys.rollout.agents.worker import EnvironmentWorker
    from rlsys.rollout.proposers.params import SamplingParams
    from rlsys.rollout.worker import RolloutWorker

    rollout = rollout or RolloutWorker(config)
    if not config.env.is_on:
        return rollout.generate(requests)

    async def episodes():
        worker, unit = EnvironmentWorker(config, isolated=isolated), str(next(_UNITS))
        try:
            return await worker.play(rollout, unit, requests, SamplingParams.of(config, evaluation=False))
        finally:
            await rollout.end_unit(unit)
            await worker.close()

    return asyncio.run(episodes())


class Whisper:
    """All prompts are alike, so only the observation tells the answer."""

    def __init__(self, cue, answer):
        self._cues, self._answer = [cue], answer

    def step(self, text):
        return Reply(self._cues.pop()) if self._cues else Reply(reward=float(text == self._answer))


class Chatter:
    def __init__(self, fault=None):
        self._fault = fault

    async def step(self, text):
        if self._fault == "hang" and "e" in text:
            time.sleep(600)
        return {"raise": lambda: 1 / 0, "tuple": lambda: ("g", 1)}.get(self._fault, lambda: Reply("gh", 0.5))()


def add(a: int, b: int) -> int:
    """Adds.

    Args:
        a: One number.
        b: The other.
    """
    return a + b


def turns_keep_their_ids_and_only_they_are_trained(configure, tmp_path):
    from rlsys.training.plan import make_plan
    from tests import plain, tiny
    from tests.local import LocalJob, random_rewards

    rows = tiny.write_rows(tmp_path / "chat.jsonl", [{"prompt": "ef"}, {"prompt": "g"}])
    sampling = "rollout={temperature: 12, group_size: 24, max_new_tokens: 8, stop: [e, f, g, h]}"
    env = f"env={{fn: '{__file__}:Chatter', max_turns: 3}}"
    plan = make_plan(configure(f"data={{train: {rows}, as_chat: true}}", "rewards=[]", sampling, env))
    job, oracle = LocalJob(plan.config), plain.Trainer(plan.config)
    requests, spelled = [p.request(n, with_row=True) for n, p in enumerate(plan.train)], set()
    groups = play(plan.config, requests, job.rollout)
    for prompt, group in zip(plan.train, groups, strict=True):
        for made in group.trajectories:
            (segment,), turns = made.segments, (len(made.turns) + 1) // 2
            steps, whole = segment.steps["text"], np.append(segment.tokens, made.ids()[-1])
            assert whole[steps.positions + 1].tolist() == made.ids() and made.truncated
            forced = "".join(tiny.TOKENS[token] for token in np.delete(whole, steps.positions + 1))
            assert forced == f"<s>{prompt.text}:?" + ":gh:?" * (turns - 1)
            assert made.environment_reward in (0.5 * turns, 0.5 * (turns - 1))
            expected = plain.forward(oracle.model, made, 12)[1].detach()
            np.testing.assert_allclose(steps.logprobs[:, 0], expected, atol=1e-3)
            spelled |= {(tiny.TOKENS[a], tiny.TOKENS[b]) for a, b in itertools.pairwise(whole)}
    assert spelled & {("a", "b"), ("c", "d")}  # which the tokenizer would have merged
    assert groups[0].diagnostics["turns"] > 2
    job.train(groups, rewards := random_rewards(groups, 0))
    oracle.train(groups, rewards)
    plain.assert_same_state(job.state(), oracle.state())


def repeat(text: str, times: int = 1) -> str:
    """Repeats.

    Args:
        text: What to repeat.
        times: How often.
    """
    return text * times


class Doors:
    """Every move but 3 is wrong. With `strict`, one that is no number ends the game at no cost."""

    def __init__(self, strict=False):
        self._strict = strict

    def step(self, text):
        if text == "hang":
            time.sleep(600)
        if "3" in text:
            return Reply(reward=1.0)
        return Reply() if self._strict and not text.isdigit() else Reply("No.", reward=-0.1)
