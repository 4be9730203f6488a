"""`run.early_stop`, and the names of the metrics that it may go by."""

import pytest

from rlsys import InputError
from rlsys.config.run import EarlyStopConfig
from rlsys.training.finishing import EarlyFinish
from rlsys.training.plan import make_plan


@pytest.mark.parametrize(
    ("settings", "values", "last"),
    [
        ({"metric": "eval/reward", "target": 0.5}, [0.1, None, 0.5, 0.9], 2),
        ({"metric": "eval/loss", "target": 0.5}, [0.9, 0.6, 0.4], 2),
        ({"metric": "eval/reward", "patience": 2}, [0.1, 0.3, 0.3, 0.4, 0.2, None, 0.4, 0.9], 6),
        ({"metric": "rollout/length", "patience": 1, "lower_is_better": True}, [9, 8, 7, 8], 3),
        ({"metric": "text/divergence", "target": 0.05}, [0.9, 0.04], 1),
        ({"metric": "grad_norm", "patience": 1}, [1, float("nan"), 2], None),
    ],
)
def test_the_row_at_which_a_run_finishes(settings, values, last):
    rows = [{settings["metric"]: value} for value in values]
    reasons = [EarlyFinish(EarlyStopConfig(**settings), rows[: count + 1]).reason for count in range(len(rows))]
    assert next((index for index, reason in enumerate(reasons) if reason), None) == last


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("run.early_stop={metric: reward/maen, target: 1}", "has no metric reward/maen; it has reward/mean"),
        ("run.early_stop={metric: eval/reward, target: 1}", "has no metric eval/reward, as it has no data.eval"),
        ("run.early_stop={metric: source/a/reward, patience: 1}", "has no metric source/a/reward"),
        ("run.early_stop={metric: visual/logprob, patience: 1}", "has no metric visual/logprob"),
        ("run.early_stop={metric: text/entropy, patience: 1}", "has no metric text/entropy"),
        ("run.early_stop.metric=reward/mean", "needs a metric, and a target or a patience"),
    ],
)
def test_a_metric_that_the_job_lacks_is_refused_before_it_starts(configure, override, message):
    with pytest.raises(InputError, match=message):
        make_plan(configure(override))
