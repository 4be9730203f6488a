"""A real job through Ray, whose actors note when they run the model, and how much memory they have taken."""

import json
import resource
import time
import zlib
from contextlib import ExitStack
from importlib import import_module
from itertools import pairwise
from pathlib import Path
from pkgutil import resolve_name
from unittest.mock import patch

import psutil

import rlsys
from rlsys.cluster.roles import ROLES

# By role, the calls that run the model (1), and the calls inside those that do not (-1).
CALLS = {
    "rollout": {
        "rollout.engines.torch.token_loop:TokenLoop.step": 1,
        "rollout.completions:Completions.trajectory": -1,
    },
    "reference": {"reference.worker:ReferenceWorker.score": 1, "model.policy:Policy.pack": -1},
    "learner": {"learner.update:Update.accumulate": 1, "learner.engine:ZeroEngine.step": 1},
}


def scatter(completion_ids, **_):
    """A reward that differs within every group, and costs nothing."""
    return [zlib.crc32(str(ids).encode()) / 2**32 for ids in completion_ids]


def train(config, scratch):
    """A row for each step but the first, from the end of the step before it, so that logging counts too.

    `model` is the time in the model and the optimiser, `driver` the driver's CPU time, and `memory` the bytes by which
    the peaks of the driver and of the actors with a model have risen since they started.
    """
    from rlsys.reporting.recorder import Recorder

    import_module("rlsys.training.run")
    notes, ends, record, idle = scratch / "calls.jsonl", [], Recorder.step, _resident()

    def recording(recorder, row, *more):
        record(recorder, row, *more)
        ends.append((time.monotonic(), time.process_time(), _peak() - idle, row))

    with ExitStack() as patches, patch.object(Recorder, "step", recording):
        for role in CALLS:
            patches.enter_context(patch.object(ROLES[role], "actor", _observed(role, notes)))
        rlsys.train(config | {"rewards": [{"fn": f"{__file__}:scatter"}]})
    calls, rows, risen = map(json.loads, notes.read_text().splitlines()), [], {}
    waiting = sorted(calls, reverse=True)
    for (began, cpu_before, _, _), (ended, cpu, memory, row) in pairwise(ends):
        model = 0
        while waiting and waiting[-1][0] < ended:
            start, seconds, role, risen[role] = waiting.pop()
            model += seconds * (start > began)
        times = {"seconds": ended - began, "model": model, "driver": cpu - cpu_before}
        rows.append(row | times | {"memory": memory + sum(risen.values())})
    return rows


def _observed(role, notes):
    idle = []  # the worker's memory, once it has started

    class Observed(ROLES[role].actor):
        def start(self, *arguments):
            # Before the worker is made, as an engine keeps its loop's `step`.
            for name, sign in CALLS[role].items():
                owner, _, method = name.rpartition(".")
                _note_calls(resolve_name(f"rlsys.{owner}"), method, sign, role, notes, idle)
            started = super().start(*arguments)
            idle.append(_resident())
            return started

    return Observed


def _note_calls(owner, method, sign, role, notes, idle):
    function = getattr(owner, method)

    def noted(*arguments, **options):
        start = time.monotonic()
        result = function(*arguments, **options)
        if idle:
            with Path(notes).open("a") as file:
                file.write(json.dumps([start, sign * (time.monotonic() - start), role, _peak() - idle[0]]) + "\n")
        return result

    setattr(owner, method, noted)


def _resident():
    return psutil.Process().memory_info().rss


def _peak():
    return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
