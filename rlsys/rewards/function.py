"""Loads a reward function, calls it, and checks what it returns."""

import asyncio
import inspect
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import islice
from typing import Any, Protocol

from rlsys.config.schema import Config
from rlsys.errors import InputError, RunError
from rlsys.rewards import text
from rlsys.rewards.arguments import RewardInputs
from rlsys.rewards.conventions import BuiltIn, Scores, convention
from rlsys.rewards.judge import Judge
from rlsys.rewards.model import RewardModel
from rlsys.rewards.server import Server
from rlsys.trajectory import Failure, Messages
from rlsys.utils.functions import (
    describe_exception,
    explain_exception,
    is_function_spec,
    is_reward,
    is_url,
    load_function,
    split_spec,
)
from rlsys.utils.text import one_line, shown
from rlsys.utils.waiting import cancel, together

# One loop for all calls, because users' clients and semaphores are bound to the first that they meet.
_EVENT_LOOP = asyncio.Runner()
_USUAL_NAMES = ("reward_func", "compute_score")  # what OpenRLHF and verl look for in a file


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
        """Returns a finite number for each completion, or None where this reward does not apply."""


class Reward:
    """The entry `index` of the job's `rewards`, loaded and ready to score. Raises InputError if it cannot be loaded."""

    def __init__(self, job: Config, index: int) -> None:
        self._config = config = job.rewards[index]
        self._key = f"rewards[{index}]"
        args = config.args
        self.function: Any = find_built_in(job, index)
        try:
            if self.function is Judge:
                self.function = _make_judge(job, index)
                args = {}
            if self.function:
                self._convention: Any = BuiltIn(self.function, args)
                self._convention.calls_each = isinstance(self.function, Judge) and not self.function.ranks
            else:
                if is_url(config.fn):
                    self.function = Server(config.fn)
                else:
                    self.function = load_function(config.fn, f"{self._key}.fn", _USUAL_NAMES)
                if _is_factory(self.function):
                    self.function = self.function(**args)
                    args = {}
                self._convention = convention(self.function, args, bare_file=not split_spec(config.fn)[1])
        except InputError:
            raise
        except (Exception, SystemExit) as error:
            raise InputError(f"{self._key}.fn: {config.fn} {describe_exception(error)}") from None
        self._args = args

    @property
    def takes_batches(self) -> bool:
        """Whether it gains from many groups at once: it is async, or a model."""
        is_async = any(map(inspect.iscoroutinefunction, (self.function, type(self.function).__call__)))
        return is_async or isinstance(self.function, RewardModel)

    def check(self, inputs: RewardInputs, source: str) -> None:
        """Raises InputError unless the function can be called for this row. `source` names its file."""
        try:
            arguments = self._convention.arguments(inputs, Scores())
        except TypeError as error:
            raise InputError(f"{source}: {error}") from None
        if clash := arguments.keys() & self._args.keys():
            raise InputError(f"{self._key}.args: {min(clash)!r} is also a column of {source}, or an argument of ours")
        if (column := inputs.prompt.answer_column) and not inputs.has_answer:
            raise InputError(f"data.answer_column: {source} has no column {column!r}")
        if isinstance(self.function, Judge) and (unknown := self.function.columns - arguments.keys()):
            raise InputError(f"{self._key}.args.template: names {{{min(unknown)}}}, and {source} has no such column")
        if self._config.fn == "regex" and "pattern" in self._args:
            _check_pattern(self._args["pattern"], f"{self._key}.args.pattern")
        try:
            positional, named = self._convention.calls(inputs, Scores())[0]
            inspect.signature(self.function).bind(*positional, **named)
            if self._config.fn == "regex" and "answer" in re.compile(named["pattern"]).groupindex:
                inspect.signature(text.exact_match).bind(
                    **{name: value for name, value in named.items() if name != "pattern"}
                )
        except TypeError as error:
            hint = ""
            if re.search("'answer'|'ground_truth'", str(error)):
                hint = "; data.answer_column names the answer"
            elif "missing" in str(error):
                hint = "; an argument is filled from the column of its name"
            raise InputError(
                f"{self._key}: cannot call {self._config.fn}: {error}. "
                f"For {source} it is offered: {', '.join(arguments)}{hint}"
            ) from None

    def score(self, groups: Sequence[RewardInputs]) -> list[Scores]:
        """Returns the scores of each group.

        Where the function fails or its result is not a reward, it raises RunError with the prompt's id. With
        `max_failed`, the trajectories of that one call have a failure instead.
        """
        if isinstance(self.function, RewardModel):
            self.function.prepare((lists["prompts"], lists["completions"]) for lists in map(RewardInputs.lists, groups))
        parts = [self._parts(inputs) for inputs in groups]
        # A plain function runs outside the event loop, since it may start one of its own.
        started = [self._start(inputs) for group_parts in parts for inputs in group_parts]
        if any(inspect.isawaitable(result) for _, _, results in started for result in results):
            # `sys.exit` in a task that the function started ends the loop itself.
            with self._naming_errors(groups[0]):
                _EVENT_LOOP.run(together(*(self._await_results(*call, len(groups)) for call in started)))
        for inputs, scores, results in started:
            if not scores.failures:
                with self._tolerating(inputs, scores):
                    self._read(inputs, scores, results)
        unused = (scores for _, scores, _ in started)
        return [Scores.joined(list(islice(unused, len(group_parts)))) for group_parts in parts]

    def _parts(self, inputs: RewardInputs) -> list[RewardInputs]:
        """Returns the parts of a group that fail apart."""
        if not (self._config.max_failed and self._convention.calls_each):
            return [inputs]
        group = inputs.group
        return [replace(inputs, group=replace(group, trajectories=(trajectory,))) for trajectory in group.trajectories]

    def _start(self, inputs: RewardInputs) -> tuple[RewardInputs, Scores, list[Any]]:
        scores = Scores()
        results = []
        with self._tolerating(inputs, scores):
            results = self._call(inputs, scores)
        return inputs, scores, results

    def _call(self, inputs: RewardInputs, scores: Scores) -> list[Any]:
        with self._naming_errors(inputs):
            calls = self._convention.calls(inputs, scores)
            return [self.function(*positional, **named) for positional, named in calls]

    async def _await_results(self, inputs: RewardInputs, scores: Scores, results: list[Any], groups: int) -> None:
        """Replaces each of the `results` that is awaitable by its value, within the time of all the `groups`."""

        async def resolve(result: Any) -> Any:
            with self._naming_errors(inputs):
                return await result if inspect.isawaitable(result) else result

        seconds = (
            groups * self._config.timeout if self._config.max_failed else None
        )  # or else the driver keeps the limit
        with self._tolerating(inputs, scores):
            resolving = asyncio.ensure_future(together(*map(resolve, results)))
            if not (await asyncio.wait([resolving], timeout=seconds))[0]:
                await cancel(resolving)
                raise self._failure(inputs, f"did not return within {seconds:g} s ({self._key}.timeout)")
            results[:] = resolving.result()

    def _read(self, inputs: RewardInputs, scores: Scores, results: list[Any]) -> None:
        try:
            result = self._convention.read(results, scores)
        except (TypeError, ValueError, AttributeError, OverflowError) as error:
            raise self._failure(
                inputs, f"returned something to log that is no number: {one_line(str(error))}"
            ) from None
        values = result.tolist() if hasattr(result, "tolist") else result
        if not isinstance(values, list | tuple) or len(values) != inputs.size:
            raise self._failure(inputs, f"must return a list of {inputs.size} numbers, not {shown(result)}")
        for value in values:
            if value is not None and not is_reward(value):
                raise self._failure(
                    inputs, f"returned {shown(value)}; a reward is a finite float32 number, or None for no score"
                )
        if wrong := [name for name, column in scores.extras.items() if len(column) != inputs.size]:
            raise self._failure(inputs, f"must give log_extra {inputs.size} values for {wrong[0]!r}")
        scores.values = [
            None if value is None else float(value.item() if hasattr(value, "item") else value) for value in values
        ]

    @contextmanager
    def _tolerating(self, inputs: RewardInputs, scores: Scores) -> Iterator[None]:
        """With `max_failed`, puts a failure of the block into `scores` in place of raising it."""
        try:
            yield
        except _RewardError as error:
            if not self._config.max_failed:
                raise
            vars(scores).update(vars(Scores.failed(inputs.size, error.failure)))

    @contextmanager
    def _naming_errors(self, inputs: RewardInputs) -> Iterator[None]:
        """Turns whatever the function raises, `sys.exit` included, into one line that names it and the prompt."""
        try:
            yield
        except _RewardError:
            raise
        except BaseException as error:
            raise self._error(inputs, Failure(*explain_exception(error))) from None

    def _failure(self, inputs: RewardInputs, cause: str) -> RunError:
        return self._error(inputs, Failure(cause, kind=cause.split()[0]))

    def _error(self, inputs: RewardInputs, failure: Failure) -> RunError:
        error = _RewardError(f"the reward {self._config.name}, on prompt {shown(inputs.prompt.id)}, {failure.cause}")
        error.failure = failure
        return error


class _RewardError(RunError):
    """An error whose message already names the reward and the prompt."""

    failure: Failure


def _make_judge(job: Config, index: int) -> Judge:
    reward = job.rewards[index]
    try:
        return Judge(**reward.args, workers=job.cluster.reward.workers, timeout=reward.timeout)
    except (TypeError, ValueError) as error:
        raise InputError(f"rewards[{index}].args: {str(error).removeprefix('Judge.__init__() ')}") from None


def _check_pattern(pattern: Any, key: str) -> None:
    if not isinstance(pattern, str):
        raise InputError(f"{key}: YAML reads this as {shown(pattern)}; put the pattern in quotes")
    try:
        re.compile(pattern)
    except re.error as error:
        raise InputError(f"{key}: is no regular expression: {error}") from None


def _is_factory(function: Callable[..., Any]) -> bool:
    """Returns whether it is a class, or a function annotated as returning a function, as TRL's `get_…` are."""
    return inspect.isclass(function) or "Callable" in str(inspect.signature(function).return_annotation)


def load_rewards(config: Config) -> list[Reward]:
    """Returns the job's rewards, loaded, in the config's order."""
    return [Reward(config, index) for index in range(len(config.rewards))]


def find_built_in(job: Config, index: int) -> Callable[..., Any] | None:
    """Returns the function of the job's reward `index`, or None for a URL or a function of the user's."""
    config = job.rewards[index]
    if config.model:
        return RewardModel(config.model, f"rewards[{index}].model", job.model.revisions, job.model.micro_batch_tokens)
    built_in = job.kind.built_in_rewards()
    if config.fn in built_in:
        return job.kind.prepare_reward(config.fn)
    if not is_function_spec(config.fn) and not is_url(config.fn):
        raise InputError(
            f"rewards[{index}].fn: {config.fn!r} is not built in for model.kind {job.model.kind} "
            f"({', '.join(built_in)}), nor a URL, file.py:function or module:function"
        )
    return None
