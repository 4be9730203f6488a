"""How different the candidates of a group are. Equal ones get equal rewards, and teach nothing."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from rlsys.rollout.proposers.search import NO_TOKEN
from rlsys.trajectory import Trajectory


def diagnose(trajectories: Sequence[Trajectory], search_scores: np.ndarray | None, *, frames: bool) -> dict[str, Any]:
    """Returns a group's `differences` and log-probability sums. Its trajectories must have one kind of step.

    With `frames`, each segment is a frame, and the differences are also counted for each frame.
    """
    steps = [
        [part for segment in trajectory.segments for part in segment.steps.values()] for trajectory in trajectories
    ]
    tokens = [np.concatenate([part.choices[:, 0] for part in row]) for row in steps]
    result = differences(tokens, len(steps[0]) if frames else None)
    result["model_log_scores"] = [sum(float(part.logprobs.sum(dtype=np.float64)) for part in row) for row in steps]
    return result if search_scores is None else result | {"search_scores": search_scores.tolist()}


def differences(sequences: Sequence[np.ndarray], frames: int | None = None) -> dict[str, Any]:
    """Returns statistics of how token sequences differ. A pair is compared over the longer one's positions."""
    lengths = np.array([len(sequence) for sequence in sequences])
    tokens = np.full((len(lengths), lengths.max()), NO_TOKEN)
    tokens[np.arange(lengths.max()) < lengths[:, None]] = np.concatenate(sequences)
    # A row at a time: all pairs at once would take gigabytes for the groups of pass@k.
    rows = range(len(tokens))
    shares = np.concatenate(
        [(tokens[row] != tokens[row + 1 :]).sum(1) / lengths[row + 1 :].clip(min=lengths[row]) for row in rows]
    )
    differing = (tokens != tokens[0]).any(0)
    result = {
        "unique_trajectories": len({row.tobytes() for row in tokens}),
        "pairwise_token_difference_fraction": shares.tolist(),
        "mean_pairwise_token_difference_fraction": float(shares.mean()) if len(shares) else 0.0,
        "different_token_positions": int(differing.sum()),
    }
    if frames is not None:
        result["different_positions_per_frame"] = differing.reshape(frames, -1).sum(1).tolist()
    return result
