"""A run as the commands that watch, steer and fetch it see it, wherever it is."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from rlsys.errors import InputError
from rlsys.runs.folder import RECORD, RunFolder
from rlsys.runs.requests import Request, Requests
from rlsys.runs.status import RunStatus
from rlsys.utils.formats import RUN_FORMAT, parse_versioned


class RunView(ABC):
    """A run's files, and its job. Paths are relative to the run folder, `path`, which may be on other machines."""

    path: Path
    job: str | None = None  # its id, where that is known

    @abstractmethod
    def status(self) -> RunStatus:
        """Returns the run's present status."""

    @abstractmethod
    def files(self, pattern: str) -> list[str]:
        """Returns the paths of the files that match a glob `pattern`."""

    @abstractmethod
    def chunks(self, file: str) -> Iterator[bytes]:
        """Yields a file's content, piece by piece."""

    @abstractmethod
    def ask(self, request: Request) -> None:
        """Has the running job serve a request. Raises InputError with its reason if it refuses."""

    def stop(self) -> None:
        """Asks the running job to stop, and returns at once."""
        self.ask({"stop": True})

    def read(self, file: str) -> bytes | None:
        """Returns a small file's content, or None if there is no such file."""
        return b"".join(self.chunks(file)) if self.files(file) else None

    def record(self) -> dict[str, Any] | None:
        """Returns what run.json holds, or None where that cannot be reached or no run has started."""
        text = self.read(RECORD)
        return None if text is None else parse_versioned(text, self.path / RECORD, RUN_FORMAT)

    def require_running(self) -> None:
        """Raises InputError if the run's job has ended."""
        if (status := self.status()).has_ended:
            whose = f"the job {self.job}" if self.job else "the run"
            raise InputError(f"no job is running in {self.path}: {whose} is {status.state}, at step {status.step}")


class FolderView(RunView):
    """A run whose folder this machine sees."""

    def __init__(self, folder: RunFolder) -> None:
        self.path = folder.path
        self._folder = folder

    def status(self) -> RunStatus:
        return RunStatus.of(self._folder)

    def files(self, pattern: str) -> list[str]:
        return sorted(file.relative_to(self.path).as_posix() for file in self.path.glob(pattern) if file.is_file())

    def chunks(self, file: str) -> Iterator[bytes]:
        with (self.path / file).open("rb") as stream:
            yield from iter(partial(stream.read, 1 << 20), b"")

    def ask(self, request: Request) -> None:
        Requests(self.path).ask(request)
