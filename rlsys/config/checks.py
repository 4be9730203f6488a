"""What a config must satisfy beyond the type of each field."""

import re
from pathlib import Path

from rlsys.config.algorithm import complete_algorithm
from rlsys.config.options import check_bounds, refuse_changes
from rlsys.config.schema import ROLES, Config, RewardConfig
from rlsys.errors import InputError
from rlsys.kinds import kind_classes
from rlsys.utils.functions import is_url, split_spec

# Metrics that `reward/NAME` and `eval/NAME` would hide.
_TAKEN_NAMES = {"mean", "std", "reward", "unscored", "tied_groups", "length", "truncated", "loss"}
_TAKEN_NAMES |= {"images", "unfinished_images", "turns", "timed_out"}


def complete_config(config: Config) -> None:
    """Fills in, in place, the defaults that depend on other keys."""
    complete_algorithm(config.algorithm)
    if config.env.fn and all(reward.fn != "environment" for reward in config.rewards):
        config.rewards.append(RewardConfig("environment"))
    taken = _TAKEN_NAMES.union(*(kind.measures for kind in kind_classes().values()))
    for reward in config.rewards:
        if reward.name is None and is_url(reward.fn):
            reward.name = "server"
        elif reward.name is None:
            # A malformed `fn` gets its own message when it is loaded.
            name = re.sub(r"\W", "_", split_spec(reward.fn)[1] or Path(reward.fn).stem) or "reward"
            reward.name = f"{name}_fn" if name in taken else name


def check_config(config: Config) -> None:
    """Raises InputError for the first fault of a completed config. It opens no file.

    A config is checked when it is loaded, and again once the model's folder has settled `model.kind: auto`.
    """
    _check_gpus_of_a_worker(config)
    check_bounds(config)
    _check_run(config)
    _check_environment(config)
    _check_rewards(config)
    for kind in kind_classes().values():
        kind(config).check_settings()
    _check_sampling(config)
    _check_cluster(config)
    _check_batches(config)
    _check_evaluation(config)
    if not config.lora.rank:
        refuse_changes(config, ["lora"], "does nothing while lora.rank is 0")
    if config.model.kind != "auto":
        _check_kind(config)
    check_engine(config)


def _check_run(config: Config) -> None:
    run = config.run
    if run.name is not None and not (run.name.strip() and run.name.isprintable()):
        raise InputError("run.name: must be one line of text")
    if run.from_step and not run.from_:
        raise InputError("run.from_step: does nothing without run.from")


def _check_batches(config: Config) -> None:
    rollout = config.rollout
    algorithm = config.algorithm
    if rollout.min_new_tokens > rollout.max_new_tokens:
        raise InputError(
            f"rollout.min_new_tokens: {rollout.min_new_tokens} is above max_new_tokens ({rollout.max_new_tokens})"
        )
    if "" in rollout.stop:
        raise InputError("rollout.stop: an empty string would end every completion at once")
    if rollout.group_size < 2 and algorithm.advantage not in ("gae", "supervised") and ":" not in algorithm.advantage:
        raise InputError(f"rollout.group_size: the advantage {algorithm.advantage} needs groups of 2 or more")
    if rollout.group_size < 2 and rollout.tie_retries:
        raise InputError("rollout.tie_retries: a group of one always ties; raise rollout.group_size")
    if algorithm.skip_truncated and rollout.min_new_tokens == rollout.max_new_tokens:
        raise InputError("algorithm.skip_truncated: with min_new_tokens = max_new_tokens, nothing would be trained")
    if algorithm.mini_batches > config.data.prompts_per_step:
        raise InputError(
            f"algorithm.mini_batches: {algorithm.mini_batches} is more than the "
            f"{config.data.prompts_per_step} groups of a batch (data.prompts_per_step)"
        )
    if config.sync.offline and config.sync.interval != 1:
        raise InputError("sync.interval: has no meaning with sync.offline, where rollout never takes new weights")


def _check_evaluation(config: Config) -> None:
    if config.eval.group_size > 1 and config.eval.temperature == 0:
        raise InputError("eval.group_size: greedy completions are all the same; set eval.temperature above 0")
    if any(not 1 <= k <= config.eval.group_size for k in config.eval.pass_at):
        raise InputError(f"eval.pass_at: each k must be from 1 to eval.group_size ({config.eval.group_size})")
    if (config.eval.beams or 1) > 1 and config.eval.temperature:
        raise InputError("eval.beams: a search draws nothing at random; set eval.temperature to 0")
    names = [str(reward.name) for reward in config.rewards]
    if config.eval.pass_of not in (None, *names):
        known = ", ".join(names) or "none"
        raise InputError(f"eval.pass_of: no reward is named {config.eval.pass_of!r}; there are {known}")
    best = config.run.keep_best
    if best not in ("auto", None) and not (config.data.eval and str(best).startswith("eval/")):
        raise InputError(
            f"run.keep_best: must be auto, null, or with data.eval a metric such as eval/reward, not {best}"
        )


def _check_kind(config: Config) -> None:
    name = config.model.kind
    for other_name, other in kind_classes().items():
        if other_name != name:
            refuse_changes(config, other.settings, f"is for model.kind {other_name}, and this model's is {name}")
    if config.kind.has_extra_heads and config.lora.rank:
        raise InputError(
            f"lora.rank: adapters are for a language model alone, and model.kind {name} trains more than that"
        )
    if config.kind.has_extra_heads and config.env.is_on:
        raise InputError(f"env: turns are for policies that write only text, and model.kind is {name}")
    config.kind.check_job()


def _check_environment(config: Config) -> None:
    env = config.env
    if not env.is_on:
        refuse_changes(config, ["env"], "does nothing without env.fn or env.tools")
        return
    if env.fn and env.tools:
        raise InputError("env.tools: take the place of env.fn; set one of the two")
    if config.rollout.searches or (config.eval.beams or 1) > 1:
        raise InputError("env: turns are sampled, so rollout.proposer must be sample, and eval.beams 1")
    if env.max_tokens < config.rollout.max_new_tokens:
        raise InputError(f"env.max_tokens: has no room for one turn of {config.rollout.max_new_tokens}")


def _check_gpus_of_a_worker(config: Config) -> None:
    """Comes before the bounds, whose message would not say how to use several GPUs."""
    for role in ROLES:
        gpus = getattr(config.cluster, role).gpus
        if gpus != "auto" and gpus > 1:
            raise InputError(
                f"cluster.{role}.gpus: must be at most 1, not {gpus}; for more, raise cluster.{role}.workers"
            )


def _check_cluster(config: Config) -> None:
    learner = config.cluster.learner
    if learner.workers > 1 and learner.gpus != "auto" and 0 < learner.gpus <= 0.5:
        raise InputError(f"cluster.learner.gpus: two ranks cannot share a GPU, so ask for over 0.5, not {learner.gpus}")
    stage = {"none": 0, "optimizer": 1, "all": 3}[learner.offload]
    if learner.zero_stage < stage:
        raise InputError(f"cluster.learner.offload: {learner.offload} needs a zero_stage of at least {stage}")
    if config.rollout.tensor_parallel > 1 and config.cluster.rollout.gpus not in ("auto", 0, 1):
        raise InputError("cluster.rollout.gpus: each shard of rollout.tensor_parallel needs a whole GPU")
    for role in ROLES:
        for name, amount in getattr(config.cluster, role).resources.items():
            if name in ("CPU", "GPU", "memory", "object_store_memory"):
                raise InputError(f"cluster.{role}.resources.{name}: is no custom resource; use cpus and gpus")
            if not (0.0001 <= amount <= 1 or (amount > 1 and amount % 1 == 0)):
                raise InputError(f"cluster.{role}.resources.{name}: must be a fraction or a whole number, not {amount}")
    for role in ("learner", "rollout", "reference"):
        if config.cluster.colocate is True and getattr(config.cluster, role).gpus != "auto":
            raise InputError(f"cluster.{role}.gpus: must be auto, since cluster.colocate hands out the GPUs")


def _check_sampling(config: Config) -> None:
    """Refuses settings that need sampled steps where the steps come from the data or from a search."""
    algorithm = config.algorithm
    rollout = config.rollout
    if algorithm.supervised:
        why = "has no meaning in supervised training, which generates nothing"
        refuse_changes(config, ["sync", "rollout.proposer", "rollout.tie_retries", "rollout.temperature"], why)
    corrections = {
        "importance_cap": algorithm.importance_cap not in (None, "auto"),
        "weight": algorithm.weight == "importance_sampling",
    }
    for key, wanted in corrections.items():
        if wanted and (rollout.searches or algorithm.supervised):
            source = "given steps have" if algorithm.supervised else f"the proposer {rollout.proposer} has"
            raise InputError(
                f"algorithm.{key}: importance weights need the probability with which each step was drawn, "
                f"and {source} none"
            )


def _check_rewards(config: Config) -> None:
    if not config.rewards and not config.algorithm.supervised:
        raise InputError("rewards: name at least one, as in `rewards: [{fn: exact_match}]`")
    taken = {*_TAKEN_NAMES, *config.kind.measures}
    for index, reward in enumerate(config.rewards):
        if (reward.fn == "reward_model") != bool(reward.model):
            raise InputError(f"rewards[{index}].model: goes with `fn: reward_model`, and that with it")
        name = str(reward.name)
        if not re.fullmatch(r"[\w.-]+", name):
            raise InputError(f"rewards[{index}].name: {name!r} may hold only letters, digits, _ . and -")
        if name in taken:
            raise InputError(f"rewards[{index}].name: {name!r} is taken in the metrics; set another name")
        taken.add(name)


# Arguments of `vllm.LLM` that would change what a log-probability means, or how weights arrive.
_RESERVED_VLLM_ARGUMENTS = (
    *("model", "tokenizer", "dtype", "trust_remote_code", "hf_overrides", "quantization", "quantization_config"),
    *("logprobs_mode", "logits_processors", "generation_config", "override_generation_config", "speculative_config"),
    *("tensor_parallel_size", "pipeline_parallel_size", "data_parallel_size", "distributed_executor_backend"),
    *("enable_batch_sharded_sampling", "worker_extension_cls", "enable_lora", "mm_processor_kwargs"),
)


def key_requiring_vllm(config: Config) -> str | None:
    """Returns the key whose value only vLLM can honour, or None."""
    if config.rollout.engine == "vllm":
        return "rollout.engine"
    return "rollout.tensor_parallel" if config.rollout.tensor_parallel > 1 else None


def why_not_vllm(config: Config) -> str | None:
    """Returns why vLLM cannot generate for this job, or None if it can."""
    if obstacle := config.kind.vllm_obstacle():
        return obstacle
    if config.rollout.searches:
        return f"vLLM only samples, and rollout.proposer is {config.rollout.proposer}"
    if config.data.eval and config.eval_beams > 1:
        return f"vLLM only samples, and evaluation searches with {config.eval_beams} beams (eval.beams)"
    return None


def check_engine(config: Config) -> None:
    """Raises InputError if the rollout engine that the config asks for cannot run the job."""
    rollout = config.rollout
    if rollout.engine == "torch" and rollout.tensor_parallel > 1:
        raise InputError("rollout.tensor_parallel: needs vLLM, and rollout.engine is torch")
    if reserved := [name for name in rollout.vllm if name in _RESERVED_VLLM_ARGUMENTS]:
        raise InputError(f"rollout.vllm.{reserved[0]}: rlsys sets this itself, or cannot work with it")
    if (key := key_requiring_vllm(config)) and (reason := why_not_vllm(config)):
        raise InputError(f"{key}: {reason}")
