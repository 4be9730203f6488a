"""What happens to a job apart from its steps: restarts, waits, changes of scale or of its inputs."""

from dataclasses import dataclass
from datetime import UTC, datetime

from rlsys.reporting.terminal import Terminal
from rlsys.runs.logs import EVENTS, Logs


@dataclass(frozen=True)
class Events:
    terminal: Terminal
    logs: Logs | None = None

    def __call__(self, kind: str, message: str, step: int | None = None) -> None:
        """Shows and logs an event. `step` is the last one that was trained before it, where that matters."""
        self.terminal.say(message if kind == "note" else f"{kind}: {message}")
        if self.logs:
            row = {"time": datetime.now(UTC).isoformat(timespec="seconds"), "event": kind, "message": message}
            self.logs.append(EVENTS, [row if step is None else row | {"step": step}])
