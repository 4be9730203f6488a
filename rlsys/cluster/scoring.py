"""From generated groups to their rewards and measures."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from rlsys.cluster.calls import together
from rlsys.cluster.pool import Limit, Pool
from rlsys.config import Config
from rlsys.outcomes import Completion, ScoredGroup
from rlsys.rewards.function import total_rewards
from rlsys.trajectory import Prompt


@dataclass(frozen=True)
class Generated:
    prompt: Prompt
    seed: int
    ref: Any  # of the Group, without its pixels
    pixels: Any  # of those, so that reference and learner never fetch them
    completions: list[Completion]
    diagnostics: Mapping[str, Any]


class Scorer:
    def __init__(self, config: Config, pools: Mapping[str, Pool]) -> None:
        self._config, self._pools = config, pools

    async def score(self, groups: Sequence[Generated], *, measure: bool = False) -> list[ScoredGroup]:
        return await together(*(self._score_group(group, measure) for group in groups))

    async def _score_group(self, group: Generated, measure: bool) -> ScoredGroup:
        configs, skip = self._config.rewards, self._config.algorithm.skip_truncated
        scores = await together(*(self._reward(index, group) for index in range(len(configs))))
        rewards: list[float | None] = total_rewards(configs, scores) if configs else [None] * len(group.completions)
        trained = [None if skip and c.truncated else r for c, r in zip(group.completions, rewards, strict=True)]
        named = {str(config.name): own for config, own in zip(configs, scores, strict=True)}
        measures = {}
        if measure:
            what = f"the measures of prompt {group.prompt.id!r}"
            measures = await self._pools["reward"].call("measure", group.prompt, group.pixels, what=what)
        return ScoredGroup(
            group.prompt, group.ref, group.completions, named, rewards, trained, group.diagnostics, measures
        )

    async def _reward(self, index: int, group: Generated) -> list[float | None]:
        config = self._config.rewards[index]
        return await self._pools["reward"].call(
            *("score", index, group.prompt, group.ref, group.pixels, group.seed),
            what=f"the reward {config.name} on prompt {group.prompt.id!r}",
            limit=Limit(config.timeout, f"rewards[{index}].timeout"),
        )
