"""One reward function, called in TRL's way and held to its contract."""

import asyncio
import inspect
import math
import traceback
from collections.abc import Sequence
from functools import partial
from typing import Any, Protocol

from rlsys.config.schema import Config, RewardConfig
from rlsys.errors import InputError, RunError
from rlsys.functions import is_function_spec, load_function
from rlsys.rewards import frames, text
from rlsys.rewards.arguments import offered_names
from rlsys.trajectory import Messages, Prompt

# One loop for all calls, because users' clients and semaphores are bound to the first that they meet.
_EVENT_LOOP = asyncio.Runner()


class RewardFunction(Protocol):
    """Scores one group. Each argument has an item for each completion; a function gets only those that it names."""

    def __call__(
        self,
        *,
        prompts: list[str | Messages],
        completions: list[str | Messages],
        completion_ids: list[list[int]],
        **columns: list[Any],
    ) -> Sequence[float | None]:
        """A finite number for each completion, or None where this reward does not apply."""


class Reward:
    def __init__(self, job: Config, index: int) -> None:
        self._config = config = job.rewards[index]
        self._key = key = f"rewards[{index}]"
        self._kind = job.model.kind
        built_in = (frames if job.is_world else text).BUILT_IN
        if config.fn not in built_in and not is_function_spec(config.fn):
            raise InputError(
                f"{key}.fn: {config.fn!r} is not built in for model.kind {job.model.kind} ({', '.join(built_in)}), "
                "nor of the form file.py:function or module:function"
            )
        self._function = built_in.get(config.fn) or load_function(config.fn, f"{key}.fn")
        if self._function is frames.neg_lpips:
            frames.lpips(job.world.vgg)  # so that missing weights show now
            self._function = partial(frames.neg_lpips, job.world.vgg)
        try:
            self._signature = inspect.signature(self._function)
        except ValueError as error:
            raise InputError(f"{key}.fn: {error}") from None

    def check(self, prompts: Sequence[Prompt], source: str) -> None:
        """Raises InputError unless the function can be called for these rows. `source` names their file."""
        offered = dict.fromkeys(offered_names(self._kind, prompts[0]))
        if clash := offered.keys() & self._config.args.keys():
            raise InputError(f"{self._key}.args: {min(clash)!r} is also a column of {source}, or an argument of ours")
        try:
            self._signature.bind(**self._arguments(offered))
        except TypeError as error:
            raise InputError(
                f"{self._key}: cannot call {self._config.fn}: {error}. "
                f"For {source} it is offered, by keyword: {', '.join(offered)}"
            ) from None
        for row, prompt in enumerate(prompts if self._config.fn in text.BUILT_IN else (), 1):
            if isinstance(answer := prompt.columns["answer"], list | dict):
                raise InputError(f"{source}, row {row}: {self._config.fn} needs text or a number, not {answer!r:.80}")

    def score(self, prompt: Prompt, offered: dict[str, list[Any]]) -> list[float | None]:
        """Raises RunError, with the prompt's id, where the function fails or its result is not a reward."""
        size = len(offered["completions"])
        who = f"the reward {self._config.name}, on prompt {prompt.id!r},"
        try:
            result = self._function(**self._arguments(offered))
            if inspect.iscoroutine(result):
                result = _EVENT_LOOP.run(result)
        except (Exception, SystemExit) as error:
            frame = traceback.extract_tb(error.__traceback__)[-1]
            raise RunError(f"{who} raised {type(error).__name__}: {error} ({frame.filename}:{frame.lineno})") from error
        values = result.tolist() if hasattr(result, "tolist") else result
        if not isinstance(values, list | tuple) or len(values) != size:
            raise RunError(f"{who} must return a list of {size} numbers, not {result!r:.200}")
        for value in values:
            if value is not None and not _is_finite_number(value):
                raise RunError(f"{who} returned {value!r:.200}; a reward is a finite number, or None for no score")
        return [None if value is None else float(value) for value in values]

    def _arguments(self, offered: dict[str, Any]) -> dict[str, Any]:
        parameters = self._signature.parameters
        takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
        return {name: value for name, value in offered.items() if takes_any or name in parameters} | self._config.args


def _is_finite_number(value: Any) -> bool:
    return hasattr(value, "__float__") and math.prod(getattr(value, "shape", ())) == 1 and math.isfinite(value)


def load_rewards(config: Config) -> list[Reward]:
    return [Reward(config, index) for index in range(len(config.rewards))]


def total_rewards(configs: Sequence[RewardConfig], scores: Sequence[Sequence[float | None]]) -> list[float | None]:
    """The weighted sum for each trajectory, from [rewards][trajectories]. None where no reward with a weight scored."""
    counted = [config.weight != 0 for config in configs]
    totals = []
    for column in zip(*scores, strict=True):
        parts = [
            config.weight * score
            for config, score, counts in zip(configs, column, counted, strict=True)
            if score is not None and (counts or not any(counted))
        ]
        totals.append(math.fsum(parts) if parts else None)
    return totals
