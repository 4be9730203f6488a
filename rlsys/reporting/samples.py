"""`rlsys samples`: a run's logged groups, filtered, for a person to read."""

import json
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby
from operator import itemgetter
from typing import Any

from rlsys.errors import InputError
from rlsys.reporting.terminal import Terminal, number
from rlsys.runs.folder import RunFolder
from rlsys.runs.logs import EVAL_SAMPLES, SAMPLES
from rlsys.trajectory import TIE

LoggedGroup = list[dict[str, Any]]  # its rows


@dataclass(frozen=True)
class Selection:
    """Which groups are wanted. A group is taken whole if one of its trajectories meets all that is asked of one."""

    held_out: bool = False
    step: int | None = None
    source: str | None = None
    prompt_id: str | None = None
    tied: bool | None = None
    text: str | None = None  # in the prompt or a completion, in any letter case
    at_least: float | None = None  # of the reward
    at_most: float | None = None
    failed: bool = False
    truncated: bool = False

    def takes(self, group: LoggedGroup) -> bool:
        first = group[0]
        rewards = {row["reward"] for row in group} - {None}
        return (
            self.source in (None, first.get("source"))
            and self.prompt_id in (None, str(first["prompt_id"]))
            and self.tied in (None, max(rewards, default=0) - min(rewards, default=0) <= TIE)
            and any(self._meets(row, prompt_of(group)) for row in group)
        )

    def _meets(self, row: dict[str, Any], prompt: str) -> bool:
        reward = row["reward"]
        return (
            (self.text or "").casefold() in f"{prompt}\n{row['completion']}".casefold()
            and (self.at_least is None or (reward is not None and reward >= self.at_least))
            and (self.at_most is None or (reward is not None and reward <= self.at_most))
            and (not self.failed or "failure" in row)
            and (not self.truncated or row["truncated"])
        )


def logged_groups(folder: RunFolder, selection: Selection) -> Iterator[LoggedGroup]:
    """Yields the groups of a run that the `selection` takes, oldest first.

    Raises InputError for a step or a source of which the run has no samples.
    """
    steps = []
    sources = set()
    for step, rows in groupby(folder.logs.rows(EVAL_SAMPLES if selection.held_out else SAMPLES), itemgetter("step")):
        steps.append(step)
        groups: dict[Any, LoggedGroup] = {}
        for row in rows:
            sources.add(row.get("source"))
            groups.setdefault(row.get("group", row["prompt_id"]), []).append(row)  # release 0.1 has no `group`
        if selection.step in (None, step):
            yield from filter(selection.takes, groups.values())
    missing = f"{folder.path} has no {'held-out samples' if selection.held_out else 'samples'}"
    if not steps:
        raise InputError(missing)
    if selection.step not in (None, *steps):
        raise InputError(f"{missing} of step {selection.step}; it has some from step {steps[0]} to {steps[-1]}")
    if selection.source not in (None, *sources):
        names = ", ".join(sorted(filter(None, sources)))
        known = f"its sources are {names}" if names else "its data is no mixture"
        raise InputError(f"{missing} of the source {selection.source!r}; {known}")


def prompt_of(group: LoggedGroup) -> str:
    """Returns the text of a group's prompt, which is empty if it was not logged."""
    return next((row["prompt"] for row in group if row.get("prompt")), "")


def show_samples(folder: RunFolder, selection: Selection, most: int, *, as_json: bool) -> None:
    """Prints the newest `most` groups that the `selection` takes, or with 0 all of them."""
    terminal = Terminal()
    counted = deque(enumerate(logged_groups(folder, selection), 1), maxlen=most or None)
    for _, group in counted:
        for line in map(json.dumps, group) if as_json else _lines(group):
            terminal.say(line)
    if not as_json:
        total = counted[-1][0] if counted else 0
        terminal.say(f"{len(counted):,} of {total:,} matching groups" + " (--last shows more)" * (len(counted) < total))


def _lines(group: LoggedGroup) -> Iterator[str]:
    first = group[0]
    yield f"step {first['step']}, prompt {first['prompt_id']}" + (
        f" of {first['source']}" if first.get("source") else ""
    )
    yield from (f"  > {line}" for line in prompt_of(group).splitlines())
    for row in group:
        scores = row.get("scores") or {}
        facts = [f"reward {number(row['reward'])}"]
        facts += [f"{name} {number(score)}" for name, score in scores.items() if len(scores) > 1]
        facts += [f"advantage {row['advantage']:+.3g}"] if row.get("advantage") is not None else []
        facts += ["truncated"] * row["truncated"] + ([f"failed: {row['failure']['cause']}"] if "failure" in row else [])
        yield "  " + ", ".join(facts)
        yield from (f"    | {line}" for line in row["completion"].split("\n"))
    yield ""
