"""From prompts to scored groups: rollout, then rewards and reference side by side."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from rlsys.cluster.actors import ReferenceActor
from rlsys.cluster.remote import fetched_on_arrival, remote_call, store
from rlsys.cluster.roles import REFERENCE, ROLLOUT
from rlsys.cluster.weight_sync import Published
from rlsys.cluster.work import Label
from rlsys.cluster.work_units import wave_size
from rlsys.cluster.workers import Workers
from rlsys.config.schema import Config
from rlsys.data.dataset import demonstration
from rlsys.data.order import PromptOrder
from rlsys.rollout.proposers.params import SamplingParams
from rlsys.runs.journal.folder import History, Journal
from rlsys.training.generation import Draw, generate
from rlsys.training.plan import Plan
from rlsys.training.retirement import Retirement
from rlsys.training.scoring import Scorer, with_pixels
from rlsys.trajectory import EXAMPLES, Batch, GroupRecord, Prompt, Ref, ReferenceScores, completions_of
from rlsys.utils.merging import Merger
from rlsys.utils.seeding import Stream, stream_seed
from rlsys.utils.timing import Stopwatch
from rlsys.utils.waiting import together


def demonstrate(config: Config, prompt: Prompt, version: int) -> GroupRecord:
    """Returns a group for supervised training, whose one trajectory is the prompt's target."""
    group = demonstration(prompt, config, version)
    return GroupRecord(prompt, store(group), completions_of(group), rewards=[None], trained=[0.0])


@dataclass(frozen=True)
class Collected:
    """All that a batch needs of one place."""

    place: int
    group: GroupRecord  # scored
    reference: Ref[ReferenceScores] | None
    replaced: Sequence[GroupRecord]  # that tied here before it
    unscored: GroupRecord | None  # which still refers to its pixels, if the report may show them


class Collector:
    """Makes a run's groups, by their *places* in the order of the data: batch x `data.prompts_per_step` + slot."""

    def __init__(self, plan: Plan, workers: Workers, journal: Journal) -> None:
        self._plan = plan
        self._config = config = plan.config
        self._workers = workers
        self._scorer = Scorer(plan, workers)
        self._order = PromptOrder.of(config, plan.source_sizes or len(plan.train), plan.parent)
        self.retirement = Retirement(config)
        self.params = SamplingParams.of(config, evaluation=False)
        # Any other batch follows from the seed, and costs nothing but time to make again.
        is_journalled = config.sync.streaming or (config.env.is_on and not config.algorithm.supervised)
        self._journal = journal if is_journalled else None
        self.history = journal.history(workers.monitor.emit) if is_journalled else History()
        self.watch = Stopwatch()  # its phase `busy` runs while any group is being made
        size = wave_size(config, config.rollout.group_size)
        self._reference_merger = Merger(self._call_reference, size, lambda: workers.pool(REFERENCE).size)

    async def collect(
        self, places: Sequence[int], weights: Published | None, watch: Stopwatch, may_show: Callable[[int], bool]
    ) -> list[Collected]:
        """Returns a scored group for each of the `places`, which are of one batch. One that ties may be replaced.

        Without `weights`, it uses the newest that the engines have. `may_show` says of a place whether the report may
        want its pixels.
        """
        with self.watch.phase("busy"):
            generated = await self._generate(places, 0, weights, watch)
            settled: dict[int, GroupRecord] = {}
            replaced: dict[int, list[GroupRecord]] = {place: [] for place in places}
            waiting = list(places)
            for attempt in range(1, self._config.rollout.tie_retries + 1):
                for place, group in (await self._score({place: generated[place] for place in waiting}, watch)).items():
                    if group.tied:
                        replaced[place].append(group)
                    else:
                        settled[place] = group
                waiting = [place for place in places if place not in settled]
                if not waiting:
                    break
                generated |= await self._generate(waiting, attempt, weights, watch)
            results: list[Any] = await together(
                self._score({place: generated[place] for place in waiting}, watch),
                self._reference_scores([generated[place] for place in places], watch),
            )
        scored, references = results
        settled |= scored
        return [
            Collected(place, settled[place], reference, replaced[place], generated[place] if may_show(place) else None)
            for place, reference in zip(places, references or [None] * len(places), strict=True)
        ]

    async def batch(
        self, number: int, collected: Sequence[Collected], version: int, seconds: dict[str, float]
    ) -> Batch:
        """Returns the `collected` groups as the batch of that `number`, once the journal says that it took them."""
        places = [part.place for part in collected]
        if self._journal and number not in self.history.batches:
            await self._journal.add_batch(number, places)
        groups = [part.group for part in collected]
        for slot, part in enumerate(collected[:EXAMPLES]):
            if part.unscored and self._config.run.shows_examples(number + 1):
                groups[slot] = await with_pixels(part.group, part.unscored)
        references = [part.reference for part in collected if part.reference]
        return Batch(
            version, groups, references or None, seconds, [tied for part in collected for tied in part.replaced]
        )

    async def demonstrate(self, batch: int) -> Batch:
        """Returns batch number `batch` of supervised training."""
        watch = Stopwatch()
        size = self._config.data.prompts_per_step
        groups = [demonstrate(self._config, self.prompt(batch * size + slot), batch) for slot in range(size)]
        references = await self._reference_scores(groups, watch)
        return Batch(batch, groups, references or None, watch.seconds)

    def prompt(self, place: int, attempt: int = 0) -> Prompt:
        """Returns the prompt at a place, or the one that replaces it in a later `attempt`."""
        row = self._order.index(*divmod(place, self._config.data.prompts_per_step), attempt)
        row = self.retirement.active_row(row, self._order.source_rows(row), place, attempt)
        return replace(self._plan.train[row], row=row)

    async def _generate(
        self, places: Sequence[int], attempt: int, weights: Published | None, watch: Stopwatch
    ) -> dict[int, GroupRecord]:
        draws = []
        for place in places:
            batch, slot = divmod(place, self._config.data.prompts_per_step)
            seed = stream_seed(self._config.run.seed, Stream.SAMPLING, batch, slot, attempt)
            prompt = self.prompt(place, attempt)
            # With other rewards after a resume, other prompts may be retired, and a place may get another.
            row = prompt.row if self._config.data.retire_after else None
            draws.append(Draw(prompt, seed, self._journal.group_file(place, attempt, row) if self._journal else None))
        with watch.phase("rollout"):
            groups = await generate(self._config, self._workers, draws, weights, self.params)
        return dict(zip(places, groups, strict=True))

    async def _reference_scores(self, groups: Sequence[GroupRecord], watch: Stopwatch) -> list[Ref[ReferenceScores]]:
        if not self._workers.has(REFERENCE):
            return []
        if self._config.sync.streaming:  # where groups come one by one
            with watch.phase("reference"):
                return await together(*map(self._reference_merger.result, groups))
        pool = self._workers.pool(REFERENCE)
        # Where there are more reference workers than rollout workers, a unit is cut again to keep them all busy.
        rollout_workers = self._workers.pool(ROLLOUT).size if self._workers.has(ROLLOUT) else 1
        size = math.ceil(len(groups) / math.ceil(pool.size / rollout_workers))
        size = min(size, wave_size(self._config, groups[0].attempted))
        calls = (self._call_reference(groups[start : start + size]) for start in range(0, len(groups), size))
        with watch.phase("reference"):
            return [ref for refs in await together(*calls) for ref in refs]

    async def _call_reference(self, groups: Sequence[GroupRecord]) -> list[Ref[ReferenceScores]]:
        call = remote_call(ReferenceActor.score, *(fetched_on_arrival(group.ref) for group in groups))
        label = Label("scoring", [group.prompt.id for group in groups])
        _, refs = await self._workers.pool(REFERENCE).produce(call, len(groups), label)
        return refs

    async def _score(self, groups: dict[int, GroupRecord], watch: Stopwatch) -> dict[int, GroupRecord]:
        """Takes and gives groups by place. One that the journal has rewards for is not scored again."""
        scored = {place: known for place, group in groups.items() if (known := self.history.scored(group))}
        new = {place: group for place, group in groups.items() if place not in scored}
        batch = min(groups, default=0) // self._config.data.prompts_per_step
        with watch.phase("reward"):
            scored |= zip(new, await self._scorer.score(list(new.values()), batch), strict=True)
        if self._journal:
            for place in new:
                self._journal.add_scores(place, scored[place])
        return scored
