"""Two processes that are the ranks of one learner."""

import os
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
from torch.multiprocessing import spawn

from rlsys.learner.engine import Rendezvous


def on_two_ranks(check, *arguments):
    """Calls `check(rendezvous, *arguments)` in each, and raises what either raises."""
    with tempfile.TemporaryDirectory() as folder:
        spawn(_rank, (str(Path(folder, "store")), check, arguments), nprocs=2)


def _rank(rank, store, check, arguments):
    torch.set_num_threads(1)
    check(Rendezvous(store, rank, 2), *arguments)
    dist.barrier()
    # Gloo's threads can abort a Python that shuts down while they still hold a tensor.
    os._exit(0)
