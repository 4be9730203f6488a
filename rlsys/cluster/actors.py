"""The actors: thin shells that fetch object references and call a plain worker.

Each imports its worker when it starts, so that a new process loads only the libraries of its own role.
"""

from __future__ import annotations

import os
import socket
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar, cast

import ray

from rlsys.cluster.remote import fetch, fetch_all
from rlsys.config.schema import Config
from rlsys.config.secrets import credentials_in_environment, hiding_secrets
from rlsys.errors import InputError
from rlsys.kinds import KINDS
from rlsys.trajectory import (
    Advantages,
    Completion,
    Group,
    GroupRecord,
    Pixels,
    Prompt,
    Ref,
    ReferenceScores,
    Request,
    completions_of,
)
from rlsys.utils.functions import extend_import_path
from rlsys.utils.imports import importing
from rlsys.utils.redaction import redact_worker_output

if TYPE_CHECKING:
    from rlsys.learner.shares import Share
    from rlsys.learner.worker import LearnerWorker
    from rlsys.model.policy import Policy
    from rlsys.model.weights import Bucket
    from rlsys.reference.worker import ReferenceWorker
    from rlsys.rewards.arguments import TrainerState
    from rlsys.rewards.conventions import Scores
    from rlsys.rewards.worker import RewardWorker
    from rlsys.rollout.worker import RolloutWorker
    from rlsys.utils.files import Digests

A = TypeVar("A", bound="Actor")
T = TypeVar("T")

# Seconds that ranks wait for each other beyond the driver's limits. The driver must notice first: it names the
# setting, and restarts the ranks.
_TIMEOUT_MARGIN = 60.0


@dataclass(frozen=True)
class GroupSummary:
    """What the driver hears of a group, which itself stays in the object store."""

    completions: list[Completion]
    diagnostics: Mapping[str, Any]
    prefilled: int


@dataclass(frozen=True)
class Surroundings:
    """What a new actor's process takes over from the driver's."""

    search_path: list[str]  # so that a `module:function` which the driver could import is found here too
    kinds: dict[str, str]  # the driver's KINDS
    environment: dict[str, str]
    marker: Path | None  # a new file in the run folder, which the actor must see
    secrets: set[str]  # to be kept out of observations, and of errors, which Ray shows in the dashboard


@dataclass(frozen=True)
class Site:
    """Where Ray has put an actor."""

    node: str
    gpus: str  # as in CUDA_VISIBLE_DEVICES


@dataclass(frozen=True)
class Started:
    """What an actor reports once it has loaded its worker."""

    notes: tuple[str, ...] = ()  # for the user
    buckets: int = 0  # in a version of the weights


class Actor:
    """What the actors of all roles can do. Each role adds a `start`, which makes the worker."""

    _worker: Any

    def __init__(self, name: str) -> None:
        self._name = name
        self._asleep = False

    def __repr__(self) -> str:
        """Ray shows this in the dashboard, and before each line that the actor prints."""
        return self._name

    def enter(self, surroundings: Surroundings) -> Site:
        """Sets up the process, and returns where it runs. Raises InputError if it does not see the run folder."""
        if (marker := surroundings.marker) and not marker.exists():
            raise InputError(
                f"run.dir: {self._name}, on {socket.gethostname()}, does not see the driver's {marker.parent}; "
                "put the run folder on storage that all nodes share"
            )
        extend_import_path(*surroundings.search_path)
        KINDS.update(surroundings.kinds)
        os.environ.update(surroundings.environment)
        redact_worker_output(surroundings.secrets | credentials_in_environment())
        return Site(ray.get_runtime_context().get_node_id(), os.environ.get("CUDA_VISIBLE_DEVICES", ""))

    def require_gpu(self, role: str) -> None:
        """Raises InputError if torch cannot use this actor's GPUs."""
        require_gpu(role)

    def use_threads(self, threads: int) -> None:
        """Sets the number of torch's threads, if this actor has loaded torch."""
        if torch := sys.modules.get("torch"):
            torch.set_num_threads(threads)

    def sleep(self) -> None:
        """Leaves its GPU's memory to another role, until its next work."""
        if not self._asleep:
            self._worker.sleep()
            self._asleep = True

    def _wake(self) -> None:
        if self._asleep:
            self._worker.wake()
            self._asleep = False


class RolloutActor(Actor):
    """Generates groups. Ray runs all its methods in one event loop, so its calls share the engine."""

    _worker: RolloutWorker

    def start(self, config: Config, checkpoint: Path | None, gpu_share: float, colocated: bool) -> Started:
        """Loads the engine, with the weights of `checkpoint` if there is one."""
        with importing():
            from rlsys.learner.storage import policy_buckets
            from rlsys.rollout.engines.engine import GpuShare
            from rlsys.rollout.worker import RolloutWorker

        with hiding_secrets():
            worker = self._worker = RolloutWorker(config, GpuShare(gpu_share, colocated))
        if checkpoint is not None:
            worker.load(0, policy_buckets(checkpoint))
        policy_notes = _policy_notes(getattr(worker.engine, "policy", None))
        return Started((f"The rollout engine is {worker.description}.", *policy_notes))

    def load(self, version: int, buckets: Iterable[Bucket]) -> None:
        """Gives the engine a version of the weights. No other call may be in flight."""
        self._wake()
        self._worker.load(version, buckets)

    async def generate(self, requests: list[Request], evaluation: bool) -> tuple[list[GroupSummary], *tuple[Any, ...]]:
        """Returns the groups' summaries for the driver, then each group, then each one's pixels."""
        self._wake()
        with hiding_secrets():
            groups = await self._worker.serve(requests, evaluation=evaluation)
        summaries = [GroupSummary(completions_of(group), group.diagnostics, group.prefilled) for group in groups]
        objects = [*(replace(group, pixels=None) for group in groups), *(group.pixels for group in groups)]
        return summaries, *objects


class ReferenceActor(Actor):
    """Scores groups with the frozen reference model."""

    _worker: ReferenceWorker

    def start(self, config: Config) -> Started:
        """Loads the reference model."""
        with importing():
            from rlsys.reference.worker import ReferenceWorker

        self._worker = ReferenceWorker(config)
        return Started()

    def frozen_heads(self) -> tuple[None, dict[str, dict[str, Any]]]:
        """Returns nothing for the driver, and then the heads that the learners need."""
        self._wake()
        return None, self._worker.frozen_heads()

    def score(self, *groups: Group) -> tuple[None, *tuple[ReferenceScores, ...]]:
        """Returns nothing for the driver, and then each group's scores."""
        self._wake()
        return None, *self._worker.score(groups)


class RewardActor(Actor):
    """Runs reward functions or reward models, and a kind's measures."""

    _worker: RewardWorker

    def start(self, config: Config, context: Any, role: str) -> Started:
        """Loads the rewards that belong to `role`."""
        from rlsys.rewards.worker import RewardWorker

        with hiding_secrets():
            self._worker = RewardWorker(config, context, role)
        return Started()

    def score(self, index: int, records: Sequence[GroupRecord], state: TrainerState, at_once: bool) -> list[Scores]:
        """Returns each group's scores from reward `index`, which gets the groups `at_once` or one by one."""
        groups = []
        for record in records:
            pixels = fetch(record.pixels_ref) if record.pixels_ref else None
            groups.append((record.prompt, replace(fetch(record.ref), pixels=pixels)))
        with hiding_secrets():
            self._wake()
            if at_once:
                return self._worker.score(index, groups, records[0].seed, state)
            # Each with its own seed, so that no reward depends on how the groups were sent.
            return [
                scores
                for group, record in zip(groups, records, strict=True)
                for scores in self._worker.score(index, [group], record.seed, state)
            ]

    def measure(self, prompt: Prompt, pixels: Pixels | None) -> dict[str, float]:
        """Returns the kind's measures of one group's pixels, by name."""
        self._wake()
        return self._worker.measure(prompt, cast(Pixels, pixels))


class LearnerActor(Actor):
    """One DeepSpeed rank. `LearnerWorker` documents the methods that this one only passes on."""

    _worker: LearnerWorker

    def start(self, config: Config, rendezvous: str, rank: int) -> Started:
        """Loads the policy, and joins the other ranks through the file `rendezvous`."""
        import torch

        # DeepSpeed looks at the machine, and would pick a GPU that this rank was not given.
        os.environ.setdefault("DS_ACCELERATOR", "cuda" if torch.cuda.is_available() else "cpu")
        with importing():
            from rlsys.learner.engine import Rendezvous
            from rlsys.learner.worker import LearnerWorker

        self._config = config
        cluster = config.cluster
        timeout = max(cluster.start_timeout, cluster.hang_timeout) + _TIMEOUT_MARGIN
        self._worker = LearnerWorker(config, Rendezvous(rendezvous, rank, cluster.learner.workers, timeout))
        return Started(_policy_notes(self._worker.policy), len(self._worker.buckets))

    def set_reference_heads(self, heads: dict[str, dict[str, Any]]) -> None:
        """Takes what `ReferenceActor.frozen_heads` returned."""
        self._wake()
        self._worker.module.set_reference_heads(heads)

    def train(
        self, share: Share, groups: Mapping[int, Ref[Group]], references: Mapping[int, Ref[ReferenceScores]] | None
    ) -> tuple[dict[str, float], Advantages]:
        with hiding_secrets():
            self._wake()
            return self._worker.train(share, _by_slot(groups), None if references is None else _by_slot(references))

    def loss(self, share: Share, groups: Mapping[int, Ref[Group]]) -> float:
        self._wake()
        return self._worker.loss(share, _by_slot(groups))

    def weights(self) -> Iterator[Bucket | None]:
        """Yields this rank's buckets, which Ray stores as they come, and then None to say that all are there."""
        self._wake()
        yield from self._worker.weights()
        yield None

    def save(self, folder: Path, older: Iterable[tuple[int, int, Bucket]]) -> tuple[dict[str, int], Digests]:
        self._wake()
        return self._worker.save(folder, older)

    def save_weights(self, folder: Path) -> None:
        """Writes this rank's files of the float32 weights, without the optimiser's state."""
        self._wake()
        self._worker.save(folder, (), moments=False)

    def restore(self, folder: Path, counters: Mapping[str, int]) -> None:
        self._wake()
        self._worker.restore(folder, counters)

    def stored_weights(self, files: Sequence[Path]) -> Iterator[Bucket | None]:
        """Yields the bucket in each file of a checkpoint, and then None, as `weights` does."""
        from rlsys.learner.storage import read_bucket

        yield from map(read_bucket, files)
        yield None

    def export(self, checkpoint: Path | None, destination: Path | None) -> None:
        """Writes a checkpoint, or else the starting model, as a model folder. Without a `destination` it idles."""
        from rlsys.learner.storage import export_model

        if destination:
            export_model(self._config, checkpoint, destination)


def _by_slot(refs: Mapping[int, Ref[T]]) -> dict[int, T]:
    return dict(zip(refs, fetch_all(refs.values()), strict=True))


def _policy_notes(policy: Policy | None) -> tuple[str, ...]:
    if policy is None or not policy.separate_because:
        return ()
    return (f"This model runs separate sequences, without shared prefixes: {policy.separate_because}.",)


def require_gpu(role: str) -> None:
    """Raises InputError, with torch's reason, if torch cannot use the GPUs of `role`, which this process must see.

    Left alone, torch would warn and run the job on the CPU.
    """
    import torch

    if torch.cuda.is_available():
        return
    reason = "it finds no device"
    try:
        torch.cuda.init()  # raises the cause, such as the driver's version
    except (RuntimeError, AssertionError) as error:
        reason = " ".join(str(error).split()).rstrip(".")
    raise InputError(
        f"cluster.{role}.gpus: the job is given GPUs on {socket.gethostname()} that torch {torch.__version__} cannot "
        f"use: {reason}. Update the GPU driver, or install a CUDA build of torch that this driver supports; `rlsys "
        "doctor` checks both. To train on CPUs, set `gpus: 0` for each role under `cluster`"
    )
