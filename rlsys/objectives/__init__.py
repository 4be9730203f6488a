"""Objectives as plain tensor functions. They need torch alone; docs/objectives.md has the formulas.

Tensors hold steps without padding: [steps, factors] for log-probabilities, [steps] for the rest.
"""

from rlsys.objectives.advantages import (
    batch_standardized,
    gae,
    group_balanced,
    group_centered,
    group_normalized,
    leave_one_out,
)
from rlsys.objectives.distributions import StepScores, sampled_divergence, score_logits
from rlsys.objectives.loss import Objective, StepTargets, step_weights, trajectory_means, value_loss
from rlsys.objectives.statistics import Statistics
from rlsys.objectives.surrogates import Surrogate, SurrogateTerms, cispo, clipped, rec, sapo

__all__ = [
    "Objective",
    "Statistics",
    "StepScores",
    "StepTargets",
    "Surrogate",
    "SurrogateTerms",
    "batch_standardized",
    "cispo",
    "clipped",
    "gae",
    "group_balanced",
    "group_centered",
    "group_normalized",
    "leave_one_out",
    "rec",
    "sampled_divergence",
    "sapo",
    "score_logits",
    "step_weights",
    "trajectory_means",
    "value_loss",
]
