"""An episode in which the user's agent takes the turns, and calls the policy whenever it likes."""

import asyncio
import base64
import io
import itertools
import json
import math
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from PIL import Image

from rlsys.config.schema import Config
from rlsys.model.chat.template import call_id
from rlsys.model.tokenizer import Tokenizer
from rlsys.rollout.agents.endpoint.chat import MODEL, ApiError, ChatReply, ChatRequest, Json, unsupported
from rlsys.rollout.agents.host import Host
from rlsys.rollout.agents.programs import EpisodeFailed, check_arguments
from rlsys.rollout.agents.session import Call, Context, Session
from rlsys.rollout.agents.tools import CallReader, plain_reply, require_tools_in_prompt
from rlsys.trajectory import Episode, Failure, Messages, Picture, Prompt, Request, Trajectory, message_text
from rlsys.utils.functions import load_function
from rlsys.utils.waiting import cancel

_ATTEMPTS_A_TURN = 4  # which bounds an agent that hangs up for ever
_LEAST_WAIT = 0.05  # seconds


def agent_arguments(request: Request, base_url: str, api_key: str) -> dict[str, Any]:
    """Returns all that an agent may name among its parameters."""
    images = {"images": list(map(_data_url, request.pictures))} if request.pictures else {}
    connection = {"base_url": base_url, "api_key": api_key, "model": MODEL}
    return {"seed": request.seed % 2**32, **request.row, **images, **connection}


def check_agent(config: Config, prompt: Prompt) -> None:
    """Raises ValueError if `env.agent` cannot be used with this prompt."""
    assert config.env.agent is not None
    if not config.kind.load_tokenizer().chat.source:
        raise ValueError("sends messages, and the model has no chat template")
    offered = agent_arguments(prompt.request(0, with_row=True), "", "")
    if clash := {"base_url", "api_key", "model"} & config.env.args.keys():
        raise ValueError(f"gets its {min(clash)} from rlsys, so give that of env.args another name")
    check_arguments(load_function(config.env.agent, "env.agent"), offered, config.env.args)


@dataclass(eq=False)
class Attempt:
    """One request of the agent's."""

    request: ChatRequest
    context: Context
    call: Call | None = None  # once its reply is on its way
    is_open: bool = True


class AgentEpisode:
    """Answers an agent's requests through a `Session`, and keeps its limits. `sampling` holds the job's settings."""

    def __init__(
        self, config: Config, session: Session, tokenizer: Tokenizer, reader: CallReader, sampling: Json
    ) -> None:
        self.session = session
        self.overridden: set[str] = set()  # the parameters that it asked for and did not get
        self.reward: float | None = None
        self.is_out_of_room = False  # the last request was refused for its size, or for the number of calls
        self.has_given_up = False  # it raised an exception, or ran out of time, after such a refusal
        self._config = config
        self._tokenizer = tokenizer
        self._reader = reader
        self._sampling = sampling
        self._longest = int(
            min(config.data.max_prompt_tokens + config.env.max_tokens, tokenizer.context_length or math.inf)
        )
        self._attempts: list[Attempt] = []
        self._retried: set[Attempt] = set()
        self._sampling_tasks: set[asyncio.Future[Trajectory]] = set()
        self._call_numbers = itertools.count()  # of tool calls
        self._engine_error: BaseException | None = None
        self._has_ended = False
        self._own_seconds = 0.0  # up to `_since`, in which it waited for no reply
        self._since = time.monotonic()

    async def play(self, host: Host) -> None:
        """Runs the agent in `host` to its end. Raises EpisodeFailed, or what the engine has raised."""
        try:
            self.reward = await self._run(host)
        except EpisodeFailed:
            # The policy has used up the limits. Leaving such episodes out would let it do so at no cost.
            self.has_given_up = self.is_out_of_room and bool(self.session.calls)
            if not self.has_given_up:
                raise
        if not self.session.calls:
            raise EpisodeFailed(Failure("returned without a reply from the model at its base_url", "no call"))

    def finished(self) -> Episode:
        """Returns the episode that has been played, with what the agent returned. `agent_rewards` has the last word."""
        last = next(attempt for attempt in self._attempts if attempt.call is self.session.calls[-1])
        turn = self.session.calls[-1].turn
        is_cut_by_the_job = turn.truncated and turn.count() != last.request.max_tokens
        episode = self.session.episode(self.reward, truncated=self.is_out_of_room or is_cut_by_the_job)
        return replace(episode, early_end="given_up" if self.has_given_up else None, notes=self._notes())

    @contextmanager
    def attempt(self, request: ChatRequest, *, is_retry: bool) -> Iterator[Attempt]:
        """Surrounds the answer to a request. If the block raises, the reply is not trained. Raises ApiError."""
        self._require_running()
        if is_retry:
            self._retract_earlier_try(request)
        self._require_a_turn()
        attempt = Attempt(request, self._context(request))
        self.is_out_of_room = False
        self.overridden.update(request.overridden)
        self.overridden.update(name for name, value in request.sampling.items() if value != self._sampling[name])
        self._charge_time()
        self._attempts.append(attempt)
        try:
            yield attempt
        except BaseException:
            if attempt.call:
                self.session.retract(attempt.call)
            raise
        finally:
            self._charge_time()
            attempt.is_open = False

    async def reply(self, attempt: Attempt) -> ChatReply:
        """Samples and records the reply to an attempt, which the caller must now send. Raises ApiError."""
        request = attempt.request
        prompt_tokens = len(attempt.context.request.tokens)
        room = self._longest - prompt_tokens
        turn = await self._sample(attempt.context, min(request.max_tokens or room, room), request.stop)
        # As in OpenAI's API, the agent's stop string is not in the text. It is trained all the same.
        response = turn.response.without_stop() if turn.response.stop in request.stop else turn.response
        may_call = request.tools and request.may_call_tools
        message = self._reader.read(response, request.tools).message if may_call else plain_reply(response)
        for call in message.get("tool_calls", ()):
            call["id"] = call_id(next(self._call_numbers))
        attempt.call = self.session.record(attempt.context, turn, message)
        return ChatReply(message, turn.truncated, prompt_tokens, turn.count())

    def _notes(self) -> tuple[str, ...]:
        why = "rlsys samples the policy with the job's settings, since others would bias training"
        notes = [f"The agent's `{name}` is overridden: {why}." for name in self.overridden]
        if self.has_given_up:
            notes.append(
                "An agent ended without a reward after a call was refused for its size, or for env.max_turns. Such an "
                "episode is truncated, and gets its group's lowest reward."
            )
        return tuple(notes)

    async def _run(self, host: Host) -> float | None:
        """Returns what the agent does, within its time."""
        timeout = self._config.env.timeout
        self._since = time.monotonic()
        host.step(None)
        try:
            while not await host.wait(max(_LEAST_WAIT, timeout - self._charge_time())) and not self._engine_error:
                if self._charge_time() >= timeout:
                    raise host.overdue(f"did not return within {timeout:g} s of its own time (env.timeout)")
        finally:
            self._has_ended = True
            await cancel(*self._sampling_tasks)
        if self._engine_error:
            raise self._engine_error
        return host.result()[0]

    async def _sample(self, context: Context, max_new_tokens: int, stop: Sequence[str]) -> Trajectory:
        self._require_running()
        task = asyncio.ensure_future(self.session.sample(context, max_new_tokens, stop))
        self._sampling_tasks.add(task)
        try:
            await asyncio.wait([task])
        finally:
            task.cancel()
            self._sampling_tasks.remove(task)
        self._engine_error = self._engine_error or (None if task.cancelled() else task.exception())
        self._require_running()
        return task.result()

    def _require_running(self) -> None:
        if self._engine_error:
            raise ApiError("The engine has failed, and the episode is void.", "engine_failed", status=503)
        if self._has_ended:
            raise ApiError("The episode of this API key has ended.", "invalid_api_key", status=401)

    def _require_a_turn(self) -> None:
        most = self._config.env.max_turns
        under_way = sum(attempt.is_open and attempt.call is None for attempt in self._attempts)
        if len(self.session.calls) + under_way >= most or len(self._attempts) >= _ATTEMPTS_A_TURN * most:
            self.is_out_of_room = True
            raise ApiError(f"The episode has had its {most} calls (env.max_turns).", "max_turns_exceeded")

    def _retract_earlier_try(self, request: ChatRequest) -> None:
        """A client that tries again has not read the earlier reply, even if that was sent."""
        tries = [attempt for attempt in self._attempts if attempt.request == request and attempt not in self._retried]
        unanswered = [attempt for attempt in tries if not attempt.is_open and attempt.call not in self.session.calls]
        for earlier in (unanswered or tries)[-1:]:
            self._retried.add(earlier)
            if earlier.call:
                self.session.retract(earlier.call)

    def _charge_time(self) -> float:
        """Returns the seconds in which the agent has waited for no reply. Call it before an attempt opens or ends."""
        now = time.monotonic()
        if not any(attempt.is_open for attempt in self._attempts):
            self._own_seconds += now - self._since
        self._since = now
        return self._own_seconds

    def _context(self, request: ChatRequest) -> Context:
        """Returns the ids of a request: those of the longest history that it goes on from, and its new messages."""
        if not request.messages:
            raise ApiError("There must be at least one message.", "empty_array", "messages")
        if request.pictures and not self._config.kind.sees_images:
            raise unsupported("image_url", "the policy is no vision-language model")
        text = "".join(map(message_text, request.messages)) + json.dumps(request.tools)
        if self._tokenizer.is_far_over(text, self._longest):
            raise self._too_long(f"{len(text):,} characters")
        arguments = {**request.template_args, "add_generation_prompt": True, "continue_final_message": False}
        arguments |= {"tools": request.tools} if request.tools else {}
        try:
            parent, known = self._longest_history(request)
            messages = request.messages[known:]
            if parent is None and request.tools:
                require_tools_in_prompt(self._tokenizer, messages, arguments)
                self._reader.require_syntax()
            context = self.session.context(parent, messages, arguments, _pictures_in(messages, request))
        except ValueError as error:
            raise ApiError(f"The messages cannot be written for this model: {error}", "invalid_prompt") from None
        if len(context.request.tokens) >= self._longest:
            raise self._too_long(f"{len(context.request.tokens)} tokens")
        return context

    def _longest_history(self, request: ChatRequest) -> tuple[Call | None, int]:
        """Returns the call that a request goes on from, if any, and how many of its messages that stands for."""
        best: tuple[Call | None, int] = (None, 0)
        for earlier in self._attempts:
            if earlier.call is None or earlier.call not in self.session.calls:
                continue
            history = earlier.request.messages
            later = request.messages[len(history) :]
            goes_on = (
                (earlier.request.tools, earlier.request.template_args) == (request.tools, request.template_args)
                and len(history) + 1 >= best[1]
                and bool(later)
                and all(map(_says_the_same, [*history, earlier.call.reply], request.messages))
                # Many templates move a later system message to the top, or refuse it in the middle.
                and all(message["role"] != "system" for message in later)
            )
            if goes_on:
                best = (earlier.call, len(history) + 1)
        return best

    def _too_long(self, size: str) -> ApiError:
        self.is_out_of_room = True
        message = f"This model's maximum context length is {self._longest} tokens, and your messages have {size}."
        return ApiError(message, "context_length_exceeded", "messages")


def agent_rewards(group: Sequence[Episode]) -> list[float | None]:
    """Returns what each agent returned. One that gave up at a limit gets the group's lowest, and at most 0."""
    returned = [episode.trajectory.environment_reward for episode in group]
    lowest = min([0.0, *(reward for reward in returned if reward is not None)])
    return [lowest if episode.early_end else reward for episode, reward in zip(group, returned, strict=True)]


def _says_the_same(known: Json, sent: Json) -> bool:
    """Whether the agent has sent a known message back. Clients drop the thinking, and trim a reply's white space."""

    def essence(message: Json) -> tuple[Any, ...]:
        content = message["content"]
        is_reply = message["role"] == "assistant" and isinstance(content, str)
        calls = [call["function"] for call in message.get("tool_calls", ())]
        return message["role"], content.strip() if is_reply else content, calls, message.get("name")

    thoughts = {message["reasoning_content"] for message in (known, sent) if message.get("reasoning_content")}
    return essence(known) == essence(sent) and len(thoughts) < 2


def _pictures_in(messages: Messages, request: ChatRequest) -> list[Picture]:
    parts = (part for message in messages if isinstance(message["content"], list) for part in message["content"])
    return [request.pictures[part["key"]] for part in parts if part["type"] == "image"]


def _data_url(picture: Picture) -> str:
    content = picture.source if isinstance(picture.source, bytes) else picture.source.read_bytes()
    media_type = Image.open(io.BytesIO(content)).get_format_mimetype()
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"
