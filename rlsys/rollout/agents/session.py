"""The record of one episode: each call's exact prompt ids, and the ids that were sampled after them.

Sampled text is never tokenised again. A call that goes on from an earlier one reads that call's ids, and then the new
messages alone are rendered. So the calls form a forest, and each path from a root to a leaf is one segment.
"""

import itertools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np

from rlsys.model.chat.template import Arguments
from rlsys.model.tokenizer import Tokenizer
from rlsys.rollout.proposers.params import SamplingParams, Turn
from rlsys.trajectory import (
    TEXT,
    Conversation,
    Episode,
    Group,
    Messages,
    Picture,
    Request,
    Segment,
    Steps,
    Trajectory,
    message_text,
)

EpisodeId = tuple[str, Hashable]  # its work unit, and its place in that


class TurnEngine(Protocol):
    """A rollout worker, as an episode calls it."""

    async def turn(self, request: Request, params: SamplingParams, turn: Turn) -> Group:
        """Returns a group of one completion. `turn.episode` is an `EpisodeId`."""

    def forget(self, episode: EpisodeId) -> None:
        """Frees the cache of an episode that has ended."""


@dataclass(frozen=True)
class Context:
    """What the policy reads in one call."""

    request: Request  # with all the ids
    parent: "Call | None" = None  # the call whose ids and reply these begin with
    messages: Sequence[dict[str, Any]] = ()  # those that follow the parent's reply


@dataclass(frozen=True, eq=False)
class Call:
    """A context, and the reply that reached the caller."""

    context: Context
    turn: Trajectory  # of this reply alone
    reply: dict[str, Any]  # as a message

    def branch(self) -> list["Call"]:
        """Returns the calls from the start of its segment up to this one."""
        calls = [self]
        while parent := calls[-1].context.parent:
            calls.append(parent)
        return calls[::-1]


class Session:
    """Samples the calls of one episode, which is the member `member` of the group for `request`, and records them."""

    def __init__(
        self,
        engine: TurnEngine,
        tokenizer: Tokenizer,
        episode: EpisodeId,
        request: Request,
        member: int,
        params: SamplingParams,
    ) -> None:
        self.request = request
        self.calls: list[Call] = []  # those that are trained, in the order in which they ended
        self._exact_logprobs = True
        self._prefilled = 0
        self._engine = engine
        self._tokenizer = tokenizer
        self._episode = episode
        self._member = member
        self._params = replace(params, width=1)
        self._numbers = itertools.count()

    def prompt(self) -> Context:
        """Returns the context that is the row's prompt."""
        return Context(replace(self.request, row={}))

    def context(
        self, parent: Call | None, messages: Messages, arguments: Arguments | None, pictures: Sequence[Picture] = ()
    ) -> Context:
        """Returns the context of `messages` after the call `parent`, or without one as a new segment.

        `arguments` are the chat template's, and None for plain text. Raises ValueError if the template refuses.
        """
        last = parent.turn.ids()[-1] if parent else None
        tokens, marked = self._tokenizer.turn_inputs(last, messages, pictures, arguments)
        if parent:
            before = parent.context.request
            reply = np.array(parent.turn.ids(), np.int32)
            tokens = np.concatenate([before.tokens, reply, tokens])
            marked = np.concatenate([before.tokens if before.marked is None else before.marked, reply, marked])
            pictures = (*before.pictures, *pictures)
        request = replace(self.request, tokens=tokens, pictures=tuple(pictures), marked=marked if pictures else None)
        return Context(replace(request, row={}), parent, messages)

    async def sample(self, context: Context, max_new_tokens: int | None = None, stop: Sequence[str] = ()) -> Trajectory:
        """Returns the policy's reply to a context, within these further limits. It is trained only once recorded."""
        request = replace(context.request, max_new_tokens=max_new_tokens, stop=tuple(stop))
        group = await self._engine.turn(request, self._params, Turn(self._episode, self._member, next(self._numbers)))
        self._exact_logprobs &= group.exact_logprobs
        self._prefilled += group.prefilled
        return group.trajectories[0]

    def record(self, context: Context, turn: Trajectory, reply: dict[str, Any]) -> Call:
        """Adds a sampled `turn` to the episode, and returns its call. `reply` is the message that the caller got."""
        self.calls.append(Call(context, turn, reply))
        return self.calls[-1]

    def retract(self, call: Call) -> None:
        """Takes out a call whose reply turns out not to have arrived. One that another call has quoted did arrive."""
        if call in self.calls and all(other.context.parent is not call for other in self.calls):
            self.calls.remove(call)

    def close(self) -> None:
        """Lets the engine free the episode's cache."""
        self._engine.forget(self._episode)

    def episode(self, reward: float | None, *, truncated: bool) -> Episode:
        """Returns the episode, in which each sampled token is a step once. Its texts are those of the last branch."""
        first, *later = branch = self.calls[-1].branch()
        last = branch[-1].turn
        turns = [first.reply, *(message for call in later for message in (*call.context.messages, call.reply))]
        after_prompt = np.append(last.segments[0].tokens[len(first.context.request.tokens) :], last.ids()[-1])
        transcript = self._tokenizer.decode(after_prompt[after_prompt >= 0].tolist())
        by_segment = self._calls_by_segment()
        segments = tuple(map(_segment, by_segment))
        versions = [version for calls in by_segment for call in calls for version in call.turn.versions]
        trajectory = Trajectory(
            segments, last.text, truncated, turns, reward, last.response, transcript, self.conversation(), versions
        )
        return Episode(trajectory, len(self.calls), exact_logprobs=self._exact_logprobs, prefilled=self._prefilled)

    def conversation(self) -> Conversation:
        """Returns the recorded calls for a person to read. A message stands once, in the first segment that has it."""
        segments = []
        places: dict[Call, list[int]] = {}
        for number, calls in enumerate(self._calls_by_segment()):
            messages: Messages = []
            for call in calls:
                messages += map(_readable, call.context.messages)
                places[call] = [number, len(messages)]
                messages.append(_readable(call.reply) | {"sampled_tokens": call.turn.count()})
            fork = calls[0].context.parent
            segments.append({"after": places[fork] if fork else None, "messages": messages})
        return segments

    def _calls_by_segment(self) -> list[list[Call]]:
        """Returns for each leaf the calls on its branch that no earlier leaf has."""
        parents = {call.context.parent for call in self.calls}
        taken: set[Call] = set()
        by_segment = []
        for leaf in (call for call in self.calls if call not in parents):
            by_segment.append([call for call in leaf.branch() if call not in taken])
            taken.update(by_segment[-1])
        return by_segment


def _segment(calls: Sequence[Call]) -> Segment:
    """Returns the segment with the steps of consecutive calls. The last one's input holds all the others."""
    steps = [vars(call.turn.segments[0].steps[TEXT]).values() for call in calls]
    joined = Steps(*(np.concatenate(part) for part in zip(*steps, strict=True)))
    return replace(calls[-1].turn.segments[0], steps={TEXT: joined})


def _readable(message: dict[str, Any]) -> dict[str, Any]:
    kept = {key: message[key] for key in ("name", "reasoning_content", "tool_calls") if message.get(key)}
    return {"role": str(message.get("role")), "content": message_text({"content": message.get("content")}), **kept}
