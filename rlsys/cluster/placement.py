"""What each actor asks of the cluster, and whether the cluster has it. Plain arithmetic, so a dry run can do it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from rlsys.config import Config
from rlsys.errors import InputError
from rlsys.schedule import Schedule

# `cpus: auto` reserves next to nothing, but enough to keep actors off a head node that offers no cores.
_TOKEN_CPUS = 0.001
# Over half a card, so that no two ranks land on one, which NCCL refuses.
_SHARED_LEARNER_GPUS = 0.6


@dataclass(frozen=True)
class Node:
    cpus: float
    gpus: float = 0
    store_bytes: float = math.inf


@dataclass(frozen=True)
class Placement:
    """For each worker of a role."""

    workers: int
    cpus: float
    gpus: float
    threads: int


def unit_size(config: Config, prompts: int, sequences_each: int) -> int:
    """Prompts in one work unit. It follows from the config alone, never from timing."""
    even = math.ceil(prompts / config.cluster.rollout.workers)
    return max(1, min(even, config.rollout.max_sequences // sequences_each))


def place(config: Config, roles: Sequence[str], nodes: Sequence[Node]) -> dict[str, Placement]:
    """Raises InputError, with what was asked and what exists, where the roles do not fit."""
    settings = {role: getattr(config.cluster, role) for role in roles}
    gpus = _auto_gpus(config, roles, int(sum(node.gpus for node in nodes)))
    placements = {}
    for role, own in settings.items():
        cpus = _TOKEN_CPUS if own.cpus == "auto" else own.cpus
        threads = _auto_threads(config, role, roles, nodes) if own.cpus == "auto" else max(1, int(cpus))
        placements[role] = Placement(own.workers, cpus, gpus.get(role, 0) if own.gpus == "auto" else own.gpus, threads)
    for resource in ("gpus", "cpus"):
        _check_fit(placements, resource, [getattr(node, resource) for node in nodes])
    if spare := [role for role in roles if settings[role].cpus == "auto"]:
        reserved = sum(placements[role].workers * placements[role].cpus for role in roles)
        if reserved > sum(node.cpus for node in nodes):
            # The others have taken every core, and `auto` always fits.
            placements |= {role: Placement(**vars(placements[role]) | {"cpus": 0}) for role in spare}
    return placements


def store_bytes(config: Config, parameters: int, *, gpus: bool) -> int:
    """Room for the weight versions that are held at once. Off-policy, one more is published for each evaluation."""
    schedule, precision = config.schedule, config.model.precision
    versions = schedule.most_versions + (schedule != Schedule())
    return versions * parameters * (2 if precision == "bf16" or (precision == "auto" and gpus) else 4)


def check_store(needed: int, nodes: Sequence[Node]) -> None:
    smallest = min((node.store_bytes for node in nodes if node.cpus), default=math.inf)
    if needed > smallest:
        raise InputError(
            f"cluster: the weight versions need {needed / 1e9:.2f} GB of Ray's object store, and a node has "
            f"{smallest / 1e9:.2f} GB. Lower sync.offset, set model.precision=bf16, or give Ray more memory "
            "(--object-store-memory on a cluster, /dev/shm in a container)"
        )


def _runs_a_model(config: Config, role: str) -> bool:
    return role != "reward" or config.uses_lpips


def _auto_gpus(config: Config, roles: Sequence[str], cards: int) -> dict[str, float]:
    """A card for each worker where there are enough. Otherwise they share, with at most one rank on a card."""
    settings = {role: getattr(config.cluster, role) for role in roles}
    counts = {role: own.workers for role, own in settings.items() if own.gpus == "auto" and _runs_a_model(config, role)}
    free = cards - sum(own.workers * own.gpus for own in settings.values() if own.gpus != "auto")
    if not cards or not counts or free < 0:  # with less than none free, the check of the fit has the message
        return {}
    whole, ranks = math.floor(free), counts.get("learner", 0)
    if whole >= sum(counts.values()):
        return dict.fromkeys(counts, 1)
    if ranks > max(whole, 1):
        raise InputError(f"cluster.learner.workers: {ranks} ranks need a GPU each, and the cluster has {whole} free")
    if whole:
        room = 1 - _SHARED_LEARNER_GPUS if ranks else 1
        share = room / math.ceil((sum(counts.values()) - ranks) / whole)
    else:
        share = free / sum(counts.values())
    share = math.floor(1000 * share + 1e-9) / 1000
    if not share:
        role = next(iter(counts))
        raise InputError(f"cluster.{role}.gpus: other roles take all {cards} GPUs; leave it a share, or set 0 for CPUs")
    return dict.fromkeys(counts, share) | ({"learner": _SHARED_LEARNER_GPUS} if whole and ranks else {})


def _auto_threads(config: Config, role: str, roles: Sequence[str], nodes: Sequence[Node]) -> int:
    """Roles that take turns each get every core. More threads than cores at once is several times slower."""
    if not _runs_a_model(config, role):
        return 1
    at_once = [other for other in roles if _runs_a_model(config, other)] if config.sync.offset else [role]
    cores = [node.cpus for node in nodes if node.cpus] or [1]
    return max(1, int(min(*cores, sum(cores) // sum(getattr(config.cluster, other).workers for other in at_once))))


def _check_fit(placements: dict[str, Placement], resource: str, offered: list[float]) -> None:
    asked = {role: (own.workers, getattr(own, resource)) for role, own in placements.items()}
    asked = {role: pair for role, pair in asked.items() if pair[1] > _TOKEN_CPUS}
    free = list(offered)
    for role, (workers, amount) in sorted(asked.items(), key=lambda item: -item[1][1]):
        for _ in range(workers):
            fitting = [index for index, left in enumerate(free) if left >= amount - 1e-9]
            if not fitting:
                wanted = ", ".join(f"{name} {count} x {each:g}" for name, (count, each) in asked.items())
                total = sum(count * each for count, each in asked.values())
                raise InputError(
                    f"cluster.{role}.{resource}: the job asks for {total:g} {resource[:-1].upper()}s ({wanted}), and "
                    f"the cluster has {sum(offered):g} (at most {max(offered, default=0):g} on a node)"
                )
            free[min(fitting, key=free.__getitem__)] -= amount
