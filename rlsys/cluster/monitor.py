"""A job's events, its metrics as Ray exports them, and the bound on its restarts."""

import asyncio
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import ray
from ray.util.metrics import Gauge

from rlsys.config.schema import Config
from rlsys.errors import RunError
from rlsys.reporting.metrics import measured
from rlsys.reporting.progress import Progress
from rlsys.trajectory import Backlog

# By gauge, the key of metrics.jsonl that it follows.
_FOLLOWED = {
    "step": "step",
    "reward": "reward/mean",
    "eval_reward": "eval/reward",
    "eval_unscored": "eval/unscored",
    "divergence": "reference/divergence",
    "grad_norm": "grad_norm",
    "staleness": "policy/staleness",
    "staleness_max": "policy/staleness_max",
}
_OTHERS = {
    "tokens_per_second": ("Generated tokens that are trained in a second", ()),
    "phase_seconds": ("Wall time of the last step's phases", ("phase",)),
    "workers": ("Workers that are ready for work", ("role",)),
    "restarts": ("Restarts since the job began", ("role",)),
}


class Monitor:
    """Emits events, keeps the gauges current, and counts restarts."""

    def __init__(self, config: Config, progress: Progress) -> None:
        self._config = config
        self.progress = progress
        self.emit = progress.emit
        self._furthest_step = -1
        self._notes = set[str]()
        self._restarts = Counter[str]()  # by role
        self._restarts_since_step = Counter[str]()  # by worker
        self._episodes = Counter[str]()  # by worker
        self._values: dict[tuple[str, tuple[tuple[str, str], ...]], float] = {}
        self._tags = {"run": config.run.shown_name, "JobId": ray.get_runtime_context().get_job_id()}
        gauges = {name: (f"{key} of the last step", ()) for name, key in _FOLLOWED.items()} | _OTHERS
        self._gauges = {name: Gauge(f"rlsys_{name}", doc, (*self._tags, *tags)) for name, (doc, tags) in gauges.items()}

    def step(self, row: Mapping[str, Any]) -> None:
        """Sets the gauges and the progress from a row of metrics.jsonl."""
        self.progress.step(row)
        row = measured(row, self._config.algorithm.reference.beta)
        if row["step"] > self._furthest_step:
            self._furthest_step = row["step"]
            self._restarts_since_step.clear()
        for name, key in _FOLLOWED.items():
            if row.get(key) is not None:
                self._set(name, row[key])
            elif key in row:
                self._values.pop((name, ()), None)  # or an earlier step's value would pass for this one's
        for key in row:
            if key.startswith("time/"):
                self._set("phase_seconds", row[key], phase=key.removeprefix("time/"))
        if row.get("rollout/length") is not None:
            trajectories = self._config.data.prompts_per_step * self._config.rollout.group_size
            self._set("tokens_per_second", row["rollout/length"] * trajectories / row["time/step"])

    def note(self, message: str) -> None:
        """Emits a note once, however many workers report it."""
        self.emit_once(message, "note", message)

    def emit_once(self, subject: str, event: str, message: str) -> None:
        """Emits an event, unless there has been one on the same `subject`."""
        if subject not in self._notes:
            self._notes.add(subject)
            self.emit(event, message)

    def ready(self, role: str, workers: int, wanted: int) -> None:
        """Records how many workers of a role are ready, and how many the job wants."""
        status = self.progress.status
        self.progress.status = replace(status, workers=status.workers | {role: [workers, wanted]})
        self._set("workers", workers, role=role)
        self._set("restarts", self._restarts[role], role=role)

    def episodes(self, worker: str, count: int) -> None:
        """Records how many episodes a worker is playing."""
        self._episodes[worker] = count
        self.progress.status = replace(self.progress.status, episodes=self._episodes.total())

    def backlog(self, backlog: Backlog, awaited_prompt: str | None) -> None:
        """Records a streaming run's groups, and the prompt of a slow one for which the learner waits."""
        groups = [backlog.running, backlog.finished]
        self.progress.status = replace(self.progress.status, groups=groups, awaited_prompt=awaited_prompt)

    def losses(self, worker: str) -> int:
        """Returns how often a worker has been restarted since the run last reached a new step."""
        return self._restarts_since_step[worker]

    def restart(self, role: str, who: str, cause: str, remedy: str) -> None:
        """Counts and emits a restart. Raises RunError once `who` has had too many without the run getting further."""
        most = self._config.cluster.max_restarts
        if self._restarts_since_step[who] >= most:
            raise RunError(f"{cause}, after {most} restarts with no new step (cluster.max_restarts)")
        self._restarts_since_step[who] += 1
        self._restarts[role] += 1
        self._set("restarts", self._restarts[role], role=role)
        self.emit("restart", f"{cause}; {remedy}")

    async def export(self) -> None:
        """Sets every gauge each second until cancelled, since Ray drops one that is not set between two reports."""
        while True:
            for (name, tags), value in self._values.items():
                self._gauges[name].set(value, self._tags | dict(tags))
            await asyncio.sleep(1)

    def _set(self, name: str, value: float, **tags: str) -> None:
        self._values[name, tuple(tags.items())] = float(value)
