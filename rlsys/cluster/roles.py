"""The table of roles. A new role is one entry here, and a field of the same name in `ClusterConfig`.

The learner's actors are ranks that work in step, so a lost call sends the job back to its last checkpoint (ranks.py).
Every other role is a pool, which plays a lost call again (pool.py).
"""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic

from rlsys.cluster.actors import A, EnvironmentActor, LearnerActor, ReferenceActor, RewardActor, RolloutActor, Started
from rlsys.cluster.remote import Call, remote_call
from rlsys.cluster.work_units import environment_calls, rollout_calls
from rlsys.config.cluster import RoleConfig
from rlsys.config.schema import Config


@dataclass(frozen=True)
class StartContext:
    """All that a role may pass on to a worker that starts."""

    config: Config
    checkpoint: Path | None = None  # whose weights replace the starting model's
    reward_context: Any = None  # as in `Dataset`
    gpu_share: float = 1.0  # as in `Placement`
    colocated: bool = False
    rendezvous: str = ""  # the file through which ranks find each other
    rank: int = 0
    losses: int = 0  # of the workers that it replaces, since the run last reached a new step


@dataclass(eq=False)
class Role(Generic[A]):
    """One kind of worker: its actor, when a job needs it, and how it is placed."""

    name: str
    actor: type[A]
    start: Callable[[StartContext], Call[A, Started]]  # the call that loads a worker
    is_needed: Callable[[Config, bool], bool]  # by a job, given whether that generates any groups
    memory_advice: str  # for a user whose worker ran out of memory
    runs_a_model: Callable[[Config], bool] = lambda config: True  # if not, `auto` gives it one thread and no GPU
    shards: Callable[[Config], int] = lambda config: 1  # the GPUs over which each worker is split
    colocation_order: int = 1  # where GPUs are short, the lowest move to the learners' GPUs first; 0 never does
    starts_alone: bool = False  # it measures free GPU memory as it starts, so it starts last, and with the GPU idle
    holds_weights: bool = False  # its nodes need room in the object store for the published versions
    only_trains: bool = False  # `rlsys eval` does without it
    calls_at_once: Callable[[Config], int] = lambda config: 1  # that a pool's worker may have in flight
    is_async: bool = False  # its actor runs any number of calls at once
    close: Call[A, None] | None = None  # for a worker that holds something outside its process, before it is ended
    may_fail_to_start: bool = False  # it depends on services of the user's, so even its first start is tried again

    def settings(self, config: Config) -> RoleConfig:
        """Returns the role's section of `cluster`."""
        return getattr(config.cluster, self.name)


LEARNER = Role(
    "learner",
    LearnerActor,
    start=lambda job: remote_call(LearnerActor.start, job.config, job.rendezvous, job.rank),
    is_needed=lambda config, generates: True,
    memory_advice="lower model.micro_batch_tokens, or set model.activation_checkpointing or cluster.learner.offload",
    colocation_order=0,
    holds_weights=True,
    only_trains=True,
)
ROLLOUT = Role(
    "rollout",
    RolloutActor,
    start=lambda job: remote_call(RolloutActor.start, job.config, job.checkpoint, job.gpu_share, job.colocated),
    is_needed=lambda config, generates: generates,
    memory_advice="lower rollout.max_sequences or rollout.cache_gb, or with vLLM rollout.vllm.gpu_memory_utilization",
    shards=lambda config: config.rollout.tensor_parallel,
    colocation_order=2,  # it gains most from GPUs of its own
    starts_alone=True,  # vLLM needs that, and only the worker knows whether it takes vLLM
    holds_weights=True,
    calls_at_once=rollout_calls,
    is_async=True,
)
REFERENCE = Role(
    "reference",
    ReferenceActor,
    start=lambda job: remote_call(ReferenceActor.start, job.config),
    is_needed=lambda config, generates: bool(config.algorithm.reference.beta) and not config.reference_on_learners,
    memory_advice="lower model.micro_batch_tokens",
    only_trains=True,
)
REWARD = Role(
    "reward",
    RewardActor,
    start=lambda job: remote_call(RewardActor.start, job.config, job.reward_context, "reward"),
    is_needed=lambda config, generates: generates,
    memory_advice="lower cluster.reward.workers",
    runs_a_model=lambda config: config.kind.rewards_run_a_model() and not config.cluster.in_process,
)
REWARD_MODEL = Role(
    "reward_model",
    RewardActor,
    start=lambda job: remote_call(RewardActor.start, job.config, job.reward_context, "reward_model"),
    is_needed=lambda config, generates: generates and any(reward.model for reward in config.rewards),
    memory_advice="lower rollout.max_new_tokens, or give cluster.reward_model GPUs of its own",
)
ENVIRONMENT = Role(
    "environment",
    EnvironmentActor,
    # One loss may be a node's. After two, an episode is suspected of ending the process.
    start=lambda job: remote_call(EnvironmentActor.start, job.config, job.losses >= 2),
    is_needed=lambda config, generates: generates and config.env.is_on,
    memory_advice="lower env.max_episodes",
    runs_a_model=lambda config: False,
    calls_at_once=environment_calls,
    is_async=True,
    close=remote_call(EnvironmentActor.close),
    may_fail_to_start=True,
)

_TABLE: tuple[Role[Any], ...] = (LEARNER, ROLLOUT, REFERENCE, REWARD, REWARD_MODEL, ENVIRONMENT)
ROLES = {role.name: role for role in _TABLE}


def needed_roles(config: Config, *, evaluates: bool) -> tuple[str, ...]:
    """Returns the names of the roles that training starts, in a job that `evaluates` on held-out data or does not."""
    generates = evaluates or not config.algorithm.supervised
    return tuple(name for name, role in ROLES.items() if role.is_needed(config, generates))
