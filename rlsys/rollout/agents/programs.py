"""Users' code as an episode runs it: an environment, the tools, or an agent. It needs none of the heavy libraries."""

import copy
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from rlsys.rollout.agents.environments import Reply
from rlsys.trajectory import Failure
from rlsys.utils.functions import is_reward, load_function, named_arguments
from rlsys.utils.text import shown
from rlsys.utils.waiting import awaited


class EpisodeFailed(Exception):
    """An episode cannot be trained. Its one argument is the `Failure`."""

    @property
    def failure(self) -> Failure:
        return self.args[0]


class Program(Protocol):
    """One episode's user code. Until `start` it can be pickled, and so can what `step` takes and returns."""

    def start(self) -> None:
        """Imports the code, which does not count as the episode's time."""

    def step(self, message: Any) -> Any:
        """Runs the code on a message, and returns its checked result."""

    def is_interruptible(self) -> bool:
        """Whether the step that is running may be broken off."""
        return True

    def close(self) -> None:
        """Frees what the episode holds. It may be called from another thread while `step` hangs."""


@dataclass
class _Function(Program):
    """A function of the config, with the arguments that it is `offered`, and the `args` that it always gets."""

    spec: str
    offered: Mapping[str, Any]
    args: Mapping[str, Any]
    _function: Callable[..., Any] = field(init=False, repr=False)

    def start(self) -> None:
        self._function = load_function(self.spec, "env")

    def _call(self) -> Any:
        return self._function(**copy.deepcopy(named_arguments(self._function, self.offered) | dict(self.args)))


class AgentProgram(_Function):
    """The function of `env.agent`. Its one step is the whole episode."""

    def step(self, message: None) -> float | None:
        reward = awaited(self._call())
        if reward is not None and not is_reward(reward):
            raise EpisodeFailed(Failure(f"must return a finite number or None, not {shown(reward)}", "no reward"))
        return _number(reward)

    def close(self) -> None:
        """Does nothing: an agent cleans up in its own `finally`, which runs when it is interrupted too."""


class EnvironmentProgram(_Function):
    """What `env.fn` makes, at the first turn."""

    _environment: Any = None
    _is_closed = False

    def step(self, message: str) -> Reply:
        if self._environment is None:
            self._environment = self._call()
            if self._is_closed:  # it took so long to make that its episode has ended
                self.close()
                return Reply()
        reply = awaited(self._environment.step(message))
        if not _is_reply(reply):
            raise EpisodeFailed(Failure(f"must return an rlsys.Reply of text and a number: {shown(reply)}", "no reply"))
        return Reply(reply.observation, _number(reply.reward))

    def is_interruptible(self) -> bool:
        """An environment that is half made could never be closed."""
        return self._environment is not None

    def close(self) -> None:
        self._is_closed = True
        if callable(close := getattr(self._environment, "close", None)):
            awaited(close())


def check_arguments(function: Callable[..., Any], offered: Mapping[str, Any], args: Mapping[str, Any]) -> None:
    """Raises ValueError unless the `offered` arguments and `args` can call the function."""
    try:
        inspect.signature(function).bind(**named_arguments(function, offered) | dict(args))
    except TypeError as error:
        raise ValueError(f"cannot call it: {error}. It is offered: {', '.join(offered)}") from None


def _number(reward: Any) -> float | None:
    return None if reward is None else float(reward.item() if hasattr(reward, "item") else reward)


def _is_reply(reply: Any) -> bool:
    if not isinstance(reply, Reply) or not (reply.reward is None or is_reward(reply.reward)):
        return False
    observation = reply.observation
    if isinstance(observation, list):
        return all(isinstance(message, dict) and isinstance(message.get("content"), str) for message in observation)
    return observation is None or isinstance(observation, str)
