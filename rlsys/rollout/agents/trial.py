"""Trying an agent on a real row, with made-up replies, before any model is loaded."""

import asyncio

import numpy as np

from rlsys.config.schema import Config
from rlsys.errors import InputError
from rlsys.rollout.agents.session import EpisodeId
from rlsys.rollout.agents.worker import EnvironmentWorker
from rlsys.rollout.completions import Completions
from rlsys.rollout.proposers.params import SamplingParams, Turn
from rlsys.trajectory import Group, Prompt, Request
from rlsys.utils.waiting import in_thread

_REPLY = "I do not know."


class _MadeUpReplies:
    """A `TurnEngine` without a model, which always says the same."""

    def __init__(self, config: Config) -> None:
        tokenizer = config.kind.load_tokenizer()
        self._completions = Completions(tokenizer, config.rollout)
        self._ids = np.array(tokenizer.continuation("\n", _REPLY, {}) + tokenizer.end_ids[:1], np.int32)

    async def turn(self, request: Request, params: SamplingParams, turn: Turn) -> Group:
        logprobs = np.zeros(len(self._ids), np.float32)
        return Group((self._completions.trajectory(request.tokens, request.pictures, self._ids, logprobs, ended=True),))

    def forget(self, episode: EpisodeId) -> None:
        """It keeps nothing."""


def try_agent(config: Config, prompt: Prompt) -> dict[str, str]:
    """Plays one episode in another process, and returns what came of it, in words. Raises InputError if it fails."""

    async def play() -> list[Group]:
        worker = EnvironmentWorker(config.for_debugging(), isolated=not config.cluster.in_process)
        params = SamplingParams(1, config.rollout.temperature, config.rollout.top_p, config.rollout.top_k)
        try:
            return await worker.play(_MadeUpReplies(config), "trial", [prompt.request(0, with_row=True)], params)
        finally:
            await worker.close()

    (group,) = in_thread(lambda: asyncio.run(play())).result()  # the caller may have an event loop
    for failure in group.failures:
        told = f"env.agent: on prompt {prompt.id!r}, where each reply is {_REPLY!r}, the agent {failure.cause}"
        raise InputError(f"{told}\n{failure.traceback}".rstrip())
    (trajectory,) = group.trajectories
    counts = f"calls: {group.diagnostics['turns']:g}, segments: {len(trajectory.segments)}"
    ending = "ran into a limit under `env`" if trajectory.truncated else f"returned {trajectory.environment_reward}"
    facts = {"agent": " ".join([f"{ending}, where each reply is {_REPLY!r} ({counts}).", *group.notes])}
    if trajectory.environment_reward is None and all(reward.fn == "environment" for reward in config.rewards):
        facts["warning"] = "the agent returned None, and the job has no other reward, so such episodes are not trained"
    return facts
