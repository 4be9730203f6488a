"""Rewards that a config names without a file. Each reads the `answer` column, and skips rows where it is null."""

import re
from collections.abc import Callable, Sequence
from typing import Any

from rlsys.trajectory import Messages


def exact_match(completions: Sequence[str | Messages], answer: Sequence[Any]) -> list[float | None]:
    """1 where the completion is the answer, apart from white space around it."""
    return _judge(completions, answer, lambda text, wanted: text == wanted)


def contains(completions: Sequence[str | Messages], answer: Sequence[Any]) -> list[float | None]:
    """1 where the answer stands in the completion, and not inside a longer word or number."""
    return _judge(completions, answer, lambda text, wanted: bool(re.search(rf"(?<!\w){re.escape(wanted)}(?!\w)", text)))


def _judge(
    completions: Sequence[str | Messages], answers: Sequence[Any], right: Callable[[str, str], bool]
) -> list[float | None]:
    if odd := [answer for answer in answers if isinstance(answer, list | dict)]:
        raise ValueError(f"the answer must be text or a number, not {odd[0]!r}")
    texts = (completion if isinstance(completion, str) else completion[-1]["content"] for completion in completions)
    return [
        None if answer is None else float(right(text.strip(), str(answer).strip()))
        for text, answer in zip(texts, answers, strict=True)
    ]


BUILT_IN: dict[str, Callable[..., Any]] = {"exact_match": exact_match, "contains": contains}
