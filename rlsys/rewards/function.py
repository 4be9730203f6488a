"""One reward, held to its contract."""

import asyncio
import inspect
import math
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol

from rlsys.config.schema import Config
from rlsys.errors import InputError, RunError
from rlsys.functions import is_url, load_function, what_it_raised
from rlsys.rewards import text
from rlsys.rewards.arguments import Offer
from rlsys.rewards.built_in import find_built_in
from rlsys.rewards.conventions import BuiltIn, Scores, convention, settled
from rlsys.rewards.server import Server
from rlsys.trajectory import Messages

# One loop for all calls, because users' clients and semaphores are bound to the first that they meet.
_EVENT_LOOP = asyncio.Runner()
_COMPARE = ("exact_match", "math")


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
        self._key, args = f"rewards[{index}]", config.args
        self.function: Any = find_built_in(job, index)
        try:
            if self.function:
                self._way: Any = BuiltIn(self.function, args)
            else:
                self.function = Server(config.fn) if is_url(config.fn) else load_function(config.fn, f"{self._key}.fn")
                if _is_factory(self.function):
                    self.function, args = self.function(**args), {}
                self._way = convention(self.function, args)
        except InputError:
            raise
        except Exception as error:
            raise InputError(f"{self._key}.fn: {config.fn} {what_it_raised(error)}") from None
        self._args = args

    @property
    def is_async(self) -> bool:
        return any(map(inspect.iscoroutinefunction, (self.function, type(self.function).__call__)))

    def check(self, offer: Offer, source: str) -> None:
        """Raises InputError unless the function can be called for this row. `source` names its file."""
        offered = self._way.offered(offer, Scores())
        if clash := offered.keys() & self._args.keys():
            raise InputError(f"{self._key}.args: {min(clash)!r} is also a column of {source}, or an argument of ours")
        if (column := offer.config.data.answer_column) and not offer.has_answer:
            raise InputError(f"data.answer_column: {source} has no column {column!r}")
        try:
            positional, named = self._way.calls(offer, Scores())[0]
            inspect.signature(self._way.function).bind(*positional, **named)
            if self._config.fn == "regex" and "answer" in re.compile(named["pattern"]).groupindex:
                inspect.signature(text.exact_match).bind(**{k: v for k, v in named.items() if k != "pattern"})
        except (TypeError, re.error) as error:
            hint = "; data.answer_column names the answer" if re.search("'answer'|'ground_truth'", str(error)) else ""
            raise InputError(
                f"{self._key}: cannot call {self._config.fn}: {error}. "
                f"For {source} it is offered: {', '.join(offered)}{hint}"
            ) from None

    def check_answers(self, offers: Iterable[Offer], source: str) -> None:
        for offer in offers if self._config.fn in _COMPARE else ():
            if isinstance(answer := offer.answer, list | dict):
                raise InputError(
                    f"{source}, prompt {offer.prompt.id!r}: "
                    f"{self._config.fn} needs text or a number, not {answer!r:.80}"
                )

    def score(self, offers: Sequence[Offer]) -> list[Scores]:
        """Raises RunError, with the prompt's id, where the function fails or its result is not a reward."""
        # A plain function runs outside the event loop, since it may start one of its own.
        started = [(offer, scores := Scores(), self._call(offer, scores)) for offer in offers]
        if any(inspect.isawaitable(result) for _, _, results in started for result in results):
            return _EVENT_LOOP.run(settled([self._finish(*own) for own in started]))
        return [self._read(*own) for own in started]

    def _call(self, offer: Offer, scores: Scores) -> list[Any]:
        try:
            return [self._way.function(*positional, **named) for positional, named in self._way.calls(offer, scores)]
        except (Exception, SystemExit) as error:
            raise self._failure(offer, what_it_raised(error)) from error

    async def _finish(self, offer: Offer, scores: Scores, results: list[Any]) -> Scores:
        try:
            results = await settled(results)
        except Exception as error:
            raise self._failure(offer, what_it_raised(error)) from error
        return self._read(offer, scores, results)

    def _read(self, offer: Offer, scores: Scores, results: list[Any]) -> Scores:
        try:
            result = self._way.read(results, scores)
        except (TypeError, ValueError, AttributeError) as error:
            raise self._failure(offer, f"returned something to log that is no number: {error}") from None
        values = result.tolist() if hasattr(result, "tolist") else result
        if not isinstance(values, list | tuple) or len(values) != offer.size:
            raise self._failure(offer, f"must return a list of {offer.size} numbers, not {result!r:.200}")
        for value in values:
            if value is not None and not _is_finite_number(value):
                raise self._failure(
                    offer, f"returned {value!r:.200}; a reward is a finite number, or None for no score"
                )
        if wrong := [name for name, column in scores.extras.items() if len(column) != offer.size]:
            raise self._failure(offer, f"must give log_extra {offer.size} values for {wrong[0]!r}")
        scores.values = [None if value is None else float(value) for value in values]
        return scores

    def _failure(self, offer: Offer, cause: str) -> RunError:
        return RunError(f"the reward {self._config.name}, on prompt {offer.prompt.id!r}, {cause}")


def _is_factory(function: Callable[..., Any]) -> bool:
    """A class, or a function that says it returns one, as TRL's `get_…` do."""
    return inspect.isclass(function) or "Callable" in str(inspect.signature(function).return_annotation)


def _is_finite_number(value: Any) -> bool:
    return hasattr(value, "__float__") and math.prod(getattr(value, "shape", ())) == 1 and math.isfinite(value)


def load_rewards(config: Config) -> list[Reward]:
    return [Reward(config, index) for index in range(len(config.rewards))]
