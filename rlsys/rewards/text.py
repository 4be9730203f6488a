"""The built-in rewards for text. Those that read an answer skip the rows that have none."""

import re
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rlsys.extras import import_extra
from rlsys.trajectory import Messages

Completions = Sequence[str | Messages]


def exact_match(completions: Completions, answer: Sequence[Any]) -> list[float | None]:
    """1 where the completion is the answer, apart from white space around it."""
    return _judged(completions, answer, lambda text, wanted: text.strip() == wanted)


def regex(completions: Completions, pattern: str, answer: Sequence[Any] | None = None) -> list[float | None]:
    """1 where the pattern is found. If it has a group named `answer`, that of its last match must be the answer."""
    compiled = re.compile(pattern, re.DOTALL)
    if "answer" not in compiled.groupindex:
        return [float(bool(compiled.search(_text(completion)))) for completion in completions]

    def right(text: str, wanted: str) -> bool:
        return [(match["answer"] or "").strip() for match in compiled.finditer(text)][-1:] == [wanted]

    return _judged(completions, answer or [None] * len(completions), right)


def math(completions: Completions, answer: Sequence[Any]) -> list[float | None]:
    """1 where math-verify finds the completion's result equal to the answer."""
    library = import_extra("math_verify", "math")
    seconds = 5 if threading.current_thread() is threading.main_thread() else None  # its clock is a signal

    def right(text: str, wanted: str) -> bool | None:
        wanted = wanted.rpartition("####")[2].strip()  # as GSM8K ends a solution
        gold = library.parse(wanted if re.search(r"\$.*\$|\\boxed", wanted) else f"${wanted}$", parsing_timeout=seconds)
        found = library.parse(text, parsing_timeout=seconds)
        return library.verify(gold, found, timeout_seconds=seconds) if gold else None

    return _judged(completions, answer, right)


def length(completion_ids: Sequence[Sequence[int]], target: int = 0) -> list[float]:
    """Minus the distance in tokens from `target`."""
    return [-abs(len(ids) - target) for ids in completion_ids]


def environment(environment_rewards: Sequence[float]) -> Sequence[float]:
    return environment_rewards


def _text(completion: str | Messages) -> str:
    return completion if isinstance(completion, str) else completion[-1]["content"]


def _spelled(answer: Any) -> str:
    """A table holds 5 as 5.0, and Python would write 0.00001 as 1e-05."""
    return np.format_float_positional(answer, trim="-") if type(answer) is float else str(answer).strip()


def _judged(
    completions: Completions, answer: Sequence[Any], right: Callable[[str, str], bool | None]
) -> list[float | None]:
    pairs = zip(completions, answer, strict=True)
    verdicts = (None if wanted is None else right(_text(own), _spelled(wanted)) for own, wanted in pairs)
    return [None if verdict is None else float(verdict) for verdict in verdicts]


BUILT_IN: dict[str, Callable[..., Any]] = {f.__name__: f for f in (exact_match, regex, math, length, environment)}
