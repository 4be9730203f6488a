"""The tasks of the package reasoning-gym as rows, and their own checkers as a reward."""

import json
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any

from rlsys.utils.imports import import_extra


def rows(task: str, seed: int, size: int = 1000, **settings: Any) -> Iterator[dict[str, Any]]:
    """Yields `size` rows of a `task`, with its own `settings`. `extra_info.index` leads `score` to the same item."""
    described = json.dumps({"name": task, "size": size, **settings})
    for index, item in enumerate(_task(described, seed)):
        # Some items hold objects that no row can, so the reward makes the item again.
        yield {
            "prompt": item["question"],
            "answer": item["answer"],
            "extra_info": {"task": task, "index": [described, seed, index]},
        }


def score(completions: Sequence[Any], extra_info: Sequence[dict[str, Any]]) -> list[float]:
    """Returns what the task's checker gives each reply: its text within the last `<answer>` tags, or else all of it."""
    described, seed, index = extra_info[0]["index"]
    task = _task(described, seed)
    item = task[index]
    texts = (reply if isinstance(reply, str) else reply[-1]["content"] for reply in completions)
    return [task.score_answer(text.rpartition("<answer>")[2].partition("</answer>")[0].strip(), item) for text in texts]


@lru_cache(maxsize=256)
def _task(described: str, seed: int) -> Any:
    return import_extra("reasoning_gym", "reasoning-gym").create_dataset(**json.loads(described), seed=seed)
