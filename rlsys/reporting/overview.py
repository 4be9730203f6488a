"""A plan in words."""

from collections.abc import Mapping

from rlsys.config.algorithm import AlgorithmConfig
from rlsys.plan import Plan


def describe(plan: Plan, resources: Mapping[str, str], resume_step: int | None) -> dict[str, str]:
    config = plan.config
    algorithm, rollout, sync = config.algorithm, config.rollout, config.sync
    reference = algorithm.reference
    longest = max(len(prompt.tokens) for prompt in plan.train + plan.held_out)
    passes = config.run.steps * config.data.prompts_per_step / len(plan.train)
    schedule = "offline" if sync.offline else f"interval {sync.interval}, offset {sync.offset}"
    return {
        "model": f"{config.model.path}, {plan.parameters / 1e6:,.1f}M parameters, precision {config.model.precision}",
        "data": f"{len(plan.train):,} prompts to train, {len(plan.held_out):,} held out, of up to {longest:,} tokens",
        "rewards": " + ".join(f"{reward.weight:g} x {reward.name}" for reward in config.rewards),
        "batch": f"{config.data.prompts_per_step} prompts x {rollout.group_size} samples, "
        f"up to {rollout.max_new_tokens} new tokens",
        "algorithm": f"{algorithm.name}: advantage {algorithm.advantage}, surrogate {algorithm.surrogate}, "
        + (f"{reference.beta:g} x {reference.divergence}" if reference.beta else "no reference"),
        "steps": f"{config.run.steps} ({passes:.2g} passes over the data), lr {config.optimizer.lr:g}, {schedule}, "
        f"ZeRO stage {config.cluster.learner.zero_stage}",
        **resources,
        **_warning(algorithm),
        "run folder": config.run.dir + ("" if resume_step is None else f", resuming from step {resume_step}"),
    }


def _warning(algorithm: AlgorithmConfig) -> dict[str, str]:
    """Settings that are valid, but do nothing without another."""
    idle = {
        "reference.divergence does nothing while reference.beta is 0": (
            algorithm.reference.divergence != "jsd" and not algorithm.reference.beta
        ),
        "regularizer and regularizer_coef do nothing unless both are set": (
            algorithm.has_regularizer != bool(algorithm.regularizer_coef)
        ),
    }
    found = "; ".join(f"algorithm.{text}" for text, applies in idle.items() if applies)
    return {"warning": found} if found else {}
