"""Users' functions for the tests. Reward actors import this file, so it stays light."""

import os
import random
import sys
import time
from pathlib import Path


def echo(completions, answer):
    """The share of three places that hold the answer."""
    return [text.count(wanted) / 3 for text, wanted in zip(completions, answer, strict=True)]


def noise(completions):
    return [random.random() for _ in completions]


def unless_e(completions, answer):
    """Every group whose answer is e ties."""
    return [0.0 if wanted == "e" else random.random() for wanted in answer]


def faulty(completions, id, fault):
    if id[0] == "row-2":
        if fault == "hang":
            time.sleep(600)
        if fault == "exit":
            os._exit(1)
        raise KeyError("no such thing")
    return [0.0] * len(completions)


def stuck_once(completions, folder, calls):
    """The first call ends only when all the others have, which other workers must then have taken."""
    try:
        Path(folder, "first").touch(exist_ok=False)
    except FileExistsError:
        Path(folder, str(time.time_ns())).touch()
    else:
        while len(os.listdir(folder)) < calls:  # noqa: PTH208
            time.sleep(0.01)
    return [1.0] * len(completions)


def hungry(logprobs, old_logprobs, advantages):
    """A surrogate that asks a learner, but not the dry run, for a petabyte."""
    return advantages * logprobs + logprobs.new_empty(0 if "pytest" in sys.modules else 1 << 48).sum()


def ranks(rewards, scale):
    """An advantage."""
    return scale * (rewards[:, None] - rewards).sign().sum(1) / 2


def squashed(logprobs, old_logprobs, advantages, power):
    """A surrogate."""
    return advantages * ((logprobs - old_logprobs) * power).exp()
