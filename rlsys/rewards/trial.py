"""Trying the rewards on real rows, with made-up completions, before any model is loaded."""

import asyncio
import signal
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from rlsys.config import Config
from rlsys.episodes import read_clip
from rlsys.errors import InputError, RunError
from rlsys.rewards.arguments import Offer
from rlsys.rewards.function import load_rewards
from rlsys.trajectory import TEXT, Group, Prompt, Segment, Trajectory


def made_up(config: Config, prompt: Prompt, background: np.ndarray | None) -> Offer:
    """Two candidates: the row's answer or real frames, and a miss."""
    offer, pixels = Offer(config, prompt, Group(prompt.id, 0, "trial", ()), background=background), None
    ids = np.abs(prompt.tokens[-1:]).clip(max=prompt.tokens.max())
    segment = Segment.continuing(prompt.tokens, TEXT, ids, np.zeros(1))
    texts = ("42" if offer.answer is None else str(offer.answer), "I do not know.")
    if prompt.clip:
        real = read_clip(prompt.clip)
        pixels = [real[2:], np.broadcast_to(real[1], real[2:].shape)]
    elif config.model.kind == "interleaved":
        pixels = [np.zeros((0, 8, 8, 3), np.float32)] * 2
    made = tuple(Trajectory((segment,), text) for text in texts)
    return replace(offer, group=replace(offer.group, trajectories=made, pixels=pixels))


def try_rewards(config: Config, prompts: Sequence[Prompt], background: np.ndarray | None) -> dict[str, str]:
    """What each reward gave, in words. Raises InputError for one that fails."""
    if asyncio._get_running_loop():  # as in a notebook, where an async reward could not start its own
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(try_rewards, config, prompts, background).result()
    said = {}
    for index, reward in enumerate(load_rewards(config)):
        if (own := config.rewards[index]).model or own.fn == "environment":
            continue
        try:
            with _limited(own.timeout):
                scores = [reward.score([made_up(config, prompt, background)])[0].values for prompt in prompts]
        except (RunError, TimeoutError) as error:
            raise InputError(f"rewards[{index}]: with a made-up completion, {error}") from None
        shown = ("/".join("None" if value is None else f"{value:.3g}" for value in pair) for pair in scores)
        said[f"reward {own.name}"] = f"{', '.join(shown)} on the first rows, for the answer itself/a miss"
    return said


@contextmanager
def _limited(seconds: float) -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():
        yield
        return

    def expire(*_: object) -> None:
        raise TimeoutError(f"no answer within its timeout of {seconds:g} s")

    handler, timer = signal.signal(signal.SIGALRM, expire), signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, *timer)
        signal.signal(signal.SIGALRM, handler)
