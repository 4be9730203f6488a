"""The ways in which users' reward functions are called: TRL's, verl's and OpenRLHF's. The signature tells which."""

import asyncio
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

import numpy as np

from rlsys.functions import named_arguments
from rlsys.rewards.arguments import Offer


@dataclass
class Scores:
    """Of one group, by one reward."""

    values: Any = None  # a number or None for each trajectory, once it has been checked
    metrics: dict[str, list[float]] = field(default_factory=dict)
    extras: dict[str, list[Any]] = field(default_factory=dict)  # for each trajectory, for the log of samples

    def log_metric(self, name: str, value: Any) -> None:
        self.metrics.setdefault(str(name), []).extend(np.ravel(_plain(value)).astype(float).tolist())

    def log_extra(self, column: str, values: Any) -> None:
        plain = (own if isinstance(own, str | int | float | None) else str(own) for own in _plain(values))
        self.extras.setdefault(str(column), []).extend(plain)


class Trl:
    """Once for a group, with a list for each argument."""

    def __init__(self, function: Callable[..., Any], args: Mapping[str, Any]) -> None:
        self.function, self._args = function, args

    def calls(self, offer: Offer, scores: Scores) -> list[tuple[tuple[Any, ...], dict[str, Any]]]:
        """The positional and the keyword arguments of each call."""
        return [((), named_arguments(self.function, self.offered(offer, scores)) | dict(self._args))]

    def offered(self, offer: Offer, scores: Scores) -> dict[str, Any]:
        hooks = {"trainer_state": offer.state, "log_metric": scores.log_metric, "log_extra": scores.log_extra}
        return offer.lists() | hooks

    def read(self, results: list[Any], scores: Scores) -> Any:
        return results[0]


class BuiltIn(Trl):
    def offered(self, offer: Offer, scores: Scores) -> dict[str, Any]:
        """Its `answer` is the row's, whatever the column is called."""
        return offer.lists() | ({"answer": offer.answers()} if offer.has_answer else {})


class Verl(Trl):
    """Once for each completion. A dict gives `score`, and its other values are logged."""

    def calls(self, offer: Offer, scores: Scores) -> list[tuple[tuple[Any, ...], dict[str, Any]]]:
        lists = self.offered(offer, scores)
        each = ({name: values[at] for name, values in lists.items()} for at in range(offer.size))
        return [((), named_arguments(self.function, own) | dict(self._args)) for own in each]

    def offered(self, offer: Offer, scores: Scores) -> dict[str, Any]:
        lists, size, made = offer.lists(), offer.size, offer.group.trajectories
        infos = zip(lists.get("extra_info", [None] * size), made, strict=True)
        return {
            "data_source": lists.get("data_source", [None] * size),
            "solution_str": ["\n".join(message["content"] for message in t.turns) or t.text for t in made],
            **({"ground_truth": offer.answers()} if offer.has_answer else {}),
            "extra_info": [{"num_turns": len(t.turns) + 1 if t.turns else None, **(own or {})} for own, t in infos],
        }

    def read(self, results: list[Any], scores: Scores) -> Any:
        dicts = [own if isinstance(own, dict) else {} for own in results]
        for name in dict.fromkeys(name for own in dicts for name in own if name != "score"):
            scores.log_extra(name, values := [_plain(own.get(name)) for own in dicts])
            if numbers := [value for value in values if isinstance(value, Real)]:
                scores.log_metric(name, numbers)
        return [own["score"] if isinstance(own, dict) and "score" in own else own for own in results]


class VerlBatch(Verl):
    """Once for a group, with those names in the plural."""

    def calls(self, offer: Offer, scores: Scores) -> list[tuple[tuple[Any, ...], dict[str, Any]]]:
        return Trl.calls(self, offer, scores)

    def offered(self, offer: Offer, scores: Scores) -> dict[str, Any]:
        return {f"{name}s": values for name, values in super().offered(offer, scores).items()}

    def read(self, results: list[Any], scores: Scores) -> Any:
        return super().read(list(results[0]), scores)


class OpenRlhf(Trl):
    """Once for a group, with whole texts. It returns the rewards, or a dict with `rewards`."""

    def calls(self, offer: Offer, scores: Scores) -> list[tuple[tuple[Any, ...], dict[str, Any]]]:
        return [(tuple(self.offered(offer, scores).values()), dict(self._args))]

    def offered(self, offer: Offer, scores: Scores) -> dict[str, Any]:
        prompt, queries = offer.spelled_out()
        return {"queries": queries, "prompts": [prompt] * offer.size, "labels": offer.answers()}

    def read(self, results: list[Any], scores: Scores) -> Any:
        if not isinstance(result := results[0], dict) or "rewards" not in result:
            return result
        for name, values in {"scores": result.get("scores"), **(result.get("extra_logs") or {})}.items():
            if values is not None:
                scores.log_metric(name, values)
        return result["rewards"]


def convention(function: Callable[..., Any], args: Mapping[str, Any]) -> Trl:
    names = list(inspect.signature(function).parameters)
    if names[:1] == ["queries"]:
        return OpenRlhf(function, args)
    if "solution_strs" in names:
        return VerlBatch(function, args)
    if "solution_str" in names or (names == ["kwargs"] and getattr(function, "__name__", "") == "compute_score"):
        return Verl(function, args)
    return Trl(function, args)


async def settled(results: list[Any]) -> list[Any]:
    async def value(result: Any) -> Any:
        return await result if inspect.isawaitable(result) else result

    return await asyncio.gather(*map(value, results))


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value
