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
from typing import TYPE_CHECKING, Any, TypeVar

import ray

from rlsys.cluster.network import listen_where_ray_does
from rlsys.cluster.remote import ActorHandle, fetch, fetch_all, remote_call
from rlsys.config.schema import Config
from rlsys.config.secrets import credentials_in_environment, hiding_secrets
from rlsys.errors import InputError
from rlsys.kinds import KINDS
from rlsys.rollout.proposers.params import SamplingParams, Turn
from rlsys.runs.checkpoints import damage_of
from rlsys.trajectory import (
    Advantages,
    Completion,
    Failure,
    Group,
    GroupRecord,
    Measures,
    Pixels,
    Prompt,
    Ref,
    ReferenceScores,
    Request,
    completions_of,
)
from rlsys.utils.functions import extend_import_path
from rlsys.utils.given_objects import receive_functions
from rlsys.utils.imports import importing
from rlsys.utils.redaction import redact_worker_output

if TYPE_CHECKING:
    from rlsys.learner.shares import Share
    from rlsys.learner.worker import LearnerWorker
    from rlsys.model.policy import Policy
    from rlsys.model.weights import Bucket, Delivered
    from rlsys.reference.worker import ReferenceWorker
    from rlsys.rewards.arguments import TrainerState
    from rlsys.rewards.conventions import Scores
    from rlsys.rewards.worker import RewardWorker
    from rlsys.rollout.agents.session import EpisodeId
    from rlsys.rollout.agents.worker import EnvironmentWorker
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
    failures: tuple[Failure, ...]
    notes: tuple[str, ...]
    receipt: str


@dataclass(frozen=True)
class Surroundings:
    """What a new actor's process takes over from the driver's."""

    search_path: list[str]  # so that a `module:function` which the driver could import is found here too
    kinds: dict[str, str]  # the driver's KINDS
    environment: dict[str, str]
    marker: Path | None  # a new file in the run folder, which the actor must see
    secrets: set[str]  # to be kept out of observations, and of errors, which Ray shows in the dashboard
    functions: dict[str, bytes]  # that the job was given as objects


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
    precision: str | None = None  # of a worker that runs the policy or the reference
    gpu_bytes: int = 0  # of a learner's GPU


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
        receive_functions(surroundings.functions)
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

    def heartbeat(self) -> int:
        """Shows that the actor is alive, and returns the number of episodes that it is playing."""
        return 0

    def sleep(self) -> None:
        """Leaves its GPU's memory to another role, until its next work."""
        if not self._asleep:
            self._worker.sleep()
            self._asleep = True

    def release_cache(self) -> None:
        """Leaves to another role only the GPU memory that it is not using."""
        from rlsys.utils.tensors import release_memory

        release_memory()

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
        started = _started(config, "rollout engine", getattr(worker.engine, "policy", None))
        return replace(started, notes=(f"The rollout engine is {worker.description}.", *started.notes))

    def load(self, version: int, buckets: Iterable[Delivered], is_base: bool) -> None:
        """Gives the engine a version of the weights, with which the requests in flight go on."""
        self._wake()
        self._worker.load(version, list(buckets), is_base=is_base)  # fetched first, so that a lost one changes nothing

    async def generate(
        self, requests: list[Request], params: SamplingParams
    ) -> tuple[list[GroupSummary], *tuple[Any, ...]]:
        """Returns the groups' summaries for the driver, then each group, then each one's pixels."""
        self._wake()
        with hiding_secrets():
            return _for_the_store(await self._worker.serve(requests, params))

    async def turn(self, request: Request, params: SamplingParams, turn: Turn) -> Group:
        """Returns one turn of an episode, for an environment actor."""
        self._wake()
        with hiding_secrets():
            return await self._worker.turn(request, params, turn)

    def forget(self, episode: EpisodeId) -> None:
        """Frees the cache of an episode that has ended."""
        self._worker.forget(episode)

    async def end_unit(self, unit: str) -> None:
        """Drops what the episodes of a work unit have left in the engine."""
        await self._worker.end_unit(unit)

    def decode(self, requests: list[Request], *groups: Group) -> tuple[None, *tuple[Pixels | None, ...]]:
        """Returns nothing for the driver, and then the pixels of each request's group."""
        self._wake()
        with hiding_secrets():
            return None, *map(self._worker.decode, requests, groups)


class EngineLost(Exception):
    """The rollout worker that an environment actor was calling is gone. The message is that of its `WorkerLost`."""


@dataclass(frozen=True)
class RemoteEngine:
    """The `TurnEngine` that is a rollout actor."""

    actor: ActorHandle[RolloutActor]

    async def turn(self, request: Request, params: SamplingParams, turn: Turn) -> Group:
        from rlsys.cluster.calls import WorkerLost, result
        from rlsys.cluster.roles import ROLLOUT  # which imports this module

        try:
            return await result(
                self.actor.send_unlisted(remote_call(RolloutActor.turn, request, params, turn)), ROLLOUT
            )
        except WorkerLost as lost:
            raise EngineLost(str(lost)) from None

    def forget(self, episode: EpisodeId) -> None:
        self.actor.send_unlisted(remote_call(RolloutActor.forget, episode))


class EnvironmentActor(Actor):
    """Plays episodes. Ray runs all its methods in one event loop, and users' code has threads of its own."""

    _worker: EnvironmentWorker

    def start(self, config: Config, isolated: bool) -> Started:
        """Loads the tokenizer, and the agent, the environment or the tools."""
        with importing():
            from rlsys.rollout.agents.worker import MOST_PROCESSES, EnvironmentWorker

        with hiding_secrets():
            self._worker = EnvironmentWorker(config, isolated=isolated)
        note = (
            f"{self._name} was lost twice in one step. It now gives each episode a process, up to {MOST_PROCESSES} at "
            "once, so that one which ends its process fails alone."
        )
        return Started((note,) if isolated else ())

    async def play(
        self, engine: RemoteEngine, unit: str, requests: list[Request], params: SamplingParams
    ) -> tuple[list[GroupSummary], *tuple[Any, ...]]:
        """Returns what `RolloutActor.generate` does, with whole episodes."""
        with hiding_secrets():
            return _for_the_store(await self._worker.play(engine, unit, requests, params))

    def heartbeat(self) -> int:
        return self._worker.episodes

    async def close(self) -> None:
        """Ends the episodes in play, and closes their environments."""
        await self._worker.close()


class ReferenceActor(Actor):
    """Scores groups with the frozen reference model."""

    _worker: ReferenceWorker

    def start(self, config: Config) -> Started:
        """Loads the reference model."""
        with importing():
            from rlsys.reference.worker import ReferenceWorker

        self._worker = ReferenceWorker(config)
        return _started(config.for_reference(), "reference", self._worker.policy)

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

    def measure(self, prompt: Prompt, group: Group, pixels: Pixels | None) -> Measures:
        """Returns the kind's measures of one group, which has these `pixels`."""
        self._wake()
        return self._worker.measure(prompt, replace(group, pixels=pixels))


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
            from rlsys.model.changes import ChangeTracker

        listen_where_ray_does()
        self._config = config
        self._tracker = ChangeTracker()
        cluster = config.cluster
        timeout = max(cluster.start_timeout, cluster.hang_timeout) + _TIMEOUT_MARGIN
        self._worker = LearnerWorker(config, Rendezvous(rendezvous, rank, cluster.learner.workers, timeout))
        started = _started(config.in_precision(self._worker.precision), "learner", self._worker.policy)
        gpu_bytes = torch.cuda.get_device_properties(0).total_memory if torch.cuda.is_available() else 0
        return replace(started, buckets=len(self._worker.buckets), gpu_bytes=gpu_bytes)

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

    def weights(self, with_changes: bool) -> Iterator[Any]:
        """Yields each of this rank's buckets and then its changes or None, which Ray stores as they come.

        Last it yields the bytes that an engine with the version before must fetch.
        """
        self._wake()
        size = 0
        for bucket in self._worker.weights():
            changes = self._tracker.changes(bucket) if with_changes else None
            size += sum(part.nbytes for part in (changes or bucket).values())
            yield from (bucket, changes)
        yield size

    def begin_saving(self, folder: Path, older: Iterable[tuple[int, int, Bucket]], moments: bool) -> dict[str, int]:
        self._wake()
        return self._worker.begin_saving(folder, older, moments=moments)

    def finish_saving(self) -> None:
        self._worker.finish_saving()

    def damage(self, folder: Path, files: Digests) -> str | None:
        """Reads these `files` of a checkpoint through, and returns what is wrong with the first that is damaged."""
        return next(filter(None, (damage_of(folder / name, written) for name, written in files.items())), None)

    def restore(self, folder: Path, counters: Mapping[str, int]) -> None:
        self._wake()
        self._worker.restore(folder, counters)

    def stored_weights(self, files: Sequence[Path]) -> Iterator[Any]:
        """Does as `weights` for the bucket in each file of a checkpoint, without changes and without counting."""
        from rlsys.learner.storage import read_bucket

        for file in files:
            yield from (read_bucket(file), None)
        yield 0

    def export(self, checkpoint: Path | None, destination: Path | None) -> None:
        """Writes a checkpoint, or else the starting model, as a model folder. Without a `destination` it idles."""
        from rlsys.learner.export import export_model

        if destination:
            export_model(self._config, checkpoint, destination, precision=self._config.run.export_precision)


def _for_the_store(groups: Sequence[Group]) -> tuple[list[GroupSummary], *tuple[Any, ...]]:
    summaries = [
        GroupSummary(
            completions_of(group), group.diagnostics, group.prefilled, group.failures, group.notes, group.receipt
        )
        for group in groups
    ]
    objects = [*(replace(group, pixels=None) for group in groups), *(group.pixels for group in groups)]
    return summaries, *objects


def _by_slot(refs: Mapping[int, Ref[T]]) -> dict[int, T]:
    return dict(zip(refs, fetch_all(refs.values()), strict=True))


def _started(config: Config, who: str, policy: Policy | None) -> Started:
    """Returns the report of a worker that has loaded a model. `policy` is None where vLLM runs it."""
    from rlsys.model.compiled_layers import compilation
    from rlsys.model.precision import has_native_bf16, resolve_precision

    precision = resolve_precision(config)
    notes = [f"The {who} computes in {precision}" + (f", {compilation(policy)}." if policy else ".")]
    if precision == "bf16" and not has_native_bf16():
        notes.append(
            "This hardware only emulates bf16, which is slow. A run keeps the precision that it began in, but a new "
            "one can go on from it, with run.from and model.precision=fp32."
        )
    if policy and policy.separate_because:
        notes.append(f"This model runs separate sequences, without shared prefixes: {policy.separate_because}.")
    return Started(tuple(notes), precision=precision)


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
