"""Episodes in which rlsys takes the turns: the policy replies, and an environment or the tools answer."""

import inspect
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from rlsys.config.schema import Config
from rlsys.model.tokenizer import Tokenizer
from rlsys.rollout.agents.environments import Reply
from rlsys.rollout.agents.host import Host
from rlsys.rollout.agents.programs import EpisodeFailed, check_arguments
from rlsys.rollout.agents.session import Call, Context, Session
from rlsys.rollout.agents.tools import CallReader, ToolTurn, template_arguments
from rlsys.trajectory import EarlyEnd, Episode, Failure, Messages, Move, Prompt, Trajectory
from rlsys.utils.functions import load_function
from rlsys.utils.redaction import redact
from rlsys.utils.text import well_formed


def check_environment(config: Config, prompt: Prompt) -> None:
    """Raises ValueError if `env.tools` or `env.fn` cannot be used with this prompt."""
    if config.env.tools and isinstance(prompt.content, str):
        raise ValueError("need prompts that are messages; data.as_chat=true makes them so")
    if config.env.fn:
        make_environment = load_function(config.env.fn, "env.fn")
        if inspect.isclass(make_environment) and not hasattr(make_environment, "step"):
            raise ValueError(f"the class {make_environment.__name__} has no method `step`")
        check_arguments(make_environment, {**prompt.columns, "prompt": None, "seed": 0}, config.env.args)


class Dialogue:
    """One episode with an environment, or with the tools of these `schemas`, whose calls `reader` finds."""

    def __init__(
        self,
        config: Config,
        session: Session,
        tokenizer: Tokenizer,
        reader: CallReader | None,
        schemas: Sequence[dict[str, Any]],
    ) -> None:
        self.session = session
        self._config = config
        self._tokenizer = tokenizer
        self._reader = reader
        self._schemas = schemas
        self._seconds_left = config.env.timeout  # of its environment's time; negative once that has run out
        self._tool_turn: ToolTurn | None = None  # with tools: the last turn, parsed
        self._moves: list[Move] = []
        self.out_of_room = False  # `env.max_tokens` or the model's context ended it
        self._truncated = False  # a limit on tokens, turns or time ended it

    @property
    def cut_off(self) -> bool:
        """Whether `rollout.max_new_tokens` ended its last turn."""
        return not self.session.calls[-1].turn.response.finished

    @property
    def timed_out(self) -> bool:
        return self._seconds_left < 0

    async def play(self, host: Host) -> None:
        """Plays to the end, with the environment or the tools in `host`. Raises EpisodeFailed."""
        context: Context | None = self.session.prompt()
        while context is not None:
            turn = await self.session.sample(context)
            self._tool_turn = self._reader.read(turn.response, self._schemas) if self._reader else None
            message = self._tool_turn.message if self._tool_turn else {"role": "assistant", "content": turn.text}
            call = self.session.record(context, turn, message)
            reply = await self._answer(host, turn)
            if self.timed_out:
                break
            self._moves.append(Move(reply.reward or 0.0, goes_on=reply.observation is not None))
            if reply.observation is None or self.cut_off:
                break
            context = self._observe(call, reply.observation)
        self._truncated = context is None or self.timed_out or self.cut_off

    def finished(self) -> Episode:
        """Returns the episode that has been played. `dialogue_rewards` gives its reward."""
        episode = self.session.episode(None, truncated=self._truncated)
        trajectory = episode.trajectory
        # A last turn that still calls a tool is no final answer, so rewards see it as unfinished.
        if self._tool_turn is not None and self._tool_turn.calls_tools:
            trajectory = replace(trajectory, response=replace(trajectory.response, finished=False))
        return replace(episode, trajectory=trajectory, early_end=self._early_end(), moves=self._moves)

    def _early_end(self) -> EarlyEnd | None:
        if self.timed_out:
            return "timed_out"
        if self.cut_off:
            return "cut_off"
        return "out_of_room" if self.out_of_room else None

    async def _answer(self, host: Host, turn: Trajectory) -> Reply:
        """Returns the environment's reply to a turn, and charges the time that it took."""
        if self._tool_turn is None:
            # A turn that was cut off is sent as empty text, so that a move which it only mentions is not played.
            host.step("" if self.cut_off else turn.response.text)
        elif self._tool_turn.malformed:
            return Reply([{"role": "tool", "name": "", "content": f"Error: {self._tool_turn.malformed}"}])
        else:
            host.step([call["function"] for call in self._tool_turn.message.get("tool_calls", ())])
        # The environment's own time counts, and not how long other episodes kept this one from seeing the answer.
        reply, seconds = host.result() if await host.wait(self._seconds_left) else (Reply(), math.inf)
        self._seconds_left -= seconds
        return reply

    def _observe(self, call: Call, observation: str | Messages) -> Context | None:
        """Returns the context with the observation, or None if there is no room for it and a whole turn after it."""
        env = self._config.env
        request = self.session.request
        if len(self.session.calls) >= env.max_turns:
            return None
        messages = [{"role": "user", "content": observation}] if isinstance(observation, str) else observation
        messages = [message | {"content": well_formed(redact(message["content"]))} for message in messages]
        longest = int(min(len(request.tokens) + env.max_tokens, self._tokenizer.context_length or math.inf))
        longest -= self._config.rollout.max_new_tokens
        room = longest - len(call.context.request.tokens) - call.turn.count()
        self.out_of_room = self._tokenizer.is_far_over("".join(message["content"] for message in messages), room)
        if self.out_of_room:
            return None
        try:
            is_chat = not isinstance(request.row["prompt"], str)
            arguments = template_arguments(request.row, self._schemas) if is_chat else None
            context = self.session.context(call, messages, arguments)
        except ValueError as error:
            raise EpisodeFailed(Failure(f"gave an observation that cannot be written: {error}", "unwritten")) from None
        self.out_of_room = len(context.request.tokens) > longest
        return None if self.out_of_room else context


def dialogue_rewards(group: Sequence[Episode], max_turns: int) -> list[float]:
    """Returns the sum of each episode's rewards, such that running out of tokens or time never beats a wrong move.

    An episode that ends early would escape the cost of its later moves. So each turn that it lost gets the group's
    lowest reward for a move after which play went on, and a turn that was cut off or not answered in time gets the
    lowest of all. Both are at most 0. Lost turns count up to `max_turns` after such a turn, and up to the group's
    longest episode if room ran out.
    """
    moves = [move for episode in group for move in episode.moves]
    worst_move = min([0.0, *(move.reward for move in moves)])
    turn_cost = min([0.0, *(move.reward for move in moves if move.goes_on)])
    longest = max((episode.turns for episode in group), default=0)
    totals = []
    for episode in group:
        rewards = [move.reward for move in episode.moves]
        if episode.early_end in ("cut_off", "timed_out"):
            rewards[episode.turns - 1 :] = [worst_move]
            possible_turns = max_turns
        else:
            possible_turns = longest if episode.early_end == "out_of_room" else episode.turns
        totals.append(sum(rewards) + turn_cost * (possible_turns - episode.turns))
    return totals
