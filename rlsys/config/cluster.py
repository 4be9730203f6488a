"""The `cluster` section, with that of each role."""

from dataclasses import dataclass, field, fields
from typing import Literal

from rlsys.config.options import Amount, option


@dataclass
class RoleConfig:
    """`cluster.ROLE`: how many workers a role has, and the resources of each."""

    workers: int = option(1, "How many actors; 2 for `reward`.", at_least=1, may_change=True)
    cpus: Amount = option("auto", "Cores for each; `auto` shares those there are.", above=0, may_change=True)
    gpus: Amount = option(
        "auto", "GPUs for each, or for each shard; fractions share one.", at_least=0, at_most=1, may_change=True
    )
    resources: dict[str, float] = option(dict, "Ray's custom resources for each, as `a100: 1`.", may_change=True)


@dataclass
class LearnerConfig(RoleConfig):
    """`cluster.learner`: the learners' resources, and how DeepSpeed shards and offloads their state."""

    zero_stage: int = option(
        2, "DeepSpeed's ZeRO stage. One float32 rank runs 1 and 2 as 0.", at_least=0, at_most=3, may_change=True
    )
    offload: Literal["none", "optimizer", "all"] = option(
        "none", "What stays in main memory: the optimiser (stage 1 on), or the weights too (stage 3).", may_change=True
    )


@dataclass
class ReferenceRoleConfig(RoleConfig):
    """`cluster.reference`: the reference's workers, or that it needs none."""

    on_learners: bool | Literal["auto"] = option(
        "auto",
        "The learners run the reference, sharded as the policy is. `auto`: where it is the base of their LoRA, and "
        "this section sets nothing else.",
        may_change=True,
    )


@dataclass
class ClusterConfig:
    """`cluster`: where the job runs, and how it treats slow and failed workers."""

    address: str | None = option(
        None, "A Ray head's `host:port`. null: the cluster of this job, else an embedded one.", may_change=True
    )
    start_timeout: float = option(
        900.0,
        "Seconds that a job may wait for nodes, a lost worker for a new place, and a worker to start, and to load its "
        "model. The wait behind other jobs has no limit.",
        above=0,
        may_change=True,
    )
    wait_for_nodes: bool | Literal["auto"] = option(
        "auto", "Wait for nodes that the cluster lacks. `auto`: where it has an autoscaler.", may_change=True
    )
    hang_timeout: float = option(
        1800.0, "Seconds over one piece of work after which a worker counts as hung.", above=0, may_change=True
    )
    max_restarts: int = option(
        3,
        "Most restarts of one worker, or of the learners, while the run reaches no new step.",
        at_least=0,
        may_change=True,
    )
    colocate: bool | Literal["auto"] = option(
        "auto",
        "Other roles share the learners' GPUs, and sleep while another runs. `auto`: where GPUs are too few.",
        may_change=True,
    )
    in_process: bool = option(
        False,
        "For debugging: rewards and episodes run in the job's own process, one at a time and without time limits.",
        may_change=True,
    )
    resident: list[str] | Literal["auto"] = option(
        "auto",
        "A list of the colocated roles that stay on the GPUs while others work. `auto`: those that have room.",
        may_change=True,
    )
    rollout: RoleConfig = field(default_factory=RoleConfig)
    reference: ReferenceRoleConfig = field(default_factory=ReferenceRoleConfig)
    reward: RoleConfig = field(default_factory=lambda: RoleConfig(workers=2))
    reward_model: RoleConfig = field(default_factory=RoleConfig)
    environment: RoleConfig = field(default_factory=RoleConfig)
    learner: LearnerConfig = field(default_factory=LearnerConfig)


# The sections of `cluster` that are roles, the learner first. `rlsys.cluster.roles` describes each.
ROLES = (
    "learner",
    *(section.name for section in fields(ClusterConfig) if section.type in (RoleConfig, ReferenceRoleConfig)),
)
