"""What a config must satisfy beyond the type of each field."""

import re
from pathlib import Path

from rlsys.config.algorithm import complete_algorithm
from rlsys.config.cluster import ROLES
from rlsys.config.options import check_bounds, refuse_changes
from rlsys.config.schema import Config, RewardConfig
from rlsys.errors import InputError
from rlsys.kinds import kind_classes
from rlsys.utils.functions import is_url, names_rows_function, split_spec

# Metrics that `reward/NAME` and `eval/NAME` would hide.
_TAKEN_NAMES = {"mean", "std", "reward", "unscored", "tied_groups", "length", "truncated", "loss"}
_TAKEN_NAMES |= {"group_best", "group_std"}
_TAKEN_NAMES |= {"images", "unfinished_images", "turns", "timed_out", "segments", "failed", "source"}

SHARED_GPU_IN_STREAMING = (
    "sync.streaming: rollout and learner would share a GPU, where they take turns, and streaming needs both to work at "
    "all times. Give rollout GPUs of its own, or leave streaming off"
)


def complete_config(config: Config) -> None:
    """Fills in, in place, the defaults that depend on other keys."""
    complete_algorithm(config.algorithm)
    if (config.env.agent or config.env.fn) and all(reward.fn != "environment" for reward in config.rewards):
        config.rewards.append(RewardConfig("environment"))
    taken = _TAKEN_NAMES.union(*(kind.measures for kind in kind_classes().values()))
    for reward in config.rewards:
        if reward.name is None and is_url(reward.fn):
            reward.name = "server"
        elif reward.name is None:
            # A malformed `fn` gets its own message when it is loaded.
            name = re.sub(r"\W", "_", split_spec(reward.fn)[1] or Path(reward.fn).stem) or "reward"
            reward.name = f"{name}_fn" if name in taken else name
        else:
            continue
        if reward.source:
            reward.name = f"{reward.source}.{reward.name}"


def check_config(config: Config) -> None:
    """Raises InputError for the first fault of a completed config. It opens no file.

    A config is checked when it is loaded, and again once the model's folder has settled `model.kind: auto`.
    """
    _check_gpus_of_a_worker(config)
    check_bounds(config)
    _check_run(config)
    _check_sources(config)
    _check_environment(config)
    _check_rewards(config)
    for kind in kind_classes().values():
        kind(config).check_settings()
    _check_sampling(config)
    _check_cluster(config)
    _check_batches(config)
    _check_sync(config)
    _check_algorithm(config)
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
    stop = run.early_stop
    if bool(stop.metric) != (stop.target is not None or stop.patience is not None):
        raise InputError("run.early_stop: needs a metric, and a target or a patience")
    if run.mlflow and ("experiment" not in run.mlflow or run.mlflow.keys() - {"experiment", "tracking_uri", "tags"}):
        raise InputError(f"run.mlflow: takes experiment, and if wanted tracking_uri and tags, not {list(run.mlflow)}")
    if run.mirror_options and not run.mirror:
        raise InputError("run.mirror_options: do nothing without run.mirror")
    if run.mirror and "://" not in run.mirror and not Path(run.mirror).is_absolute():
        raise InputError(f"run.mirror: must be an address such as s3://bucket/run, or an absolute path: {run.mirror}")


def _check_sources(config: Config) -> None:
    data = config.data
    for which in ("train", "eval"):
        if not isinstance(sources := getattr(data, which), list):
            continue
        if not any(source.weight for source in sources):
            raise InputError(f"data.{which}: " + ("every source has a weight of 0" if sources else "lists no source"))
        for index, source in enumerate(sources):
            key = f"data.{which}[{index}]"
            if not re.fullmatch(r"[\w.-]+", str(source.name)):
                raise InputError(f"{key}.name: {source.name!r} may hold only letters, digits, _ . and -")
            if any(source.name == other.name for other in sources[:index]):
                raise InputError(f"{key}.name: two sources are named {source.name!r}; give each a name of its own")
            if source.args and not names_rows_function(source.path):
                raise InputError(f"{key}.args: are for a function, and {source.path} is none")
            if which == "eval" and source.weight not in (0, 1):
                raise InputError(f"{key}.weight: has no meaning here, since every held-out row is evaluated")
            if config.rewards and not config.algorithm.distills and not config.for_source(which, source).rewards:
                raise InputError(f"{key}: has no rewards of its own, and the job has none for all sources")
    names = {source.name for which in ("train", "eval") for source in data.sources(which)}
    for index, reward in enumerate(config.rewards):
        if reward.source and reward.source not in names:
            raise InputError(f"rewards[{index}].source: no source is named {reward.source!r}")
    if config.rewards and isinstance(data.eval, str) and all(reward.source for reward in config.rewards):
        raise InputError("data.eval: every reward is a source's own, so list the held-out sources, with their names")
    if data.retire_after and (config.algorithm.supervised or not config.rewards or config.rollout.group_size < 2):
        raise InputError("data.retire_after: goes by the rewards of groups of 2 or more, and this job has none")


def _check_batches(config: Config) -> None:
    rollout = config.rollout
    algorithm = config.algorithm
    if rollout.min_new_tokens > rollout.max_new_tokens:
        raise InputError(
            f"rollout.min_new_tokens: {rollout.min_new_tokens} is above max_new_tokens ({rollout.max_new_tokens})"
        )
    if "" in rollout.stop:
        raise InputError("rollout.stop: an empty string would end every completion at once")
    compares = algorithm.advantage not in ("gae", "supervised") and not algorithm.has_own_advantage
    if rollout.group_size < 2 and compares and config.has_weighted_reward:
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


def _check_algorithm(config: Config) -> None:
    algorithm = config.algorithm
    if (band := algorithm.importance_band) is not None:
        if len(band) != 2 or not 0 <= band[0] <= 1 <= band[1]:
            raise InputError(f"algorithm.importance_band: must be [low, high] with 0 <= low <= 1 <= high, not {band}")
        if algorithm.importance_cap not in (None, "auto"):
            raise InputError("algorithm.importance_band: takes the place of importance_cap; set one of the two")
    for key in ("separate_rewards", "standardize_batch"):
        if getattr(algorithm, key) and algorithm.advantage in ("gae", "supervised"):
            raise InputError(f"algorithm.{key}: needs a group's advantage, and this job's is {algorithm.advantage}")


def _check_sync(config: Config) -> None:
    sync = config.sync
    if sync.offline and sync.interval != 1:
        raise InputError("sync.interval: has no meaning with sync.offline, where rollout never takes new weights")
    if not sync.streaming:
        return
    why = "has no meaning with sync.streaming, where rollout takes each version at once"
    refuse_changes(config, ["sync.interval", "sync.offline"], why)
    if config.rollout.searches:
        raise InputError(
            "sync.streaming: corrects for old weights by the probability with which each step was drawn, and the "
            f"proposer {config.rollout.proposer} has none. sync.offset alone overlaps rollout and learner"
        )
    learner_gpus = config.cluster.learner.gpus
    rollout_gpus = config.cluster.rollout.gpus
    if config.cluster.colocate is True or share_a_gpu(learner_gpus, rollout_gpus):
        raise InputError(SHARED_GPU_IN_STREAMING)


def share_a_gpu(first: float | str, second: float | str) -> bool:
    """Returns whether Ray may put two workers with these `gpus` on one. `auto` is not known yet."""
    if isinstance(first, str) or isinstance(second, str):
        return False
    return bool(first and second) and first + second <= 1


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
        refuse_changes(config, ["env"], "does nothing without env.agent, env.fn or env.tools")
        return
    if env.agent and (env.fn or env.tools):
        raise InputError("env.agent: takes the place of env.fn and env.tools; an agent sends its tools in its requests")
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
    if config.cluster.reference.on_learners is True:
        own = [f"cluster.reference.{key}" for key in ("workers", "cpus", "gpus", "resources")]
        refuse_changes(config, own, "does nothing with cluster.reference.on_learners, which starts no such worker")
    may_stay = [role for role in ROLES if role not in ("rollout", "environment")]
    if config.cluster.resident != "auto" and (unknown := set(config.cluster.resident) - set(may_stay)):
        raise InputError(f"cluster.resident: {min(unknown)!r} is not one of {', '.join(may_stay)}")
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
        refuse_changes(config, ["algorithm.overlong_share", "algorithm.importance_level"], why)
    corrections = {
        "importance_cap": algorithm.importance_cap not in (None, "auto"),
        "importance_band": bool(algorithm.importance_band),
        "weight": algorithm.weight == "importance_sampling",
    }
    for key, wanted in corrections.items():
        if wanted and (rollout.searches or algorithm.supervised):
            source = "given steps have" if algorithm.supervised else f"the proposer {rollout.proposer} has"
            raise InputError(
                f"algorithm.{key}: importance weights need the probability with which each step was drawn, "
                f"and {source} none"
            )


def _check_teacher(config: Config) -> None:
    reference = config.algorithm.reference
    if not reference.model or not reference.beta:
        raise InputError("algorithm.reference: distill needs the teacher as its `model`, and a `beta` above 0")
    if not config.rewards:
        why = "needs rewards, and this job distils without any"
        refuse_changes(config, ["rollout.tie_retries", "eval.pass_at", "algorithm.overlong_share"], why)
        if config.algorithm.advantage == "gae":
            raise InputError(f"algorithm.advantage: a critic {why}")


def _check_rewards(config: Config) -> None:
    if config.algorithm.distills:
        _check_teacher(config)
    elif not config.rewards and not config.algorithm.supervised:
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
