"""What happens to a job apart from its steps: restarts, waits, changes of scale."""

from dataclasses import dataclass
from datetime import UTC, datetime

from rlsys.config import Config
from rlsys.config.secrets import find_secrets, without_secrets
from rlsys.reporting.terminal import Terminal
from rlsys.runs.logs import EVENTS, Logs


@dataclass(frozen=True)
class Events:
    config: Config
    terminal: Terminal
    logs: Logs | None = None

    def __call__(self, kind: str, message: str) -> None:
        message = without_secrets(message, find_secrets(self.config))
        self.terminal.say(message if kind == "note" else f"{kind}: {message}")
        if self.logs:
            now = datetime.now(UTC).isoformat(timespec="seconds")
            self.logs.append(EVENTS, [{"time": now, "event": kind, "message": message}])
