"""Writes the recipe's data files: `python -m rlsys.examples.agent.make_data`."""

import json
import random
from pathlib import Path

from rlsys.examples.quickstart.make_data import CITIES, NAMES

# No name, city or job of the held-out rows is trained on.
JOBS = {
    "train": "baker nurse teacher farmer lawyer painter driver singer dentist tailor waiter plumber",
    "eval": "doctor writer dancer butcher sailor chemist banker gardener",
}
ROWS = {"train": 240, "eval": 96}
QUESTIONS = {"city": "Where does {} live?", "job": "What is the job of {}?", "age": "How old is {}?"}


def data_file(split: str) -> str:
    """Returns the JSON lines of the split "train" or "eval". Each row draws its facts anew, so none can be learnt."""
    rng = random.Random(f"agent {split}")
    lines = []
    for index in range(ROWS[split]):
        people = {
            name: {
                "city": rng.choice(CITIES[split].split()),
                "job": rng.choice(JOBS[split].split()),
                "age": str(rng.randint(18, 79)),
            }
            for name in rng.sample(NAMES[split].split(), 3)
        }
        entry = "{} is a {job}, aged {age}, and lives in {city}."
        directory = [entry.format(name, **facts) for name, facts in people.items()]
        name = rng.choice(list(people))
        asked = list(QUESTIONS)[index % len(QUESTIONS)]
        row = {"prompt": QUESTIONS[asked].format(name), "directory": directory, "answer": people[name][asked]}
        lines.append(json.dumps(row) + "\n")
    return "".join(lines)


if __name__ == "__main__":
    for split in ROWS:
        Path(__file__).with_name(f"{split}.jsonl").write_text(data_file(split))
