"""The recipe's partial credit."""

import re


def answer_share(completions: list[list[dict[str, str]]], answer: list[str]) -> list[float]:
    """The share of the reply that is the answer. With a flat credit, wordy replies would tie, and stay wordy."""
    replies = (completion[-1]["content"].strip() for completion in completions)
    return [
        len(wanted) / len(reply) if re.search(rf"\b{re.escape(wanted)}\b", reply) else 0.0
        for reply, wanted in zip(replies, answer, strict=True)
    ]
