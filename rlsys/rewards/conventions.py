"""The ways in which users' reward functions are called: TRL's, verl's and OpenRLHF's. The signature tells which."""

import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Real
from typing import Any, Self

import numpy as np

from rlsys.rewards.arguments import RewardInputs
from rlsys.trajectory import Failure, Trajectory
from rlsys.utils.functions import named_arguments
from rlsys.utils.text import one_line, shown, well_formed

_NOT_A_PROMPT = "completion|response|reply|output|answer|truth|label|solution|target"
_WHAT_IS_SCORED = {"completions", "completion_ids", "turns", "environment_rewards", "frames", "drawn_images"}

Call = tuple[tuple[Any, ...], dict[str, Any]]  # positional and keyword arguments


@dataclass
class Scores:
    """What one reward gave for one group: its scores, and whatever it logged."""

    values: Any = None  # a number or None for each trajectory, once it has been checked
    metrics: dict[str, list[float]] = field(default_factory=dict)
    extras: dict[str, list[Any]] = field(default_factory=dict)  # for each trajectory, for the log of samples
    failures: dict[int, Failure] = field(default_factory=dict)  # by member, whose value is then None

    @classmethod
    def failed(cls, size: int, failure: Failure) -> Self:
        """Returns the scores of `size` trajectories for all of which the reward failed."""
        return cls([None] * size, failures=dict.fromkeys(range(size), failure))

    @classmethod
    def joined(cls, parts: Sequence["Scores"]) -> Self:
        """Returns the scores of a group from those of its consecutive parts."""
        whole = cls([], extras={name: [] for part in parts for name in part.extras})
        for part in parts:
            whole.failures |= {len(whole.values) + member: failure for member, failure in part.failures.items()}
            whole.values += part.values
            for name, numbers in part.metrics.items():
                whole.metrics.setdefault(name, []).extend(numbers)
            for name, column in whole.extras.items():
                column += part.extras.get(name, [None] * len(part.values))
        return whole

    def log_metric(self, name: str, value: Any) -> None:
        """Adds one number or several to the metric `name`. TRL's reward functions get this as an argument."""
        self.metrics.setdefault(_label(name), []).extend(np.ravel(_plain(value)).astype(float).tolist())

    def log_extra(self, column: str, values: Any) -> None:
        """Adds a value for each trajectory to a column of the log of samples. TRL's functions get this too."""
        self.extras.setdefault(_label(column), []).extend(map(_loggable, _plain(values)))


class Trl:
    """TRL's convention, and the base of the others: one call for a group, with a list for each argument."""

    calls_each = False  # whether there is a call for each completion

    def __init__(self, function: Callable[..., Any], args: Mapping[str, Any]) -> None:
        self.function = function
        self._args = args

    def calls(self, inputs: RewardInputs, scores: Scores) -> list[Call]:
        """Returns the calls that score one group. What the function logs goes into `scores`."""
        return [self._call_by_name(self.arguments(inputs, scores))]

    def arguments(self, inputs: RewardInputs, scores: Scores) -> dict[str, Any]:
        """Returns all the arguments that this convention can pass, by name."""
        hooks = {"trainer_state": inputs.state, "log_metric": scores.log_metric, "log_extra": scores.log_extra}
        return inputs.lists() | hooks

    def opt_in_arguments(self, inputs: RewardInputs) -> dict[str, list[Any]]:
        """Returns the arguments that the function's framework lacks, which it gets only by naming them."""
        return {"truncated": inputs.truncated()} if "truncated" in inspect.signature(self.function).parameters else {}

    def read(self, results: list[Any], scores: Scores) -> Any:
        """Returns the group's rewards, unchecked, from the results of `calls`. Other values go into `scores`."""
        return results[0]

    def _call_by_name(self, available: Mapping[str, Any]) -> Call:
        return (), named_arguments(self.function, available) | dict(self._args)


class BuiltIn(Trl):
    """The built-in rewards' convention: TRL's, with the trajectories too."""

    def arguments(self, inputs: RewardInputs, scores: Scores) -> dict[str, Any]:
        """Passes the row's answer as `answer`, whatever its column is called."""
        answers = {"answer": inputs.answers()} if inputs.has_answer else {}
        return inputs.lists() | answers | {"trajectories": inputs.group.trajectories}


class Verl(Trl):
    """verl's convention: one call for each completion. Of a dict, `score` is the reward, and the rest is logged."""

    calls_each = True

    def calls(self, inputs: RewardInputs, scores: Scores) -> list[Call]:
        lists = self.arguments(inputs, scores) | self.opt_in_arguments(inputs)
        rows = ({name: values[index] for name, values in lists.items()} for index in range(inputs.size))
        return [self._call_by_name(row) for row in rows]

    def arguments(self, inputs: RewardInputs, scores: Scores) -> dict[str, Any]:
        lists = inputs.lists()
        trajectories = inputs.group.trajectories
        infos = zip(lists.get("extra_info", [None] * inputs.size), trajectories, strict=True)
        return {
            "data_source": lists.get("data_source", [None] * inputs.size),
            "solution_str": [trajectory.transcript or trajectory.text for trajectory in trajectories],
            **({"ground_truth": inputs.answers()} if inputs.has_answer else {}),
            "extra_info": [_extra_info(info, trajectory) for info, trajectory in infos],
        }

    def read(self, results: list[Any], scores: Scores) -> Any:
        dicts = [result if isinstance(result, dict) else {} for result in results]
        for name in dict.fromkeys(name for result in dicts for name in result if name != "score"):
            values = [_plain(result.get(name)) for result in dicts]
            scores.log_extra(name, values)
            if numbers := [value for value in values if isinstance(value, Real)]:
                scores.log_metric(name, numbers)
        return [result["score"] if isinstance(result, dict) and "score" in result else result for result in results]


class VerlBatch(Verl):
    """verl's batch convention: one call for a group, with the names of the arguments in the plural."""

    calls_each = False

    def calls(self, inputs: RewardInputs, scores: Scores) -> list[Call]:
        return [self._call_by_name(self.arguments(inputs, scores) | self.opt_in_arguments(inputs))]

    def arguments(self, inputs: RewardInputs, scores: Scores) -> dict[str, Any]:
        return {f"{name}s": values for name, values in super().arguments(inputs, scores).items()}

    def read(self, results: list[Any], scores: Scores) -> Any:
        return super().read(list(results[0]), scores)


class OpenRlhf(Trl):
    """OpenRLHF's convention: one call for each completion, with three lists of one item.

    The function returns the reward, or a dict with `rewards`.
    """

    calls_each = True

    def calls(self, inputs: RewardInputs, scores: Scores) -> list[Call]:
        positional = self.arguments(inputs, scores).values()
        named = self.opt_in_arguments(inputs)
        return [
            (
                tuple([values[index]] for values in positional),
                {name: [values[index]] for name, values in named.items()} | dict(self._args),
            )
            for index in range(inputs.size)
        ]

    def arguments(self, inputs: RewardInputs, scores: Scores) -> dict[str, Any]:
        prompt, queries = inputs.decoded_texts()
        return {"queries": queries, "prompts": [prompt] * inputs.size, "labels": inputs.answers()}

    def read(self, results: list[Any], scores: Scores) -> Any:
        rewards = []
        for result in results:
            if isinstance(result, dict) and "rewards" in result:
                for name, values in {"scores": result.get("scores"), **(result.get("extra_logs") or {})}.items():
                    if values is not None:
                        scores.log_metric(name, values)
                result = result["rewards"]
            reward = _plain(result)
            rewards.append(reward[0] if isinstance(reward, list | tuple) and len(reward) == 1 else reward)
        return rewards


def convention(function: Callable[..., Any], args: Mapping[str, Any], *, bare_file: bool = False) -> Trl:
    """Returns the way to call a function with these `args`. With `bare_file`, the config named only its file."""
    names = list(inspect.signature(function).parameters)
    if "solution_strs" in names:
        return VerlBatch(function, args)
    if "solution_str" in names or (names == ["kwargs"] and getattr(function, "__name__", "") == "compute_score"):
        return Verl(function, args)
    return OpenRlhf(function, args) if _is_openrlhf(function, args, bare_file) else Trl(function, args)


def _is_openrlhf(function: Callable[..., Any], args: Mapping[str, Any], bare_file: bool) -> bool:
    """OpenRLHF passes three arguments by position, so their names are free. TRL's functions name what they score."""
    signature = inspect.signature(function)
    names = list(signature.parameters)
    if names[:1] == ["queries"]:
        return True
    try:
        signature.bind(
            "queries", "prompts", "labels", **args, **{name: None for name in names[3:] if name == "truncated"}
        )
    except TypeError:
        return False
    # `f(prompt, completion, answer)` is nobody's convention, and must not get a query and a prompt in their place.
    if names[0] in ("prompt", "prompts") or any(re.search(_NOT_A_PROMPT, name) for name in names[1:2]):
        return False
    if bare_file:
        return getattr(function, "__name__", "") != "compute_score"
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in signature.parameters.values())
    looks_like_it = getattr(function, "__name__", "") == "reward_func" or any("prompt" in name for name in names[1:2])
    return _WHAT_IS_SCORED.isdisjoint(names) and (looks_like_it or not takes_any)


def _extra_info(row_info: Any, trajectory: Trajectory) -> dict[str, Any]:
    """Returns the row's `extra_info` with what verl adds. It counts the prompt, each reply and each observation."""
    if not isinstance(row_info, dict | None):
        raise TypeError(f"the column extra_info must hold an object, not {shown(row_info)}")
    replies = sum(message.get("role") == "assistant" for message in trajectory.turns) or 1
    return {**(row_info or {}), "num_turns": 2 * replies, "rollout_reward_scores": {}}


def _label(name: Any) -> str:
    """Returns a metric's name as one safe line, since it ends up in terminals, pages and trackers."""
    return one_line(str(name), 100)


def _loggable(value: Any) -> Any:
    value = _plain(value)
    if isinstance(value, int) and value.bit_length() > 1000:
        return shown(value)
    return value if isinstance(value, int | float | None) else well_formed(str(value))


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value
