"""Users' functions for the tests. Reward actors import this file, so it stays light."""

import os
import random
import time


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


def ranks(rewards, scale):
    """An advantage."""
    return scale * (rewards[:, None] - rewards).sign().sum(1) / 2


def squashed(logprobs, old_logprobs, advantages, power):
    """A surrogate."""
    return advantages * ((logprobs - old_logprobs) * power).exp()
