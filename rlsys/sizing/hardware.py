"""The hardware that `rlsys check --gpus` plans for."""

import math
import re
from dataclasses import dataclass
from typing import Self

from rlsys.errors import InputError

GB = 2**30  # as the makers of GPUs count
NODE_GPUS = 8
MOST_GPUS = 4096


@dataclass(frozen=True)
class Hardware:
    """Equal GPUs, in nodes of up to NODE_GPUS."""

    gpus: int
    gpu_bytes: float
    node_bytes: float | None = None  # of main memory, if that is known

    @classmethod
    def parse(cls, text: str, node_gb: float | None = None) -> Self:
        """Reads a text such as `8x80`. Raises InputError for any other."""
        match = re.fullmatch(r"\s*(\d{1,9})\s*[x\u00d7*]\s*(\d{1,4}(?:\.\d+)?)\s*(g|gb|gib)?\s*", text.lower())
        if not match or not (0 < int(match[1]) <= MOST_GPUS and float(match[2])):
            raise InputError(f"--gpus: write up to {MOST_GPUS} GPUs and the GB of each, as in 8x80, not {text!r}")
        if node_gb is not None and not 0 < node_gb < math.inf:
            raise InputError(f"--host-gb: must be above 0, not {node_gb:g}")
        return cls(int(match[1]), float(match[2]) * GB, node_gb and node_gb * GB)

    @property
    def node_sizes(self) -> list[int]:
        """The number of GPUs on each node."""
        return [min(NODE_GPUS, self.gpus - first) for first in range(0, self.gpus, NODE_GPUS)]

    def __str__(self) -> str:
        nodes = len(self.node_sizes)
        memory = f" with {self.node_bytes / GB:g} GB of main memory" if self.node_bytes else ""
        return f"{self.gpus} x {self.gpu_bytes / GB:g} GB, on {nodes} node{'s' * (nodes > 1)}{memory}"
