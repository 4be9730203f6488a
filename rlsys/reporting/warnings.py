"""What is going wrong in a run, in plain words."""

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

WINDOW = 5  # steps

# Each metric has a limit, and a message into which its mean is formatted.
_RULES = {
    "reward/tied_groups": (
        0.9,
        "in {:.0%} of the groups all rewards tie, and those teach nothing. The task is solved, too hard, or the reward "
        "is too coarse; look at the samples, or raise rollout.group_size or temperature",
    ),
    "rollout/truncated": (
        0.5,
        "{:.0%} of the completions are cut off; raise rollout.max_new_tokens, or with turns the limits under env",
    ),
    "rollout/unfinished_images": (0.5, "{:.0%} of the trajectories stop inside an image; raise rollout.max_new_tokens"),
    "rollout/collapsed_groups": (
        0.5,
        "in {:.0%} of the groups all candidates are equal. Unless the task is solved, raise rollout.temperature, or "
        "with grouped_beam rollout.diversity_penalty",
    ),
    "policy/logprob_gap": (
        0.1,
        "sampler and learner disagree by {:.2g} in log-probability on the same weights, which algorithm.importance_cap "
        "corrects only in part; set model.precision=fp32",
    ),
}


def warnings_of(rows: Sequence[Mapping[str, Any]], *, preset: str | None, advantage: str | None) -> dict[str, str]:
    """Returns a warning by metric, where its mean in the last WINDOW training rows of metrics.jsonl is too high."""
    learns_from_ties = preset == "distill" or advantage == "gae"  # a teacher or a critic needs no differences
    rows = [row for row in rows if "rollout/length" in row][-WINDOW:]
    warnings = {}
    for key, (limit, message) in _RULES.items():
        if learns_from_ties and key in ("reward/tied_groups", "rollout/collapsed_groups"):
            continue
        # The gap shows a disagreement only in steps where sampler and learner had the same weights.
        usable_rows = [row for row in rows if key != "policy/logprob_gap" or not row["policy/staleness"]]
        values = [row[key] for row in usable_rows if row.get(key) is not None]
        if values and fmean(values) > limit:
            warnings[key] = message.format(fmean(values))
    return warnings
