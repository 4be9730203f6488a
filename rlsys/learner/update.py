"""One rank's part in one update."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from rlsys.learner.algorithm import Algorithm
from rlsys.learner.engine import ZeroEngine
from rlsys.learner.lockstep import Schedule, common_order, fill_up
from rlsys.learner.module import LearnerModule, LossInputs
from rlsys.learner.shares import Example
from rlsys.model.head import Head
from rlsys.model.tree.packing import Direction, MicroBatch, PackedBatch
from rlsys.objectives import Objective, Statistics, StepTargets, gae, trajectory_means
from rlsys.reference.payload import PayloadTables
from rlsys.trajectory import Group, ReferenceScores
from rlsys.utils.tensors import to_tensor


class Update:
    """A rank's examples for one optimiser step, packed into micro-batches of at most `budget` tokens.

    Every rank must make the same calls in the same order, whatever its share holds.
    """

    def __init__(
        self,
        module: LearnerModule,
        engine: ZeroEngine,
        algorithm: Algorithm,
        examples: Sequence[Example],
        groups: Mapping[int, Group],
        references: Mapping[int, ReferenceScores] | None,
        budget: int,
    ) -> None:
        self._module = module
        self._engine = engine
        self._algorithm = algorithm
        self.examples = examples
        self._trajectories = [groups[example.slot].trajectories[example.member] for example in examples]
        self._packed = packed = module.policy.pack(self._trajectories, budget)
        self._budget = budget
        self._schedule = self._in_lockstep(packed)
        self._pass_tokens = sum(micro.tokens for micro in packed.micro_batches)
        self.computed_tokens = 0  # in all its forward passes so far, without fillers
        self._scored_before = False

        device = module.policy.device
        advantages = torch.tensor([example.advantage for example in examples], device=device)
        weights = torch.tensor([example.weight for example in examples], device=device)
        self._targets = {
            kind: StepTargets(advantages[table.owners], weights[table.owners], None, table.sampler_logprobs)
            for kind, table in packed.tables.items()
        }
        self._references = {
            kind: to_tensor(np.concatenate([references[example.slot][example.member][kind] for example in examples]))
            for kind, table in packed.tables.items()
            if references is not None and len(table)
        }

    @torch.no_grad()
    def score_reference(self) -> None:
        """Runs the reference on the examples, in a job whose learners have it."""
        assert self._module.reference
        packed = self._module.reference.pack(self._trajectories, self._budget)
        payloads = PayloadTables(packed, self._module.payloads)

        def record(micro: MicroBatch, kind: str, head: Head, hidden: Tensor, _: None) -> Tensor:
            payloads.add(micro, kind, head, hidden)
            return hidden.new_zeros(())

        self._forward_only(self._in_lockstep(packed), record, of_reference=True)
        self._references = payloads.by_kind

    def prepare(self, *, stale: bool, only_update: bool) -> None:
        """Fixes the old log-probabilities and values. Call it before any update on the batch.

        The old log-probabilities of a `stale` batch are the sampler's; otherwise they are the learner's own, and
        where this is the `only_update` on the batch, those come free with its training pass.
        """
        weighs_trajectories = self._algorithm.config.importance_level == "trajectory" and not stale
        if self._algorithm.has_critic or weighs_trajectories or not (stale or only_update):
            logprobs, values = self._score()
            if self._algorithm.has_critic:
                self._estimate_advantages(values)
            self._set_targets(old_logprobs=logprobs)
            self._scored_before = not stale
            if weighs_trajectories:
                self._set_targets(trajectory_gaps=self._trajectory_gaps(logprobs))
        if stale:
            sampler_logprobs = {kind: table.sampler_logprobs for kind, table in self._packed.tables.items()}
            self._set_targets(old_logprobs=sampler_logprobs)

    def accumulate(self, objective: Objective, *, off_policy: bool) -> Statistics:
        """Runs forward and backward over the micro-batches, and returns this rank's statistics.

        `off_policy` says whether the weights differ from those of the old policy.
        """
        if self._algorithm.config.ratio == "trajectory":
            self._set_targets(trajectory_log_ratios=self._trajectory_log_ratios(off_policy))
        statistics = Statistics()
        losses = {}
        for direction, micro in self._schedule:
            if direction is Direction.FORWARD:
                inputs = {kind: self._loss_inputs(kind, rows) for kind, rows in micro.rows.items()}
                losses[micro] = self._engine.forward(micro, partial(self._module.loss, objective, inputs, statistics))
            else:
                self._engine.backward(losses.pop(micro))
                micro.link.release()
        self.computed_tokens += self._pass_tokens
        return statistics

    def mean_advantages(self) -> list[float]:
        """Returns each example's mean advantage over its steps."""
        return self._trajectory_means({kind: targets.advantages for kind, targets in self._targets.items()}).tolist()

    def logprob_totals(self) -> tuple[float, int]:
        """Returns the sum of the steps' current log-probabilities, and the number of steps."""
        per_step = torch.cat([logprobs.mean(-1) for logprobs in self._score()[0].values()])
        return float(per_step.double().sum()), len(per_step)

    def _loss_inputs(self, kind: str, rows: Tensor) -> LossInputs:
        reference = self._references[kind][rows.cpu()].to(rows.device) if kind in self._references else None
        targets = self._targets[kind].select(rows)
        return LossInputs(self._packed.tables[kind].choices[rows], targets, reference, self._scored_before)

    @torch.no_grad()
    def _score(self) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """Returns the current log-probabilities and values of all steps, by kind."""
        tables = self._packed.tables
        logprobs = {kind: torch.zeros_like(table.sampler_logprobs) for kind, table in tables.items()}
        values = {kind: table.sampler_logprobs.new_zeros(len(table)) for kind, table in tables.items()}

        def record(micro: MicroBatch, kind: str, head: Head, hidden: Tensor, predicted: Tensor | None) -> Tensor:
            rows = micro.rows[kind]
            logprobs[kind][rows] = head.logprobs(hidden, tables[kind].choices[rows])
            if predicted is not None:
                values[kind][rows] = predicted
            return hidden.new_zeros(())

        self._forward_only(self._schedule, record)
        self.computed_tokens += self._pass_tokens
        return logprobs, values

    def _in_lockstep(self, packed: PackedBatch) -> Schedule:
        """Returns the passes of a packed batch, in an order that all ranks share."""
        schedule = packed.schedule()
        orders = self._engine.gather([direction for direction, _ in schedule])
        return fill_up(schedule, common_order(orders), packed.filler)

    def _forward_only(self, schedule: Schedule, record: Callable[..., Tensor], *, of_reference: bool = False) -> None:
        """Runs the forward passes. `record` takes a micro-batch, and then is the `work` of the module."""
        for direction, micro in schedule:
            if direction is Direction.FORWARD:
                self._engine.forward(micro, partial(record, micro), of_reference)
            else:
                micro.link.release()

    def _estimate_advantages(self, values: dict[str, Tensor]) -> None:
        tables = self._packed.tables
        options = self._algorithm.config.options_of("advantage")
        counts = [trajectory.count() for trajectory in self._trajectories]
        starts = torch.tensor([0, *counts], device=self._module.policy.device).cumsum(0)
        # GAE runs along a trajectory in time, through steps of every kind.
        indices = {kind: starts[table.owners] + table.places for kind, table in tables.items()}
        all_values = starts.new_zeros(sum(counts), dtype=torch.float32)
        for kind, index in indices.items():
            all_values[index] = values[kind]
        advantages = torch.zeros_like(all_values)
        by_trajectory = zip(self.examples, all_values.split(counts), advantages.split(counts), strict=True)
        for example, step_values, step_advantages in by_trajectory:
            rewards = torch.zeros_like(step_values, dtype=torch.float64)
            rewards[-1:] = example.reward
            estimates = gae(rewards, step_values, gamma=options["gamma"], gae_lambda=options["gae_lambda"])[0]
            step_advantages.copy_(estimates)
        self._set_targets(
            advantages={kind: advantages[index] for kind, index in indices.items()},
            returns={kind: (advantages + all_values)[index] for kind, index in indices.items()},
            old_values=values,
        )

    def _trajectory_log_ratios(self, off_policy: bool) -> dict[str, Tensor] | None:
        """Returns for each step its trajectory's log-ratio, or None on policy.

        A trajectory may span chunks and micro-batches, so this takes a separate forward pass.
        """
        if not off_policy:
            return None
        current, _ = self._score()
        gaps = {}
        for kind, targets in self._targets.items():
            assert targets.old_logprobs is not None
            gaps[kind] = (current[kind] - targets.old_logprobs).mean(-1)
        means = self._trajectory_means(gaps)
        return {kind: means[table.owners] for kind, table in self._packed.tables.items()}

    def _trajectory_gaps(self, logprobs: dict[str, Tensor]) -> dict[str, Tensor]:
        """Returns for each step its whole trajectory's log-probability under `logprobs`, minus the sampler's."""
        tables = self._packed.tables
        sums = torch.zeros(len(self.examples), device=self._module.policy.device)
        for kind, table in tables.items():
            sums.index_add_(0, table.owners, (logprobs[kind] - table.sampler_logprobs).sum(-1))
        return {kind: sums[table.owners] for kind, table in tables.items()}

    def _trajectory_means(self, per_step: dict[str, Tensor]) -> Tensor:
        owners = torch.cat([self._packed.tables[kind].owners for kind in per_step])
        return trajectory_means(torch.cat(list(per_step.values())), owners, len(self.examples))

    def _set_targets(self, **changes: dict[str, Tensor] | None) -> None:
        for kind, targets in self._targets.items():
            parts = {name: by_kind and by_kind[kind] for name, by_kind in changes.items()}
            self._targets[kind] = replace(targets, **parts)  # type: ignore[arg-type]
