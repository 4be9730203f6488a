"""Random streams, keyed by the run's seed and a place in the run. They have no state to save."""

from enum import IntEnum

import numpy as np


class Stream(IntEnum):
    """What a stream is for. The numbers are part of how a stored run resumes."""

    ORDER = 1
    REPLACEMENT = 2
    SAMPLING = 3
    EVALUATION = 4
    ADVANTAGE = 5
    ROWS = 6
    SUBSTITUTE = 7


def stream_seed(seed: int, stream: Stream, *place: int) -> int:
    """Returns a 64-bit seed that depends only on the run's seed, the stream, and a `place` such as a step."""
    key = np.random.SeedSequence(seed, spawn_key=(stream, *place))
    return int(key.generate_state(1, np.uint64)[0])
