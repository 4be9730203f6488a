"""An agent that keeps its own account of the episodes that it has finished, to set beside a run's logs."""

import json
import random
import time
from collections import Counter
from pathlib import Path

from tests.programs import say


def agent(base_url, api_key, prompt, id, folder, longest):
    """Its reward is random, and so names the episode. While the file `hold` exists, none finishes."""
    reply = say(base_url, api_key, prompt)
    chance = random.SystemRandom()
    time.sleep(longest * chance.random() ** 4)
    say(base_url, api_key, prompt, reply, "g")
    while Path(folder, "hold").exists():
        time.sleep(0.05)
    reward = chance.random()
    with Path(folder, "ledger").open("a") as ledger:
        ledger.write(json.dumps([id, reward, time.time()]) + "\n")
    return reward


def finished(folder):
    """Each finished episode, as its prompt's id and its reward."""
    return Counter(end_times(folder).keys())


def end_times(folder):
    """By episode, when it finished."""
    entries = map(json.loads, Path(folder, "ledger").read_text().splitlines())
    return {(prompt_id, reward): when for prompt_id, reward, when in entries}


def logged(samples):
    """The same of rows of samples.jsonl."""
    return Counter((sample["prompt_id"], sample["reward"]) for sample in samples)
