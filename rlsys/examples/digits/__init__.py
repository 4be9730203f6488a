"""Rewards of the examples on handwritten digits."""

import re
from collections.abc import Sequence
from functools import cache
from itertools import combinations
from typing import Any

import numpy as np

from rlsys.examples.digits.data import load_digits
from rlsys.utils.imports import import_extra

Drawn = Sequence[np.ndarray]  # for each completion, [images, 8, 8, 3]


def reads_digit(completions: Sequence[Any], answer: Sequence[str]) -> list[float]:
    """1 where the reply's only number is the answer."""
    return [
        float(re.findall(r"\d+", c[-1]["content"]) == [digit]) for c, digit in zip(completions, answer, strict=True)
    ]


def classifier(completions: Sequence[str], drawn_images: Drawn, answer: Sequence[str]) -> list[float]:
    """A logistic regression's probability that the picture shows the answer; 0 unless that is written before it."""
    pictures, valid = _pictures(completions, drawn_images, answer)
    return (_fitted("reward").predict_proba(pictures)[:, int(answer[0])] * valid).tolist()


def judged(completions: Sequence[str], drawn_images: Drawn, answer: Sequence[str]) -> list[float]:
    """The same as right or wrong, by nearest neighbours among the half of the digits that `classifier` never saw."""
    pictures, valid = _pictures(completions, drawn_images, answer)
    return ((_fitted("judge").predict(pictures) == int(answer[0])) * valid).tolist()


def bold(drawn_images: Drawn, answer: Sequence[str]) -> list[float]:
    """1 where the picture has more ink than nineteen in twenty real ones of that digit."""
    least = _bold_ink(int(answer[0]))
    return [float(len(images) > 0 and (1 - images[0]).mean() > least) for images in drawn_images]


def bold_classifier(completions: Sequence[str], drawn_images: Drawn, answer: Sequence[str]) -> list[float]:
    """What `classifier` gives for a picture that is `bold`, and 0 for any other."""
    return np.multiply(classifier(completions, drawn_images, answer), bold(drawn_images, answer)).tolist()


def bold_judged(completions: Sequence[str], drawn_images: Drawn, answer: Sequence[str]) -> list[float]:
    """1 where the picture is `bold`, and is `judged` right."""
    return np.multiply(judged(completions, drawn_images, answer), bold(drawn_images, answer)).tolist()


def variety(drawn_images: Drawn) -> list[float | None]:
    """The mean absolute difference between the pictures of a group, for each of its members."""
    pictures = [images[0] for images in drawn_images if len(images)]
    distances = [np.abs(one - other).mean() for one, other in combinations(pictures, 2)]
    return [float(np.mean(distances)) if distances else None] * len(drawn_images)


@cache
def _bold_ink(digit: int) -> float:
    images, labels = load_digits()
    return float(np.quantile(images[labels == digit].mean(1), 0.95))


@cache
def _fitted(role: str) -> Any:
    images, labels = load_digits()
    if role == "reward":
        return (
            import_extra("sklearn.linear_model", "digits")
            .LogisticRegression(max_iter=1000)
            .fit(images[::2], labels[::2])
        )
    return import_extra("sklearn.neighbors", "digits").KNeighborsClassifier(3).fit(images[1::2], labels[1::2])


def _pictures(completions: Sequence[str], drawn: Drawn, answer: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
    ink = [1 - images[0].mean(-1).ravel() if len(images) else np.zeros(64) for images in drawn]
    written = [
        text == f"{digit}<image>" and len(images) == 1
        for text, digit, images in zip(completions, answer, drawn, strict=True)
    ]
    return np.array(ink), np.array(written, float)
