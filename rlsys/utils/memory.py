"""How much main memory this process may use. In a container, that is less than its machine has."""

import math
from pathlib import Path

import psutil

CGROUP = Path("/sys/fs/cgroup")
# For versions 2 and 1: the files of the limit and the statistics, and the statistic of memory that cannot be dropped.
_FILES = (("memory.max", "memory.stat", "anon"), ("memory/memory.limit_in_bytes", "memory/memory.stat", "total_rss"))


def total_memory() -> float:
    """Returns the bytes of the machine, or the container's limit if that is lower."""
    return min(psutil.virtual_memory().total, _container()[0])


def available_memory() -> float:
    """Returns the bytes that can still be allocated."""
    limit, used = _container()
    return min(psutil.virtual_memory().available, limit - used)


def _container() -> tuple[float, int]:
    """Returns the container's limit and its use, in bytes."""
    for limit_file, statistics_file, held in _FILES:
        if (CGROUP / limit_file).exists() and (limit := (CGROUP / limit_file).read_text().strip()) != "max":
            file = CGROUP / statistics_file
            statistics = dict(map(str.split, file.read_text().splitlines())) if file.exists() else {}
            return int(limit), int(statistics.get(held, 0)) + int(statistics.get("shmem", 0))
    return math.inf, 0
