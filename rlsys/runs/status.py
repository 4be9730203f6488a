"""status.json: what a job says of itself while it runs, and how it ended."""

from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import Literal, Self

from rlsys.runs.folder import RunFolder
from rlsys.runs.logs import EVENTS, METRICS, Row
from rlsys.utils.files import write_json
from rlsys.utils.formats import STATUS_FORMAT, parse_versioned
from rlsys.utils.redaction import redact

STATUS = "status.json"

# `killed` is never written. A reader concludes it, where a job has ended without saying how.
State = Literal["starting", "queued", "running", "stalled", "stopping", "finished", "stopped", "failed", "killed"]
_ENDED = ("finished", "stopped", "failed", "killed")


@dataclass(frozen=True)
class RunStatus:
    """A run's state and progress at one moment."""

    name: str
    run_dir: str
    state: State = "starting"
    step: int = 0
    steps: int | None = None
    reward: float | None = None  # `reward/mean` of that step
    eval_reward: float | None = None  # of the last evaluation
    seconds_left: float | None = None
    workers: dict[str, list[int]] = field(default_factory=dict)  # by role: how many are ready, and how many wanted
    episodes: int = 0  # in flight
    groups: list[int] | None = None  # in streaming: how many are running, and how many have finished and wait
    awaited_prompt: str | None = None  # that of a slow group, without which the learner cannot go on
    idle: list[float] | None = None  # the shares of the last step in which the learner waited, and in which rollout did
    staleness: list[float] | None = None  # of that step's tokens, in versions: the mean and the most
    detail: str = ""  # what it waits for, or why it failed
    job: str | None = None  # Ray's id of the driver's job

    @classmethod
    def parse(cls, text: bytes, run_dir: Path) -> Self:
        """Returns the status in the `text` of a run's file. Raises InputError if that is damaged or too new."""
        content = parse_versioned(text, run_dir / STATUS, STATUS_FORMAT)
        return cls(**{spec.name: content[spec.name] for spec in fields(cls) if spec.name in content})

    @classmethod
    def of(cls, folder: RunFolder) -> Self:
        """Returns the present status of the run in a folder that this machine sees."""
        is_running = folder.is_running()  # first, since a job says how it ended before it lets go of the folder
        if (file := folder.path / STATUS).exists():
            status = cls.parse(file.read_bytes(), folder.path)
        else:
            status = cls._from_logs(folder)
        if is_running == status.has_ended:
            return status.with_state("starting" if is_running else "killed")
        return status

    @classmethod
    def _from_logs(cls, folder: RunFolder) -> Self:
        """For a folder of release 0.1, or one that `rlsys fetch` has made."""
        steps = folder.stored_setting("run.steps")
        exported = (folder.record() or {})["exported_step"]
        is_early = any(
            event["event"] == "finished" and event.get("step") == exported for event in folder.logs.rows(EVENTS)
        )
        state: State = "finished" if exported == steps or is_early else "stopped"
        status = cls(folder.stored_setting("run.name") or folder.path.resolve().name, str(folder.path), state, 0, steps)
        for row in folder.logs.rows(METRICS):
            status = status.after(row)
        return status

    @property
    def has_ended(self) -> bool:
        return self.state in _ENDED

    def after(self, row: Row) -> Self:
        """Returns the status with the step, the rewards, the waits and the staleness of a row of metrics.jsonl."""
        eval_reward = row.get("eval/reward", self.eval_reward)
        status = replace(self, step=row["step"], reward=row.get("reward/mean"), eval_reward=eval_reward)
        if "time/rollout_idle" not in row:
            return status
        idle = [row[key] / row["time/step"] for key in ("time/wait", "time/rollout_idle")]
        return replace(status, idle=idle, staleness=[row["policy/staleness"], row["policy/staleness_max"]])

    def with_state(self, state: State, detail: str = "") -> Self:
        """Returns the status of the same progress, for a job that has no workers: it has ended, or not yet begun."""
        without_work = replace(self, workers={}, episodes=0, groups=None, awaited_prompt=None, seconds_left=None)
        return replace(without_work, state=state, detail=detail)

    def write(self) -> None:
        """Replaces the file in the run's folder."""
        write_json(Path(self.run_dir, STATUS), {"format_version": STATUS_FORMAT, **redact(asdict(self))})
