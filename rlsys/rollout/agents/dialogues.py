"""Dialogues of several turns, on any engine. Generated ids are never re-tokenised, and observations get no loss."""

import asyncio
import copy
import inspect
import math
import time
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Any

import numpy as np

from rlsys.config.schema import Config
from rlsys.errors import InputError, RunError
from rlsys.rollout.agents.environments import Reply
from rlsys.rollout.agents.tools import Toolbox, ToolTurn, template_arguments
from rlsys.rollout.diagnostics import diagnose
from rlsys.rollout.engines.engine import Engine
from rlsys.rollout.proposers.params import SamplingParams, Turn
from rlsys.trajectory import TEXT, Group, Messages, Prompt, Request, Steps, Trajectory
from rlsys.utils.functions import describe_exception, is_reward, load_function, named_arguments
from rlsys.utils.redaction import redact
from rlsys.utils.text import shown, well_formed
from rlsys.utils.waiting import DedicatedThread, awaited, together


@dataclass(eq=False)
class _Dialogue:
    """The state of one episode, which is the member `member` of the group for `request`."""

    request: Request
    member: int
    seconds_left: float  # of its environment's time; negative once that has run out
    environment: Any = None
    thread: DedicatedThread = field(default_factory=DedicatedThread)
    added: list[int] = field(default_factory=list)  # all tokens after the prompt
    turns: list[Trajectory] = field(default_factory=list)
    messages: Messages = field(default_factory=list)
    tool_turn: ToolTurn | None = None  # with tools: the last turn, parsed
    replies: list[Reply] = field(default_factory=list)  # the environment's
    truncated: bool = False  # a limit on tokens, turns or time ended it
    out_of_room: bool = False  # `env.max_tokens` or the model's context ended it
    prefilled: int = 0  # as in `Group`

    @property
    def cut_off(self) -> bool:
        """Whether `rollout.max_new_tokens` ended its last turn."""
        return not self.turns[-1].response.finished

    def next_request(self) -> Request:
        """Returns the request for the next turn: the prompt and all tokens since."""
        first = self.request
        added = np.array(self.added, self.request.tokens.dtype)
        # With images, `marked` holds the same tokens with each image's mark unexpanded, as vLLM takes them.
        marked = None if first.marked is None else np.concatenate([first.marked, added])
        return replace(first, tokens=np.concatenate([first.tokens, added]), marked=marked)

    def trajectory(self, reward: float, transcript: str) -> Trajectory:
        """Returns the episode as a trajectory of one segment, since the last turn's input holds all the others."""
        last = self.turns[-1]
        steps = [vars(turn.segments[0].steps[TEXT]).values() for turn in self.turns]
        joined = Steps(*(np.concatenate(part) for part in zip(*steps, strict=True)))
        segment = replace(last.segments[0], steps={TEXT: joined})
        # A last turn that still calls a tool is no final answer, so rewards see it as unfinished.
        waits_for_a_tool = self.tool_turn is not None and self.tool_turn.calls_tools
        response = replace(last.response, finished=False) if waits_for_a_tool else last.response
        return Trajectory((segment,), last.text, self.truncated, self.messages, reward, response, transcript)


def check_environment(config: Config, prompt: Prompt) -> None:
    """Raises InputError if `env.tools` or `env.fn` cannot be used with this prompt."""
    if config.env.tools and isinstance(prompt.content, str):
        raise InputError("env.tools: need prompts that are messages; data.as_chat=true makes them so")
    if config.env.fn:
        make_environment = load_function(config.env.fn, "env.fn")
        available = {**prompt.columns, "prompt": None, "seed": 0}
        if inspect.isclass(make_environment) and not hasattr(make_environment, "step"):
            raise InputError(f"env.fn: the class {make_environment.__name__} has no method `step`")
        try:
            inspect.signature(make_environment).bind(**named_arguments(make_environment, available) | config.env.args)
        except TypeError as error:
            raise InputError(f"env.fn: cannot call it: {error}. It is offered: {', '.join(available)}") from None


class Dialogues:
    """Plays episodes between `engine` and the job's environment or tools. An episode waits for no other."""

    def __init__(self, config: Config, engine: Engine) -> None:
        self._config = config
        self._engine = engine
        self._tokenizer = config.kind.load_tokenizer()
        self._make_environment = load_function(config.env.fn, "env.fn") if config.env.fn else None
        self._toolbox = Toolbox(config, self._tokenizer) if config.env.tools else None

    async def generate(self, request: Request, params: SamplingParams) -> Group:
        """Returns a group of `params.width` whole episodes."""
        one_row = replace(params, width=1)
        return self._group(await together(*(self._play(request, member, one_row) for member in range(params.width))))

    async def _play(self, request: Request, member: int, params: SamplingParams) -> _Dialogue:
        dialogue = _Dialogue(request, member, self._config.env.timeout)
        try:
            goes_on = True
            while goes_on:
                turn = Turn(dialogue, member, len(dialogue.turns))
                group = await self._engine.generate(dialogue.next_request(), params, turn)
                dialogue.prefilled += group.prefilled
                self._record(dialogue, group.trajectories[0])
                goes_on = await self._step_environment(dialogue)
        finally:
            dialogue.thread.close()
            self._engine.forget(dialogue)
        return dialogue

    def _record(self, dialogue: _Dialogue, turn: Trajectory) -> None:
        dialogue.turns.append(turn)
        dialogue.added += turn.ids()
        dialogue.truncated = dialogue.cut_off
        if self._toolbox:
            dialogue.tool_turn = self._toolbox.read(turn.response)
            dialogue.messages.append(dialogue.tool_turn.message)
        else:
            dialogue.messages.append({"role": "assistant", "content": turn.text})

    async def _step_environment(self, dialogue: _Dialogue) -> bool:
        """Has the environment answer the last turn. Returns whether the dialogue goes on."""
        answer = self._start_step(dialogue)
        with suppress(TimeoutError):
            await asyncio.wait_for(asyncio.wrap_future(answer), dialogue.seconds_left)
        # The environment's own time counts, and not how long the engine kept this task from seeing the answer.
        reply, seconds = answer.result() if answer.done() else (Reply(), math.inf)
        dialogue.seconds_left -= seconds
        if dialogue.seconds_left < 0:
            dialogue.truncated = True
            return False
        dialogue.replies.append(reply)
        if reply.observation is None or dialogue.cut_off:
            return False
        dialogue.truncated = not self._observe(dialogue, reply.observation)
        return not dialogue.truncated

    def _observe(self, dialogue: _Dialogue, observation: str | Messages) -> bool:
        """Adds the observation, if there is room for it and for a whole turn after it. Returns whether there was."""
        env = self._config.env
        request = dialogue.request
        tokenizer = self._tokenizer
        if len(dialogue.turns) >= env.max_turns:
            return False
        messages = [{"role": "user", "content": observation}] if isinstance(observation, str) else observation
        messages = [message | {"content": well_formed(redact(message["content"]))} for message in messages]
        room = int(min(env.max_tokens, (tokenizer.context_length or math.inf) - len(request.tokens)))
        room -= len(dialogue.added) + self._config.rollout.max_new_tokens
        dialogue.out_of_room = tokenizer.is_far_over("".join(message["content"] for message in messages), room)
        if dialogue.out_of_room:
            return False
        try:
            arguments = template_arguments(request.row, self._toolbox.schemas if self._toolbox else ())
            is_chat = not isinstance(request.row["prompt"], str)
            ids = tokenizer.between_turns(dialogue.added[-1], messages, arguments if is_chat else None)
        except ValueError as error:
            raise RunError(f"the observation for prompt {request.prompt_id!r} cannot be written: {error}") from None
        dialogue.out_of_room = len(ids) > room
        if dialogue.out_of_room:
            return False
        dialogue.added += ids
        dialogue.messages += messages
        return True

    def _start_step(self, dialogue: _Dialogue) -> Future[tuple[Reply, float]]:
        """Returns the environment's reply to the last turn, and the seconds that it took, once they are there."""
        answer = Future[tuple[Reply, float]]()
        answer.set_running_or_notify_cancel()  # a thread cannot be called back
        who = f"the environment, on prompt {dialogue.request.prompt_id!r},"

        def step() -> None:
            began = time.monotonic()
            try:
                reply = self._reply(dialogue)
            except BaseException as error:
                answer.set_exception(RunError(f"{who} {describe_exception(error)}"))
                return
            if _is_reply(reply):
                answer.set_result((reply, time.monotonic() - began))
            else:
                answer.set_exception(RunError(f"{who} must return an rlsys.Reply of text and a number: {shown(reply)}"))

        dialogue.thread.start(step)
        return answer

    def _reply(self, dialogue: _Dialogue) -> Any:
        if self._toolbox and dialogue.tool_turn:
            return Reply(self._toolbox.answer(dialogue.tool_turn))
        if dialogue.environment is None:
            assert self._make_environment is not None
            offered = {"seed": dialogue.request.seed % 2**32, **dialogue.request.row}
            arguments = named_arguments(self._make_environment, offered) | self._config.env.args
            dialogue.environment = self._make_environment(**copy.deepcopy(arguments))
        # A turn that was cut off is sent as empty text, so that a move which it only mentions is not played.
        return awaited(dialogue.environment.step("" if dialogue.cut_off else dialogue.turns[-1].response.text))

    def _group(self, group: Sequence[_Dialogue]) -> Group:
        rewards = _episode_rewards(group, self._config.env.max_turns)
        trajectories = tuple(
            dialogue.trajectory(reward, self._tokenizer.decode(dialogue.added))
            for dialogue, reward in zip(group, rewards, strict=True)
        )
        counts = {
            "turns": fmean(len(dialogue.turns) for dialogue in group),
            "timed_out": fmean(dialogue.seconds_left < 0 for dialogue in group),
        }
        diagnostics = diagnose(trajectories, None, frames=False) | counts
        return Group(trajectories, diagnostics, prefilled=sum(dialogue.prefilled for dialogue in group))


def _episode_rewards(group: Sequence[_Dialogue], max_turns: int) -> list[float]:
    """Returns the sum of each episode's rewards, such that running out of tokens or time never beats a wrong move.

    An episode that ends early would escape the cost of its later moves. So each turn that it lost gets the group's
    lowest reward for a move after which play went on, and a turn that was cut off or not answered in time gets the
    lowest of all. Both are at most 0. Lost turns count up to `max_turns` after such a turn, and up to the group's
    longest episode if room ran out.
    """
    moves = [reply for dialogue in group for reply in dialogue.replies]
    worst_move = min([0.0, *(float(reply.reward or 0) for reply in moves)])
    turn_cost = min([0.0, *(float(reply.reward or 0) for reply in moves if reply.observation is not None)])
    longest = max(len(dialogue.turns) for dialogue in group)
    totals = []
    for dialogue in group:
        rewards = [float(reply.reward or 0) for reply in dialogue.replies]
        unanswered = len(dialogue.replies) < len(dialogue.turns)
        if dialogue.cut_off or unanswered:
            rewards[len(dialogue.turns) - 1 :] = [worst_move]
            possible_turns = max_turns
        else:
            possible_turns = longest if dialogue.out_of_room else len(dialogue.turns)
        totals.append(sum(rewards) + turn_cost * (possible_turns - len(dialogue.turns)))
    return totals


def _is_reply(reply: Any) -> bool:
    if not isinstance(reply, Reply) or not (reply.reward is None or is_reward(reply.reward)):
        return False
    observation = reply.observation
    if isinstance(observation, list):
        return all(isinstance(message, dict) and isinstance(message.get("content"), str) for message in observation)
    return observation is None or isinstance(observation, str)
