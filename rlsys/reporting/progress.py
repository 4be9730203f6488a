"""What a job is doing and waiting for. It reports a wait that is far longer than usual, and keeps status.json."""

import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Literal, Self

from rlsys.config.run import RunConfig
from rlsys.runs.logs import Row
from rlsys.runs.status import RunStatus, State
from rlsys.utils.signals import StopRequest

Emit = Callable[[str, str], None]  # takes the kind of an event, and its message
Phase = Literal["start", "step", "eval", "save", "export"]

# A phase is slow after this many times its usual duration, but never before the least seconds.
SLOW_FACTOR = 3
LEAST_SLOW_SECONDS = 30.0
# While there is no usual duration yet.
_FIRST_SLOW_SECONDS = {"start": 60.0, "step": 60.0, "eval": 60.0, "save": 300.0, "export": 300.0}
STOP_GRACE_SECONDS = 10.0  # that a slow phase may go on, in a job that is asked to stop
_FIRST_RESOURCES_REPORT = 5.0  # seconds
_LONGEST_SILENCE = 1800.0  # seconds; up to this, the pause between reports doubles
_TICK_SECONDS = 0.5
_WRITE_SECONDS = 2.0  # between two versions of status.json in the same state
_RECENT = 50  # steps, from which the usual durations and the time left follow
_MOST_NAMED = 3  # of the things that a phase waits for


@dataclass(eq=False)
class _Clock:
    began: float = field(default_factory=lambda: time.monotonic(), kw_only=True)
    reported: float = field(default=0.0, kw_only=True)  # its age at the last report

    @property
    def seconds(self) -> float:
        return time.monotonic() - self.began

    def is_report_due(self, first: float) -> bool:
        """Returns True once after `first` seconds, and then after ever longer pauses."""
        due = max(first, self.reported + min(self.reported, _LONGEST_SILENCE))
        if self.seconds < due:
            return False
        self.reported = due if self.seconds < due + 1 else self.seconds
        return True


@dataclass(eq=False)
class Wait(_Clock):
    """One thing that the job waits for. Whoever waits keeps it up to date."""

    what: str  # it follows "waiting 60 s for"
    for_resources: bool = False  # the cluster has no room for it, which is reported whatever else goes on


@dataclass(eq=False)
class _RunningPhase(_Clock):
    phase: Phase
    step: int
    slow_after: float  # seconds
    has_usual: bool


class Progress:
    """Follows a job from a thread of its own, for as long as it is entered. It then records how the job ended."""

    def __init__(self, run: RunConfig, emit: Emit, stop: StopRequest | None = None) -> None:
        """Only a job that trains has a `stop`, and a status.json."""
        self.emit = emit
        self.status = RunStatus(run.shown_name, run.dir, steps=run.steps)
        self._run = run
        self._stop = stop
        self._phases: list[_RunningPhase] = []  # the innermost last
        self._waits: list[Wait] = []
        self._durations = defaultdict[str, deque[float]](lambda: deque(maxlen=_RECENT))
        self._step_ends = deque[float](maxlen=_RECENT)
        self._ended = threading.Event()
        self._thread = threading.Thread(target=self._watch, daemon=True)
        self._written: RunStatus | None = None
        self._written_at = 0.0
        self._has_failed_to_write = False

    def __enter__(self) -> Self:
        self._write(self.status)
        self._thread.start()
        return self

    def __exit__(self, _: object, failure: BaseException | None, __: object) -> None:
        self._ended.set()
        self._thread.join()
        if failure is None or isinstance(failure, KeyboardInterrupt):
            self._write(self.status.with_state("stopped" if failure else "finished"))
        else:
            self._write(self.status.with_state("failed", str(failure).strip().partition("\n")[0]))

    @contextmanager
    def phase(self, phase: Phase, step: int = 0) -> Iterator[None]:
        """Times the block, which is part of `step`, against its earlier durations."""
        earlier = sorted(self._durations[phase])
        slow_after = _FIRST_SLOW_SECONDS[phase]
        if earlier:
            # A high quantile: with sync.interval, steps of two lengths alternate.
            slow_after = max(LEAST_SLOW_SECONDS, SLOW_FACTOR * earlier[int(0.8 * (len(earlier) - 1))])
        running = _RunningPhase(phase, step, slow_after, has_usual=bool(earlier))
        self._phases.append(running)
        try:
            yield
        finally:
            self._phases.remove(running)
        self._durations[phase].append(running.seconds)

    @contextmanager
    def waiting_for(self, what: str) -> Iterator[Wait]:
        """Notes that the job waits for `what` during the block."""
        wait = Wait(what)
        self._waits.append(wait)
        try:
            yield wait
        finally:
            self._waits.remove(wait)

    def resume(self, step: int, rows: Iterable[Row]) -> None:
        """Goes to a checkpoint's `step`, and takes the usual durations from the `rows` of metrics.jsonl up to there."""
        status = replace(self.status, reward=None, eval_reward=None, idle=None, staleness=None)
        for row in rows:
            status = status.after(row)
            for phase in ("step", "eval"):
                if f"time/{phase}" in row:
                    self._durations[phase].append(row[f"time/{phase}"])
        self.status = replace(status, step=step)
        self._step_ends.clear()

    def step(self, row: Row) -> None:
        """Takes a new row of metrics.jsonl."""
        ends = self._step_ends
        ends.append(time.monotonic())
        # By the wall clock where it can, which counts evaluations and checkpoints too.
        pace = (ends[-1] - ends[0]) / (len(ends) - 1) if len(ends) > 1 else row.get("time/step")
        seconds_left = None if pace is None else round(pace * (self._run.steps - row["step"]))
        self.status = replace(self.status.after(row), seconds_left=seconds_left)

    def is_worth_waiting(self, grace: float = STOP_GRACE_SECONDS) -> bool:
        """Returns False once a job that was asked to stop should give up what it is doing.

        That is at once if it has trained nothing that it could save. A slow step or evaluation gets `grace` seconds
        more. Writing is never given up.
        """
        if self._stop is None or not self._stop():
            return True
        running = self._innermost()
        if running is None or running.phase == "start":
            return running is None and self._stop.training  # between two steps
        if running.phase in ("save", "export"):
            return True
        return min(running.seconds - running.slow_after, self._stop.seconds) < grace

    def look(self) -> None:
        """Emits the reports that are due, and brings status.json up to date."""
        running = self._innermost()
        waits = self._waits[:]
        lacking = [wait for wait in waits if wait.for_resources]
        for wait in lacking:
            if wait.is_report_due(_FIRST_RESOURCES_REPORT):
                self.emit("waiting", _waiting(wait.seconds, [wait]))
        detail = _waiting(lacking[0].seconds, lacking) if lacking else ""
        is_slow = running is not None and running.seconds >= running.slow_after
        if running and is_slow and not (lacking and running.phase == "start"):
            detail = self._describe(running, waits)
            if running.is_report_due(running.slow_after):
                self.emit("slow", detail)
        status = replace(self.status, state=self._state(running, is_slow, bool(lacking)), detail=detail)
        is_other_state = self._written is None or status.state != self._written.state
        if status != self._written and (is_other_state or time.monotonic() >= self._written_at + _WRITE_SECONDS):
            self._write(status)

    def _innermost(self) -> _RunningPhase | None:
        return next(iter(self._phases[-1:]), None)

    def _watch(self) -> None:
        while not self._ended.wait(_TICK_SECONDS):
            self.look()

    def _state(self, running: _RunningPhase | None, is_slow: bool, lacks_resources: bool) -> State:
        if self._stop and self._stop():
            return "stopping"
        if not (self._stop and self._stop.training):
            return "queued" if lacks_resources else "starting"
        return "stalled" if running and is_slow and running.has_usual else "running"

    def _describe(self, running: _RunningPhase, waits: list[Wait]) -> str:
        step = f"step {running.step}/{self._run.steps}"
        if running.phase == "start":
            return f"the start has taken {int(running.seconds)} s, and still needs {_named(waits)}"
        doing = {"step": "", "eval": "evaluating ", "save": "saving ", "export": "exporting "}[running.phase]
        return f"{doing}{step}: {_waiting(running.seconds, waits)}"

    def _write(self, status: RunStatus) -> None:
        if self._stop is None:
            return
        self._written = status
        self._written_at = time.monotonic()
        try:
            status.write()
        except OSError as error:
            if not self._has_failed_to_write:
                self._has_failed_to_write = True
                print(f"warning: the status could not be written, so `rlsys status` lags: {error}", flush=True)


def _waiting(seconds: float, waits: list[Wait]) -> str:
    return f"waiting {int(seconds)} s for {_named(waits)}"


def _named(waits: list[Wait]) -> str:
    """Returns the oldest of the `waits` in words."""
    more = f"; and {len(waits) - _MOST_NAMED} more" if len(waits) > _MOST_NAMED else ""
    return "; ".join(wait.what for wait in waits[:_MOST_NAMED]) + more or "the driver"
