"""What each actor asks of the cluster, and whether the cluster has it. Plain arithmetic, so a dry run can do it."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from rlsys.cluster.gpu_assignment import assign_gpus
from rlsys.cluster.roles import ROLES
from rlsys.config.checks import SHARED_GPU_IN_STREAMING, share_a_gpu
from rlsys.config.schema import Config
from rlsys.errors import InputError

# `cpus: auto` reserves next to nothing, but enough to keep actors off a head node that offers no cores.
_TOKEN_CPUS = 0.001
_MOST_TOKEN_CPUS = 0.02  # in a bundle, which may be for several ranks
_PLENTY = 1e9  # of a resource

Bundle = dict[str, float]  # resources that must be on one node
Seat = tuple[str, int]  # a role, and the index of one of its bundles


@dataclass(frozen=True)
class Node:
    """The resources of one machine."""

    cpus: float
    gpus: float = 0
    store_bytes: float = math.inf
    resources: Mapping[str, float] = field(default_factory=dict)

    @property
    def capacity(self) -> dict[str, float]:
        return {**self.resources, "CPU": self.cpus, "GPU": self.gpus}


@dataclass(frozen=True)
class Placement:
    """The number of a role's workers, and what each one gets."""

    workers: int
    cpus: float
    gpus: float  # that Ray gives it, for all its shards
    threads: int
    resources: Mapping[str, float] = field(default_factory=dict)
    shards: int = 1
    colocated: bool = False  # it works on the learners' GPUs, while it holds the GPU lease
    share: float = 1.0  # of the memory of each of its GPUs, while it works
    neighbours: int = 1  # this many ranks in a row are on one node, for the shards of a colocated worker

    @property
    def demand(self) -> Bundle:
        amounts = {"CPU": self.cpus, "GPU": self.gpus, **self.resources}
        return {name: amount for name, amount in amounts.items() if amount}

    @property
    def bundles(self) -> list[Bundle]:
        """The demand of all the role's workers, in parts that each need one node."""
        bundle = {name: amount * self.neighbours for name, amount in self.demand.items()}
        return [bundle] * (self.workers // self.neighbours) if bundle else []

    @property
    def uses_gpus(self) -> bool:
        return self.colocated or self.gpus > 0

    def first_host(self, index: int, ranks: int) -> int:
        """Returns the first of the learner ranks on whose GPUs the colocated worker `index` runs."""
        return index * self.shards % ranks

    def __str__(self) -> str:
        gpus = "colocated on the learners' GPUs" if self.colocated else f"{self.gpus:g} GPUs"
        return f"{self.workers} x ({self.threads} threads, {gpus})"


def place(config: Config, roles: Sequence[str], nodes: Sequence[Node], grows: bool = False) -> dict[str, Placement]:
    """Returns each role's placement on the `nodes`, to which an autoscaler adds more if the cluster `grows`.

    Raises InputError, with what was asked and what exists, where the roles do not fit and no nodes will come.
    """
    settings = {role: ROLES[role].settings(config) for role in roles}
    waits = _waits(config, grows)
    auto_gpus, colocated = _auto_gpus(config, roles, nodes, waits)
    placements = {}
    for role, asked in settings.items():
        shards = ROLES[role].shards(config)
        cpus = _TOKEN_CPUS if asked.cpus == "auto" else asked.cpus
        gpus = auto_gpus.get(role, 0) if asked.gpus == "auto" else asked.gpus
        placements[role] = Placement(asked.workers, cpus, gpus * shards, 1, asked.resources, shards, share=gpus or 1)
        if role in colocated:
            on_one_gpu = math.ceil(asked.workers * shards / config.cluster.learner.workers)
            placements[role] = replace(placements[role], resources={}, colocated=True, share=1 / on_one_gpu)
    streams = config.sync.streaming and "learner" in roles
    if streams and ("rollout" in colocated or share_a_gpu(placements["learner"].gpus, placements["rollout"].gpus)):
        raise InputError(SHARED_GPU_IN_STREAMING)
    if colocated:
        neighbours = math.lcm(*(placements[role].shards for role in colocated))
        placements["learner"] = replace(placements["learner"], neighbours=neighbours)
    if not waits:
        _check_fit(placements, nodes)
        reserved = sum(placement.workers * placement.cpus for placement in placements.values())
        if reserved > sum(node.cpus for node in nodes):
            # The others have taken every core, and `auto` always fits.
            placements |= {role: replace(placements[role], cpus=0) for role in roles if settings[role].cpus == "auto"}
    return _with_threads(config, placements, nodes)


def job_bundles(placements: Mapping[str, Placement]) -> dict[Seat, Bundle]:
    """Returns all that a job reserves, in the order in which it is placed: the learners, and then large before small.

    A colocated worker has no bundle. Its cores are part of that of the learner whose GPU it uses.
    """
    roles = sorted(placements, key=lambda role: (role != "learner", -placements[role].gpus, -placements[role].cpus))
    bundles: dict[Seat, Bundle] = {}
    for role in roles:
        if not placements[role].colocated:
            bundles |= {(role, index): dict(bundle) for index, bundle in enumerate(placements[role].bundles)}
    for placement in placements.values():
        for index in range(placement.workers if placement.colocated and placement.cpus > _TOKEN_CPUS else 0):
            learner = placements["learner"]
            bundle = bundles["learner", placement.first_host(index, learner.workers) // learner.neighbours]
            bundle["CPU"] = bundle.get("CPU", 0) + placement.cpus
    return bundles


def total_demand(bundles: Iterable[Bundle]) -> Bundle:
    """Returns the sum of the `bundles`."""
    total: Bundle = {}
    for bundle in bundles:
        total |= {name: total.get(name, 0) + amount for name, amount in bundle.items()}
    return total


def real_demand(bundles: Iterable[Bundle]) -> Bundle:
    """Returns the sum of the `bundles`, without what `cpus: auto` reserves."""
    return total_demand(
        {name: amount for name, amount in bundle.items() if name != "CPU" or amount > _MOST_TOKEN_CPUS}
        for bundle in bundles
    )


def has_room(nodes: Sequence[Node], bundles: Iterable[Bundle]) -> bool:
    """Returns whether the `bundles` would fit the `nodes`, each on the fullest that takes it, if nothing else ran."""
    free = [node.capacity for node in nodes]
    # Those that are pinned to some nodes choose first.
    for bundle in sorted(bundles, key=lambda bundle: bundle.keys() <= {"CPU", "GPU"}):
        fitting = [left for left in free if all(left.get(name, 0) >= amount - 1e-9 for name, amount in bundle.items())]
        if not fitting:
            return False
        fullest = min(fitting, key=lambda left: (left["GPU"], left["CPU"]))
        for name, amount in bundle.items():
            fullest[name] -= amount
    return True


def listed(demand: Mapping[str, float], amounts: Mapping[str, float] | None = None) -> str:
    """Returns a `demand` in words, or else the `amounts` of the same resources."""
    amounts = demand if amounts is None else amounts
    return ", ".join(f"{round(amounts.get(name, 0), 3):g} {name}" for name in demand) or "nothing"


def most_gpus(config: Config, roles: Sequence[str]) -> list[Bundle]:
    """Returns the bundles with GPUs that the job would take of a cluster that has enough of everything."""
    resources = {name: _PLENTY for role in roles for name in ROLES[role].settings(config).resources}
    placements = place(config, roles, [Node(_PLENTY, _PLENTY, resources=resources)])
    return [bundle for placement in placements.values() if placement.gpus for bundle in placement.bundles]


def rescale(
    config: Config, placements: Mapping[str, Placement], counts: Mapping[str, int], nodes: Sequence[Node], grows: bool
) -> dict[str, Placement]:
    """Returns placements for `counts` workers, each with the resources that it had. Raises InputError if none fit."""
    scaled = dict(placements)
    for role, count in counts.items():
        if role not in placements or role == "learner":
            raise InputError(f"this job has no {role} workers to scale")
        placement = scaled[role] = replace(placements[role], workers=count)
        if placement.colocated:
            room = round(placements["learner"].workers / placement.shards / placement.share)
            if count > room:
                raise InputError(f"the learners' GPUs have room for {room} {role} workers, not {count}")
    if not _waits(config, grows) and any(count > placements[role].workers for role, count in counts.items()):
        _check_fit(scaled, nodes)
    return _with_threads(config, scaled, nodes)


def check_store(needed: int, placements: Mapping[str, Placement], nodes: Sequence[Node]) -> None:
    """Raises InputError unless each node that may hold weights has `needed` bytes of object store.

    Learners publish the weights and rollout workers fetch them. A colocated one is on a learner's node.
    """
    holders = [placements[role] for role in placements if ROLES[role].holds_weights]
    demands = [placement.demand for placement in holders if not placement.colocated]
    smallest = min((node.store_bytes for demand in demands for node in _fitting(nodes, demand)), default=math.inf)
    if needed > smallest:
        raise InputError(
            f"cluster: the weight versions need {needed / 1e9:.2f} GB of Ray's object store, and a node for learner "
            f"or rollout workers has {smallest / 1e9:.2f} GB. Lower sync.offset, set model.precision=bf16, or give Ray "
            "more memory (--object-store-memory on a cluster, /dev/shm in a container)"
        )


def _waits(config: Config, grows: bool) -> bool:
    return grows if config.cluster.wait_for_nodes == "auto" else bool(config.cluster.wait_for_nodes)


def _fitting(nodes: Sequence[Node], demand: Mapping[str, float]) -> list[Node]:
    return [node for node in nodes if all(node.capacity.get(name, 0) >= amount for name, amount in demand.items())]


def _auto_gpus(
    config: Config, roles: Sequence[str], nodes: Sequence[Node], waits: bool
) -> tuple[dict[str, float], list[str]]:
    """Returns what `assign_gpus` does. It counts the GPUs that are there; only `colocate: true` asks for more."""
    settings = {role: ROLES[role].settings(config) for role in roles}
    counts = {role: settings[role].workers * ROLES[role].shards(config) for role in roles}
    auto = [role for role in roles if settings[role].gpus == "auto" and ROLES[role].runs_a_model(config)]
    free = sum(node.gpus for node in nodes)
    if waits and config.cluster.colocate is True:
        free = sum(counts.values())
    else:
        auto = [role for role in auto if any(node.gpus for node in _fitting(nodes, settings[role].resources))]
    free -= sum(counts[role] * asked.gpus for role, asked in settings.items() if asked.gpus != "auto")
    if waits and free <= 0 and auto:
        free = sum(counts[role] for role in auto)
    if not auto or free < 0:  # with less than none free, the check of the fit has the message
        return {}, []
    return assign_gpus(config, {role: counts[role] for role in auto}, free, training="learner" in roles)


def _with_threads(config: Config, placements: Mapping[str, Placement], nodes: Sequence[Node]) -> dict[str, Placement]:
    """Roles that work one at a time each get every core. More threads than cores at once is several times slower."""

    def threads(role: str) -> int:
        cpus = ROLES[role].settings(config).cpus
        if cpus != "auto":
            return max(1, int(cpus))
        if not ROLES[role].runs_a_model(config):
            return 1
        at_once = [other for other in placements if ROLES[other].runs_a_model(config)] if config.sync.offset else [role]
        cores = [node.cpus for node in _fitting(nodes, placements[role].resources) if node.cpus] or [1]
        processes = sum(placements[other].workers * placements[other].shards for other in at_once)
        return max(1, int(min(*cores, sum(cores) // processes)))

    return {role: replace(placement, threads=threads(role)) for role, placement in placements.items()}


def _check_fit(placements: Mapping[str, Placement], nodes: Sequence[Node]) -> None:
    custom = [name for placement in placements.values() for name in placement.resources]
    for name in dict.fromkeys(["GPU", "CPU", *custom]):
        least = _TOKEN_CPUS if name == "CPU" else 0
        asked = {role: (placement.workers, placement.demand.get(name, 0)) for role, placement in placements.items()}
        asked = {role: pair for role, pair in asked.items() if pair[1] > least}
        _check_resource(name, asked, [node.capacity.get(name, 0) for node in nodes])
    for role, placement in placements.items():
        if placement.resources and not _fitting(nodes, placement.demand):
            raise InputError(f"cluster.{role}.resources: no node has all of {placement.demand}")


def _check_resource(name: str, asked: Mapping[str, tuple[int, float]], offered: list[float]) -> None:
    key, unit = (f"{name.lower()}s", f"{name}s") if name in ("CPU", "GPU") else (f"resources.{name}", name)
    free = list(offered)
    for role, (workers, amount) in sorted(asked.items(), key=lambda item: -item[1][1]):
        for _ in range(workers):
            fitting = [index for index, left in enumerate(free) if left >= amount - 1e-9]
            if not fitting:
                wanted = ", ".join(f"{role} {count} x {each:g}" for role, (count, each) in asked.items())
                total = sum(count * each for count, each in asked.values())
                no_gpus = ". Set gpus: 0 to use CPUs, or see `rlsys doctor` if there should be a GPU"
                hint = no_gpus if name == "GPU" and not sum(offered) else ""
                raise InputError(
                    f"cluster.{role}.{key}: the job asks for {total:g} {unit} ({wanted}), and the cluster has "
                    f"{sum(offered):g} (at most {max(offered, default=0):g} on a node){hint}. If more nodes will come, "
                    "set cluster.wait_for_nodes=true"
                )
            free[min(fitting, key=free.__getitem__)] -= amount
