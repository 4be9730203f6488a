"""The built-in rewards for text.

Those that read an answer grade what follows the thinking, and in a reply that was cut off only a marked answer. They
give None for a row without an answer.
"""

import re
from collections.abc import Callable, Sequence
from typing import Any

from rlsys.data.answers import is_missing, spellings
from rlsys.rewards import maths
from rlsys.rewards.judge import Judge
from rlsys.trajectory import Trajectory

_CLOSES_AN_ANSWER = re.compile(r"\s*(</|[}\])$]|\\[\])])")  # as the stop strings `</answer>` and `}` do


def exact_match(trajectories: Sequence[Trajectory], answer: Sequence[Any]) -> list[float | None]:
    """Returns 1 where the reply is the answer, apart from white space around it and the stop string; else 0."""

    def is_right(trajectory: Trajectory, accepted: list[str]) -> bool:
        response = trajectory.response
        texts = (
            text.removesuffix(stop) for text in (response.plain_answer, response.answer) for stop in ("", response.stop)
        )
        return response.finished and any(text.strip() in accepted for text in texts)

    return _graded(trajectories, answer, is_right)


def regex(trajectories: Sequence[Trajectory], pattern: str, answer: Sequence[Any] | None = None) -> list[float | None]:
    """Returns 1 where the pattern is found, else 0. A group named `answer` must, in the last match, be the answer."""
    compiled = re.compile(pattern, re.DOTALL)
    if "answer" not in compiled.groupindex:
        return [
            float(any(compiled.search(text) for text, _ in _text_variants(trajectory))) for trajectory in trajectories
        ]

    def is_right(trajectory: Trajectory, accepted: list[str]) -> bool:
        for text, after_thinking in _text_variants(trajectory):
            # The pattern may be written for the answer alone, or span the thinking too.
            matches = list(compiled.finditer(after_thinking)) if after_thinking else []
            matches = matches or [
                match for match in compiled.finditer(text) if match.start("answer") >= len(text) - len(after_thinking)
            ]
            if matches := [match for match in matches if trajectory.response.finished or _is_marked(match)]:
                return (matches[-1]["answer"] or "").strip() in accepted
        return False

    return _graded(trajectories, answer or [None] * len(trajectories), is_right)


def math(trajectories: Sequence[Trajectory], answer: Sequence[Any]) -> list[float | None]:
    """Returns 1 where the reply's result is mathematically equal to the answer, else 0."""

    def is_right(trajectory: Trajectory, accepted: list[str]) -> bool:
        response = trajectory.response
        stop = "" if _CLOSES_AN_ANSWER.match(response.stop) else response.stop
        # Of the special tokens, only these tags mean something here.
        text = response.answer if "<answer>" in response.answer else response.plain_answer
        return maths.is_right(text.removesuffix(stop).rstrip(" ") or text, accepted[0], finished=response.finished)

    return _graded(trajectories, answer, is_right)


def length(completion_ids: Sequence[Sequence[int]], target: int = 0) -> list[float]:
    """Returns minus each completion's distance in tokens from `target`."""
    return [-abs(len(ids) - target) for ids in completion_ids]


def environment(environment_rewards: Sequence[float | None]) -> Sequence[float | None]:
    """Returns the reward that the agent or the environment gave each trajectory."""
    return environment_rewards


def _text_variants(trajectory: Trajectory) -> list[tuple[str, str]]:
    """Returns the reply and its part after the thinking: with and without special tokens, and the stop string."""
    response = trajectory.response
    return [
        (text.removesuffix(stop), after_thinking.removesuffix(stop))
        for stop in dict.fromkeys((response.stop, ""))
        for text, after_thinking in dict.fromkeys(
            [(response.text, response.answer), (trajectory.text, response.plain_answer)]
        )
    ]


def _is_marked(match: re.Match[str]) -> bool:
    """Returns whether the pattern matched more than the answer, and the reply was not cut off within the answer."""
    return match.span() != match.span("answer") and match.end("answer") < len(match.string)


def _graded(
    trajectories: Sequence[Trajectory], answers: Sequence[Any], is_right: Callable[[Trajectory, list[str]], bool]
) -> list[float | None]:
    return [
        None if is_missing(answer) else float(is_right(trajectory, spellings(answer)))
        for trajectory, answer in zip(trajectories, answers, strict=True)
    ]


BUILT_IN: dict[str, Callable[..., Any]] = {
    reward.__name__: reward for reward in (exact_match, regex, math, length, environment)
} | {"judge": Judge}
