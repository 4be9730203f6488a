"""Episodes and rewards that failed: telling the user, and ending a run that has too many."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

from rlsys.cluster.monitor import Monitor
from rlsys.config.schema import Config
from rlsys.errors import RunError
from rlsys.trajectory import Failure, GroupRecord, PromptId
from rlsys.utils.text import shown

_WHO = {"env.agent": "the agent", "env.fn": "the environment", "env.tools": "a tool"}


@dataclass(frozen=True)
class Tally:
    """The trajectories of some scored groups, and their failures. It keeps nothing in the object store."""

    attempted: int
    scored: Mapping[str, int]  # by a reward's name, the trajectories that it was asked about
    failures: Sequence[tuple[str | None, PromptId, Failure]]  # each after its reward's name, or None for an episode's

    @classmethod
    def of(cls, groups: Sequence[GroupRecord]) -> Self:
        """Returns the tally of these `groups`."""
        failures: list[tuple[str | None, PromptId, Failure]] = []
        scored = Counter[str]()
        for group in groups:
            scored.update(dict.fromkeys(group.scores, len(group.completions)))
            failures += [(None, group.prompt.id, failure) for failure in group.failures]
            for name, by_member in group.reward_failures.items():
                failures += [(name, group.prompt.id, failure) for failure in by_member.values()]
        return cls(sum(group.attempted for group in groups), scored, failures)


@dataclass(frozen=True)
class _Account:
    """The failures of the episodes or of one reward, out of a `total`, and the setting that limits their share."""

    who: str
    failures: list[tuple[PromptId, Failure]]
    total: int
    key: str
    most: float

    @property
    def is_over(self) -> bool:
        return bool(self.failures) and len(self.failures) / self.total > self.most


def has_too_many_failures(config: Config, tallies: Collection[Tally]) -> bool:
    """Returns whether `account_for_failures` would end the run."""
    return any(account.is_over for account in _accounts(config, tallies))


def account_for_failures(config: Config, monitor: Monitor, tallies: Collection[Tally], when: str) -> None:
    """Emits an event for each new cause of failure in the `tallies` of a step or an evaluation.

    Raises RunError, with the commonest cause and its traceback, past `env.max_failed` or a reward's `max_failed`.
    """
    for account in _accounts(config, tallies):
        failures = account.failures
        for kind, count in Counter(failure.kind for _, failure in failures).most_common():
            prompt_id, failure = next(pair for pair in failures if pair[1].kind == kind)
            cause = f"{account.who}, on prompt {shown(prompt_id)}, {failure.cause}"
            if account.is_over:
                raise RunError(
                    f"{len(failures)} of {account.total} failed in {when}, which is over {account.key} "
                    f"({account.most:g}). The commonest cause, with {count}: {cause}\n{failure.traceback}".rstrip()
                )
            monitor.emit_once(f"{account.who} {kind}", "failed", f"{cause}. Such trajectories are left out, and logged")


def _accounts(config: Config, tallies: Collection[Tally]) -> Iterator[_Account]:
    failures = [failure for tally in tallies for failure in tally.failures]

    def of(reward_name: str | None) -> list[tuple[PromptId, Failure]]:
        return [(prompt_id, failure) for name, prompt_id, failure in failures if name == reward_name]

    attempted = sum(tally.attempted for tally in tallies)
    yield _Account(_WHO.get(config.env.key, ""), of(None), attempted, "env.max_failed", config.env.max_failed)
    for index, reward in enumerate(config.rewards):
        name = str(reward.name)
        scored = sum(tally.scored.get(name, 0) for tally in tallies)
        yield _Account(f"the reward {name}", of(name), scored, f"rewards[{index}].max_failed", reward.max_failed)
