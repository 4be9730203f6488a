"""The actors: thin shells that fetch object references and call a plain worker.

Each imports its worker when it starts, so that a process loads only the libraries of its own role.
"""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import ray

from rlsys.config import Config
from rlsys.errors import InputError
from rlsys.functions import search_also
from rlsys.outcomes import completions_of
from rlsys.trajectory import Group, Pixels, Prompt, Request


@dataclass(frozen=True)
class Published:
    """One version of the weights, as references to its buckets."""

    version: int
    buckets: tuple[ray.ObjectRef, ...]


class _Fetched(Sequence[Any]):
    """Fetches each object when it is first asked for, so that a rank never pulls another's share."""

    def __init__(self, refs: Sequence[ray.ObjectRef]) -> None:
        self._refs = refs
        self._objects: dict[int, Any] = {}

    def __len__(self) -> int:
        return len(self._refs)

    def __getitem__(self, index: Any) -> Any:
        if index not in self._objects:
            self._objects[index] = ray.get(self._refs[index])
        return self._objects[index]


def _one_by_one(refs: Sequence[ray.ObjectRef]) -> Iterator[Any]:
    return (ray.get(ref) for ref in refs)


class RolloutActor:
    def start(self, config: Config, checkpoint: Path | None, search_path: list[str]) -> str | None:
        """Returns why the model runs separate sequences, if it does."""
        from rlsys.learner.storage import policy_buckets
        from rlsys.rollout.worker import RolloutWorker

        search_also(*search_path)
        self._worker = RolloutWorker(config)
        if checkpoint is not None:
            self._worker.load(0, policy_buckets(checkpoint))
        self._loaded: int | None = None
        return self._worker.policy.separate_because

    def generate(self, requests: list[Request], weights: Published | None, evaluation: bool) -> tuple[Any, ...]:
        """Returns a summary of all groups, and then for each two objects of their own: the group, and its pixels."""
        if weights is not None and weights.version != self._loaded:
            self._worker.load(weights.version, _one_by_one(weights.buckets))
            self._loaded = weights.version
        groups = self._worker.generate(requests, evaluation=evaluation)
        objects = (part for group in groups for part in (replace(group, pixels=None), group.pixels))
        return [(completions_of(group), group.diagnostics) for group in groups], *objects


class ReferenceActor:
    def start(self, config: Config) -> None:
        from rlsys.reference import ReferenceWorker

        self._worker = ReferenceWorker(config)

    def frozen_heads(self) -> dict[str, dict[str, Any]]:
        return self._worker.frozen_heads()

    def score(self, *groups: Group) -> tuple[Any, ...]:
        """Returns nothing for the driver, and then each group's scores as an object of its own."""
        return None, *self._worker.score(groups)


class RewardActor:
    def start(self, config: Config, search_path: list[str], background: np.ndarray | None) -> None:
        from rlsys.rewards.worker import RewardWorker

        # A `module:function` that the driver could import must be found here too.
        search_also(*search_path)
        self._worker = RewardWorker(config, background)

    def score(self, index: int, prompt: Prompt, group: Group, pixels: Pixels | None, seed: int) -> list[float | None]:
        return self._worker.score(index, prompt, replace(group, pixels=pixels), seed)

    def measure(self, prompt: Prompt, pixels: Pixels) -> dict[str, float]:
        return self._worker.measure(prompt, pixels)


class LearnerActor:
    def start(self, config: Config, rendezvous: str, rank: int, search_path: list[str]) -> tuple[int, str | None]:
        """Returns the number of buckets in a version of the weights, and why the model runs separate sequences."""
        import torch

        if not Path(config.run.dir).is_dir():
            raise InputError(f"run.dir: the node of learner {rank} does not see {config.run.dir}; use shared storage")
        # DeepSpeed looks at the machine, and would pick a card that this rank was not given.
        os.environ.setdefault("DS_ACCELERATOR", "cuda" if torch.cuda.is_available() else "cpu")
        from rlsys.learner.engine import Rendezvous
        from rlsys.learner.worker import LearnerWorker

        search_also(*search_path)
        self._config = config
        self._worker = LearnerWorker(config, Rendezvous(rendezvous, rank, config.cluster.learner.workers))
        return len(self._worker.buckets), self._worker.policy.separate_because

    def set_reference_heads(self, heads: dict[str, dict[str, Any]]) -> None:
        self._worker.module.set_reference_heads(heads)

    def train(self, groups: list[ray.ObjectRef], rewards: Any, references: list[ray.ObjectRef] | None) -> Any:
        return self._worker.train(ray.get(groups), rewards, None if references is None else _Fetched(references))

    def loss(self, groups: list[ray.ObjectRef]) -> float:
        return self._worker.loss(ray.get(groups))

    def weights(self, index: int) -> tuple[None, Any]:
        return None, self._worker.weights(index)

    def save(self, folder: Path, versions: Sequence[Published]) -> dict[str, int]:
        return self._worker.save(folder, {old.version: _one_by_one(old.buckets) for old in versions})

    def restore(self, folder: Path, counters: Mapping[str, int]) -> None:
        self._worker.restore(folder, counters)

    def stored_weights(self, folder: Path, version: int) -> Iterator[Any]:
        from rlsys.learner.storage import read_version

        yield from read_version(folder, version)

    def export(self, checkpoint: Path, destination: Path) -> None:
        from rlsys.learner.storage import export_model

        export_model(self._config, checkpoint, destination)
