"""An agent that answers a question about a person, for which it has to search a directory."""

import re
from typing import Any

from openai import OpenAI

# The model's chat template has no tool calls, so one example shows it how to write a search.
EXAMPLE = [
    {"role": "system", "content": "Search the directory, and then answer in one word."},
    {"role": "user", "content": "How old is Zoe?"},
    {"role": "assistant", "content": "search(Zoe)"},
    {"role": "user", "content": "Zoe is a pilot, aged 52, and lives in Quito."},
    {"role": "assistant", "content": "52"},
]


def run(
    base_url: str, api_key: str, model: str, prompt: str, directory: list[str], answer: str, withhold: bool = False
) -> float:
    """Returns 1 for the right answer after at most two searches. With `withhold`, a search finds nothing."""
    client = OpenAI(base_url=base_url, api_key=api_key)
    messages: list[Any] = [*EXAMPLE, {"role": "user", "content": prompt}]
    for _ in range(3):
        reply = client.chat.completions.create(model=model, messages=messages).choices[0].message.content or ""
        search = re.fullmatch(r"search\((\w+)\)", reply)
        if not search:
            return float(reply == answer)
        found = [entry for entry in directory if entry.startswith(f"{search[1]} ") and not withhold]
        messages += [{"role": "assistant", "content": reply}, {"role": "user", "content": " ".join(found) or "None."}]
    return 0.0
