"""The rows of the logs of samples, examples and searches."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from rlsys.reporting.pictures import strip
from rlsys.trajectory import Advantages, Batch, Conversation, Failure, GroupRecord
from rlsys.utils.redaction import redact

if TYPE_CHECKING:
    from rlsys.kinds.base import Kind

_MOST_SHOWN = 16  # trajectories of a group, in the report


def search_rows(batch: Batch, step: int) -> Iterator[dict[str, Any]]:
    """Yields a row of searches.jsonl for each group that came from a search."""
    searched = (group for group in batch.groups if "search_scores" in group.diagnostics)
    return ({"step": step, "prompt_id": group.prompt.id, **group.diagnostics} for group in searched)


def sample_rows(batch: Batch, step: int, advantages: Advantages) -> Iterator[dict[str, Any]]:
    """Yields a row of samples.jsonl for each failure, and then for each trained trajectory."""
    for row in _failure_rows([*batch.groups, *batch.replaced], step):
        yield row | {"advantage": None, "version": batch.version, "trained_tokens": 0}
    last_slot = None
    for (slot, member), advantage in sorted(advantages.items()):
        group = batch.groups[slot]
        reward = group.trained[member] if group.scores else None  # the one that the advantage is of
        completion = group.completions[member]
        versions = completion.steps_by_version
        oldest = min(versions, default=batch.version)
        trained: dict[str, Any] = {"advantage": advantage, "version": oldest, "trained_tokens": completion.length}
        if len(versions) > 1:
            trained["tokens_by_version"] = sorted(versions.items())
        yield (
            _place(step, slot, group, is_first=slot != last_slot)
            | _sample(group, member)
            | {"reward": reward}
            | trained
        )
        last_slot = slot


def eval_sample_rows(groups: Sequence[GroupRecord], step: int) -> Iterator[dict[str, Any]]:
    """Yields a row of eval_samples.jsonl for each failure, and then for each evaluated trajectory."""
    yield from _failure_rows(groups, step)
    for slot, group in enumerate(groups):
        members = [member for member in range(len(group.completions)) if member not in group.failed_members]
        for member in members:
            yield _place(step, slot, group, is_first=member == members[0]) | _sample(group, member)


def example_row(kind: "Kind", step: int, group: GroupRecord) -> dict[str, Any]:
    """Returns a row of examples.jsonl: a group, with all that the report shows of it."""
    trajectories: list[dict[str, Any]] = [
        {
            "completion": _shortened(completion.text),
            "truncated": completion.truncated,
            "reward": group.rewards[member],
            "scores": {name: scores[member] for name, scores in group.scores.items()},
            "picture": None if group.pixels is None else strip(group.pixels[member]),
            "segments": _shortened_conversation(completion.conversation),
            "failure": _reward_failure(group, member),
        }
        for member, completion in enumerate(group.completions[:_MOST_SHOWN])
    ]
    trajectories += [
        {"completion": "", "reward": None, "scores": {}}
        | {"segments": _shortened_conversation(failure.conversation), "failure": _described(failure, "the episode")}
        for failure in group.failures[:_MOST_SHOWN]
    ]
    return {
        "step": step,
        "prompt_id": group.prompt.id,
        "prompt": _shortened(group.prompt.text),
        "pictures": kind.prompt_pictures(group.prompt),
        "video": not kind.writes_text,
        "trajectories": trajectories,
    }


def _shortened(text: str) -> str:
    return text if len(text) <= 8000 else f"{text[:4000]}\n…\n{text[-4000:]}"


def _shortened_conversation(conversation: Conversation) -> Conversation:
    return [
        segment
        | {"messages": [message | {"content": _shortened(message["content"])} for message in segment["messages"]]}
        for segment in conversation
    ]


def _failure_rows(groups: Sequence[GroupRecord], step: int) -> Iterator[dict[str, Any]]:
    for slot, group in enumerate(groups):
        place = _place(step, slot, group, is_first=True)
        for failure in group.failures:
            row = place | {"completion": "", "truncated": False, "reward": None}
            yield row | {"segments": failure.conversation, "failure": _described(failure, "the episode")}
        for member in sorted(group.failed_members):
            yield place | _sample(group, member) | {"failure": _reward_failure(group, member)}


def _reward_failure(group: GroupRecord, member: int) -> dict[str, str] | None:
    failed = ((name, failures[member]) for name, failures in group.reward_failures.items() if member in failures)
    return next((_described(failure, f"the reward {name}") for name, failure in failed), None)


def _described(failure: Failure, who: str) -> dict[str, str]:
    return {"cause": f"{who} {failure.cause}", "traceback": failure.traceback}


def _place(step: int, slot: int, group: GroupRecord, *, is_first: bool) -> dict[str, Any]:
    """Returns what a row says of its group. Only the first has the prompt's text."""
    prompt = group.prompt
    place = {"step": step, "group": slot, "prompt_id": prompt.id, "source": prompt.source, "row": prompt.row}
    return place | {"prompt": _shortened(prompt.text) if is_first else None}


def _sample(group: GroupRecord, member: int) -> dict[str, Any]:
    completion = group.completions[member]
    # Ids would spell a secret that the text no longer does.
    may_show_ids = completion.ids is not None and redact(completion.text) == completion.text
    return {
        "completion": completion.text,
        "truncated": completion.truncated,
        "reward": group.rewards[member],
        "scores": {name: scores[member] for name, scores in group.scores.items()},
        "completion_ids": np.asarray(completion.ids).tolist() if may_show_ids else None,
        **({"segments": completion.conversation} if completion.conversation else {}),
        **{name: column[member] for name, column in group.extras.items()},
    }
