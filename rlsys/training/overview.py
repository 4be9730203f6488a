"""A plan in words."""

from collections.abc import Mapping
from itertools import groupby

import numpy as np

from rlsys.config.schema import Config
from rlsys.model.loading import empty_model
from rlsys.model.probes import why_not_a_tree
from rlsys.model.tree.recurrent_layers import recurrent_mixers
from rlsys.training.plan import Plan
from rlsys.trajectory import TEXT, Segment


def describe(plan: Plan, resources: Mapping[str, str], resume_step: int | None) -> dict[str, str]:
    """Returns the facts that are shown before a job starts, by label. `resources` holds those about its workers."""
    config = plan.config
    algorithm = config.algorithm
    sync = config.sync
    reference = algorithm.reference
    parent = plan.parent
    passes = (config.run.steps - (parent.step if parent else 0)) * config.data.prompts_per_step / len(plan.train)
    schedule = "offline" if sync.offline else f"interval {sync.interval}, offset {sync.offset}"
    if sync.streaming:
        schedule = f"streaming, with tokens up to {sync.offset} versions old"
    evaluated = "of those rows to evaluate" if plan.identity.get("eval_is_trained") else "held out"
    return {
        "model": f"{config.model.path}: {config.model.kind}, {plan.parameters / 1e6:,.1f}M parameters, "
        f"precision {config.model.precision}",
        "prefixes": _prefixes(config),
        **({"from": f"step {parent.step} of {parent.run}, with its optimiser's state"} if parent else {}),
        **({"LoRA": f"rank {config.lora.rank}, {plan.published:,} parameters"} if config.lora.rank else {}),
        **({"adapter": f"goes on from {config.lora.start}"} if config.lora.start else {}),
        "data": f"{len(plan.train):,} prompts to train, {len(plan.held_out):,} {evaluated}, "
        f"of up to {plan.longest:,} tokens",
        **plan.notes,
        "rewards": " + ".join(f"{reward.weight:g} x {reward.name}" for reward in config.rewards if not reward.source)
        or "none",
        **{f"rewards ({name})": _own_rewards(config, name) for reward in config.rewards if (name := reward.source)},
        "batch": _batch(plan),
        "algorithm": f"{algorithm.name}: advantage {algorithm.advantage}, surrogate {algorithm.surrogate}, "
        + (f"{reference.beta:g} x {reference.divergence}" if reference.beta else "no reference"),
        **({"reference": _reference(config)} if reference.beta else {}),
        "steps": f"{config.run.steps} ({passes:.2g} passes over the data), lr {config.optimizer.lr:g}, {schedule}, "
        f"ZeRO stage {config.cluster.learner.zero_stage}",
        **resources,
        **_warning(config),
        "run folder": config.run.dir + ("" if resume_step is None else f", resuming from step {resume_step}"),
    }


def first_prompt(plan: Plan) -> dict[str, str]:
    """Returns the first training prompt as the model sees it, with its special tokens, and what ends a completion."""
    tokenizer = plan.config.kind.load_tokenizer()
    prompt = plan.train[0]

    def spelled(ids: np.ndarray) -> str:
        runs = ((is_image, list(run)) for is_image, run in groupby(ids.tolist(), lambda token: token < 0))
        return "".join(
            f"[{len(run)} positions of an image]" if is_image else tokenizer.decode(run, special=True)
            for is_image, run in runs
        )

    facts = {"first prompt": spelled(prompt.tokens)}
    target = prompt.target
    if isinstance(target, Segment):
        last = target.steps[TEXT].choices[-1]
        facts["its completion"] = spelled(np.concatenate([target.tokens[len(prompt.tokens) :], last]))
    return facts | {"end tokens": " ".join(tokenizer.end_tokens) or "none"}


def _own_rewards(config: Config, source: str) -> str:
    own = (reward for reward in config.rewards if config.scores_source(reward, source))
    return " + ".join(f"{reward.weight:g} x {reward.name}" for reward in own)


def _reference(config: Config) -> str:
    where = ", on the learners" if config.reference_on_learners else ""
    return (config.algorithm.reference.model or "the weights of model.path") + where


def _prefixes(config: Config) -> str:
    """Returns which path the model's layers allow. Each worker confirms it with the weights, and says if it cannot."""
    language = empty_model(config).get_decoder()
    if reason := why_not_a_tree(language, wanted=config.model.share_prefixes):
        return f"not shared, so sequences run separately: {reason}"
    return "computed once" + (", also in recurrent layers" if recurrent_mixers(language) else "")


def _batch(plan: Plan) -> str:
    config = plan.config
    rollout = config.rollout
    length = config.kind.describe_output(plan.train[0])
    if config.algorithm.supervised:
        return f"{config.data.prompts_per_step} prompts with their given {length}"
    how = f"from {rollout.proposer} with {config.sequences(evaluation=False)} beams" if rollout.searches else "samples"
    return f"{config.data.prompts_per_step} prompts x {rollout.group_size} {how}, {length}"


def _warning(config: Config) -> dict[str, str]:
    """Returns a warning of the settings that are valid, but do nothing without another."""
    algorithm = config.algorithm
    rollout = config.rollout
    needs_reward = not (algorithm.supervised or algorithm.distills or algorithm.has_own_advantage)
    idle = {
        "every reward has a weight of 0, so none is learned": needs_reward and not config.has_weighted_reward,
        "sync.streaming overlaps nothing while sync.offset is 0": config.sync.streaming and not config.sync.offset,
        "rollout.top_p and top_k do nothing to a search": rollout.searches and (rollout.top_p < 1 or rollout.top_k),
        "rollout.cache_gb does nothing to vLLM": rollout.engine == "vllm" and rollout.cache_gb != "auto",
        "algorithm.reference.divergence does nothing while reference.beta is 0": (
            algorithm.reference.divergence != "jsd" and not algorithm.reference.beta
        ),
        "algorithm.reference.model does nothing while reference.beta is 0": (
            algorithm.reference.model and not algorithm.reference.beta
        ),
        "algorithm.regularizer and regularizer_coef do nothing unless both are set": (
            algorithm.has_regularizer != bool(algorithm.regularizer_coef)
        ),
    }
    warning = "; ".join(text for text, applies in idle.items() if applies)
    return {"warning": warning} if warning else {}
