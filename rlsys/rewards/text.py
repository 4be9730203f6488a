"""The built-in rewards for text. Each reads the `answer` column, and skips rows where it is null."""

from collections.abc import Callable, Sequence
from typing import Any

from rlsys.trajectory import Messages


def exact_match(completions: Sequence[str | Messages], answer: Sequence[Any]) -> list[float | None]:
    """1 where the completion is the answer, apart from white space around it."""
    texts = (completion if isinstance(completion, str) else completion[-1]["content"] for completion in completions)
    return [
        None if wanted is None else float(text.strip() == str(wanted).strip())
        for text, wanted in zip(texts, answer, strict=True)
    ]


BUILT_IN: dict[str, Callable[..., Any]] = {"exact_match": exact_match}
