"""Which evaluation of a run is the best, by `run.keep_best`."""

import re
from collections.abc import Mapping
from typing import Any

from rlsys.config.schema import Config
from rlsys.errors import InputError

_LOWER_IS_BETTER = re.compile(
    r"loss/(total|value|regularizer)|(reference|text|visual)/divergence|(eval/(sampled/)?|rollout/)"
    r"(loss|mae|mse|lpips|repeated_frames|truncated|unscored|failed|timed_out|unfinished_images)(@\d+)?"
)


def best_metric(config: Config) -> str | None:
    """Returns the metric by which the best model is kept, or None where none is."""
    if config.run.keep_best != "auto":
        return config.run.keep_best
    if not config.data.eval:
        return None
    return "eval/reward" if config.has_weighted_reward else "eval/loss"


def is_lower_better(metric: str) -> bool:
    """Returns whether a metric is a loss, an error or a share of failures."""
    return bool(_LOWER_IS_BETTER.fullmatch(metric))


def require_evaluated(key: str, metric: str, row: Mapping[str, Any]) -> None:
    """Raises InputError, naming the config's `key`, if a row has an evaluation that lacks the `eval/` metric."""
    evaluated = [name for name in row if name.startswith("eval/")]
    if evaluated and metric.startswith("eval/") and metric not in evaluated:
        raise InputError(f"{key}: the evaluation has no {metric}; it has {', '.join(evaluated)}")


def is_new_best(config: Config, row: Mapping[str, Any], best: Mapping[str, Any] | None) -> bool:
    """Returns whether an evaluated row of metrics beats the `best` so far. Of equal ones, the earlier stays."""
    metric = best_metric(config)
    if config.run.keep_best not in ("auto", None):
        require_evaluated("run.keep_best", str(metric), row)
    if metric is None or row.get(metric) is None:
        return False
    if best is None or best["metric"] != metric:
        return True
    return row[metric] < best["value"] if is_lower_better(metric) else row[metric] > best["value"]
