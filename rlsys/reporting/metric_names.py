"""The names of the metrics that a job will log, so that a setting which names another is refused before it starts."""

from difflib import get_close_matches

from rlsys.config.schema import Config
from rlsys.errors import InputError
from rlsys.trajectory import TEXT, VISUAL

_OF_A_STEP = ["loss/total", "loss/surrogate", "reference/divergence", "grad_norm", "lr", "skipped_updates"]
_OF_A_STEP += [f"policy/{name}" for name in ("approx_kl", "logprob", "computed_tokens", "steps")]
_OF_A_STEP += [f"time/{name}" for name in ("step", "wait", "learn", "publish", "reference")]
_OF_A_KIND = ("steps", "ratio_mean", "clip_fraction", "logprob", "surrogate", "divergence")
_OF_GENERATING = [f"policy/{name}" for name in ("logprob_gap", "staleness", "staleness_max", "importance_weight")]
_OF_GENERATING += [f"rollout/{name}" for name in ("distinct", "collapsed_groups", "difference", "replaced_groups")]
_OF_GENERATING += ["rollout/prefilled", "sync/bytes", "time/rollout", "time/reward", "time/rollout_idle"]


def check_metric_names(config: Config) -> None:
    """Raises InputError if `run.keep_best` or `run.early_stop` names a metric that the job does not have."""
    named = {"run.keep_best": config.run.keep_best, "run.early_stop.metric": config.run.early_stop.metric}
    for key, metric in named.items():
        if metric and metric != "auto" and not may_log(config, metric):
            similar = get_close_matches(metric, metric_names(config), n=5, cutoff=0.5)
            hint = f"; it has {', '.join(similar)} and others" if similar else ""
            if metric.startswith("eval/") and not config.data.eval:
                hint = ", as it has no data.eval"
            raise InputError(f"{key}: this job has no metric {metric}{hint}")


def may_log(config: Config, metric: str) -> bool:
    """Returns whether the job has this metric, or a reward of the user's may log it under its own name."""
    names = metric_names(config)
    by_users = [reward.name for reward in config.rewards if ":" in reward.fn or reward.fn.endswith(".py")]
    parents = [f"{section}/{name}" for section in ("reward", "eval", "eval/sampled") for name in by_users]
    return metric in names or any(parent in names and metric.startswith(f"{parent}/") for parent in parents)


def metric_names(config: Config) -> list[str]:
    """Returns the keys that a row of the job's metrics.jsonl may have, apart from controls and rewards' own metrics."""
    algorithm = config.algorithm
    optional = {
        "loss/regularizer": algorithm.has_regularizer or ":" in algorithm.surrogate,
        "loss/value value_lr": algorithm.advantage == "gae",
        "policy/entropy": algorithm.entropy_coef,
        "policy/importance_masked": algorithm.importance_band,
        "groups/running groups/finished time/wait_for_slow": config.sync.streaming,
        "data/retired": config.data.retire_after,
        "time/eval": config.data.eval,
    }
    kinds = [TEXT] * config.kind.writes_text + [VISUAL] * config.kind.has_extra_heads
    of_a_kind = [*_OF_A_KIND, *["entropy"] * bool(algorithm.entropy_coef)]
    names = [*_OF_A_STEP, *(f"{kind}/{name}" for kind in kinds for name in of_a_kind)]
    names += [name for spelled, applies in optional.items() if applies for name in spelled.split()]
    if not algorithm.supervised:
        names += [*_OF_GENERATING, *(f"rollout/{name}" for name in _of_trajectories(config))]
        of_rewards = ["mean", "std", "group_best", "group_std", "tied_groups", *_of_rewards(config)]
        names += [f"reward/{name}" for name in of_rewards if config.rewards]
        sources = [source.name for source in config.data.sources("train") if source.name and source.weight]
        names += [f"source/{source}/{name}" for source in sources for name in ("reward", "length", "groups")]
    return names + (_of_evaluation(config) if config.data.eval else [])


def _of_evaluation(config: Config) -> list[str]:
    measures = config.kind.measures
    held_out = [*["reward"] * bool(config.rewards), *_of_rewards(config), *_of_trajectories(config), *measures]
    held_out += [f"{name}@{horizon}" for name in measures for horizon in config.eval.horizons]
    names = [*held_out, *(f"pass@{k}" for k in config.eval.pass_at)]
    names += [f"source/{source.name}/reward" for source in config.data.sources("eval") if source.name and source.weight]
    names += ["loss"] * (config.algorithm.supervised or config.algorithm.distills)
    if config.eval_samples:
        names += [f"sampled/{name}" for name in (*held_out, "group_best", "group_std")]
    return [f"eval/{name}" for name in names]


def _of_rewards(config: Config) -> list[str]:
    names = [str(reward.name) for reward in config.rewards]
    return ["unscored", *names, *(f"unscored/{name}" for name in names if len(names) > 1)]


def _of_trajectories(config: Config) -> list[str]:
    names = ["length", "truncated", "failed"]
    names += ["turns", "segments", "timed_out"] * config.env.is_on
    return names + ["images", "unfinished_images"] * config.kind.has_extra_heads
