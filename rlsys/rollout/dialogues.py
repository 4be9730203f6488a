"""Dialogues of several turns, on any engine. Generated ids are kept as they are, and observations are forced."""

import copy
import inspect
import math
import time
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from numbers import Real
from statistics import fmean
from typing import Any

import numpy as np

from rlsys.config import Config
from rlsys.environments import Reply
from rlsys.errors import InputError, RunError
from rlsys.functions import load_function, named_arguments, what_it_raised
from rlsys.policies.loading import load_tokenizer
from rlsys.rollout.diagnostics import Proposal, diagnose
from rlsys.rollout.engines import Engine
from rlsys.tools import Toolbox, load_tools, template_arguments
from rlsys.trajectory import TEXT, Messages, Prompt, Request, Steps, Trajectory
from rlsys.waiting import OwnThread, awaited


@dataclass
class _Dialogue:
    request: Request
    member: int
    seconds: float  # that its environment has left
    environment: Any = None
    thread: OwnThread = field(default_factory=OwnThread)
    added: list[int] = field(default_factory=list)  # all tokens after the prompt
    turns: list[Trajectory] = field(default_factory=list)
    messages: Messages = field(default_factory=list)
    reward: float = 0.0
    truncated: bool = False

    def next_request(self) -> Request:
        first, added = self.request, np.array(self.added, self.request.tokens.dtype)
        seed = int(np.random.default_rng([first.seed, self.member, len(self.turns)]).integers(1 << 62))
        marked = None if first.marked is None else np.concatenate([first.marked, added])
        return replace(first, tokens=np.concatenate([first.tokens, added]), marked=marked, seed=seed)

    def trajectory(self) -> Trajectory:
        """The last turn's input holds all the others."""
        steps, last = [turn.segments[0].steps[TEXT] for turn in self.turns], self.turns[-1]
        joined = Steps(*(np.concatenate(part) for part in zip(*(vars(own).values() for own in steps), strict=True)))
        segment = replace(last.segments[0], steps={TEXT: joined})
        return Trajectory((segment,), last.text, self.truncated, self.messages, self.reward)


def check_environment(config: Config, prompt: Prompt) -> None:
    if config.env.tools and isinstance(prompt.content, str):
        raise InputError("env.tools: need prompts that are messages; data.as_chat=true makes them so")
    if config.env.fn:
        make, offered = load_function(config.env.fn, "env.fn"), {**prompt.columns, "prompt": None, "seed": 0}
        try:
            inspect.signature(make).bind(**named_arguments(make, offered) | config.env.args)
        except TypeError as error:
            raise InputError(f"env.fn: cannot call it: {error}. It is offered: {', '.join(offered)}") from None


class Dialogues:
    def __init__(self, config: Config, engine: Engine) -> None:
        self._config, self._engine, self._tokenizer = config, engine, load_tokenizer(config)
        self._make = load_function(config.env.fn, "env.fn") if config.env.fn else None
        self._tools, self._template = load_tools(config), template_arguments(config, self._tokenizer)

    def propose(self, requests: Sequence[Request], *, evaluation: bool) -> list[Proposal]:
        first, seconds = self._engine.propose(requests, evaluation=evaluation), self._config.env.timeout
        groups = [[_Dialogue(own, n, seconds) for n in range(len(first[0].trajectories))] for own in requests]
        live, turns = [e for group in groups for e in group], [t for made in first for t in made.trajectories]
        with ExitStack() as threads:
            for dialogue in live:
                threads.callback(dialogue.thread.close)
            while live := self._answer(live, turns):
                made = self._engine.propose([e.next_request() for e in live], evaluation=evaluation, alone=True)
                turns = [proposal.trajectories[0] for proposal in made]
        return list(map(_proposal, groups))

    def _answer(self, dialogues: list[_Dialogue], turns: Sequence[Trajectory]) -> list[_Dialogue]:
        """Returns those that go on. Their environments work side by side."""
        for dialogue, turn in zip(dialogues, turns, strict=True):
            dialogue.turns.append(turn)
            dialogue.added += turn.ids()
            dialogue.messages.append({"role": "assistant", "content": turn.text})
            dialogue.truncated = turn.truncated
        began, going_on = time.monotonic(), []
        for dialogue, answer in [(own, self._start_step(own)) for own in dialogues if not own.truncated]:
            try:
                reply, seconds = answer.result(max(0, began + dialogue.seconds - time.monotonic()))
            except TimeoutError:
                dialogue.seconds, dialogue.truncated = -1, True
                continue
            dialogue.seconds -= seconds
            dialogue.reward += float(reply.reward or 0)
            if reply.observation is not None:
                dialogue.truncated = not self._observe(dialogue, reply.observation)
                going_on += [] if dialogue.truncated else [dialogue]
        return going_on

    def _observe(self, dialogue: _Dialogue, observation: str | Messages) -> bool:
        """Whether there is room for it, and for a whole turn after it."""
        env, request, tokenizer = self._config.env, dialogue.request, self._tokenizer
        messages = [{"role": "user", "content": observation}] if isinstance(observation, str) else observation
        try:
            chat = not isinstance(request.row["prompt"], str)
            ids = tokenizer.between_turns(dialogue.added[-1], messages, self._template if chat else None)
        except ValueError as error:
            raise RunError(f"the observation for prompt {request.prompt_id!r} cannot be written: {error}") from None
        room = min(env.max_tokens, (tokenizer.context_length or math.inf) - len(request.tokens))
        needed = len(dialogue.added) + len(ids) + self._config.rollout.max_new_tokens
        if len(dialogue.turns) >= env.max_turns or needed > room:
            return False
        dialogue.added += ids
        dialogue.messages += messages
        return True

    def _start_step(self, dialogue: _Dialogue) -> Future[tuple[Reply, float]]:
        answer, who = Future[tuple[Reply, float]](), f"the environment, on prompt {dialogue.request.prompt_id!r},"

        def step() -> None:
            began = time.monotonic()
            try:
                if dialogue.environment is None:
                    dialogue.environment = self._environment(dialogue.request)
                reply = awaited(dialogue.environment.step(dialogue.turns[-1].text))
            except (Exception, SystemExit) as error:
                answer.set_exception(RunError(f"{who} {what_it_raised(error)}"))
                return
            if _is_reply(reply):
                answer.set_result((reply, time.monotonic() - began))
            else:
                answer.set_exception(RunError(f"{who} must return an rlsys.Reply of text and a number: {reply!r:.200}"))

        dialogue.thread.start(step)
        return answer

    def _environment(self, request: Request) -> Any:
        if self._make is None:
            return Toolbox(self._tools)
        offered = {"seed": request.seed % 2**32, **request.row}
        return self._make(**copy.deepcopy(named_arguments(self._make, offered) | self._config.env.args))


def _is_reply(reply: Any) -> bool:
    if not isinstance(reply, Reply) or not (reply.reward is None or isinstance(reply.reward, Real | np.bool_)):
        return False
    seen = reply.observation
    chat = isinstance(seen, list) and all(isinstance(m, dict) and isinstance(m.get("content"), str) for m in seen)
    return math.isfinite(reply.reward or 0) and (seen is None or isinstance(seen, str) or chat)


def _proposal(dialogues: Sequence[_Dialogue]) -> Proposal:
    made = tuple(dialogue.trajectory() for dialogue in dialogues)
    counts = {"turns": fmean(len(e.turns) for e in dialogues), "timed_out": fmean(e.seconds < 0 for e in dialogues)}
    return Proposal(made, diagnose(made, None, frames=False) | counts)
