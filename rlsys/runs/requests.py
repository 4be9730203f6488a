"""Asking a running job to scale or to stop, through files in its run folder."""

import asyncio
import json
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypedDict

from rlsys.errors import InputError, RunError
from rlsys.utils.files import write_json

_POLL_SECONDS = 0.5
PATIENCE_SECONDS = 120.0  # NFS may show a new file a minute late


class Request(TypedDict, total=False):
    """What a job is asked."""

    scale: dict[str, int]  # the numbers of workers, by role
    stop: bool


def new_request_id() -> str:
    """Returns a unique id. Requests are served in the order of their ids."""
    return f"{time.time_ns()}-{uuid.uuid4().hex[:8]}"


def answer_name(request_id: str) -> str:
    """Returns the name of the file in the run folder with which the job answers a request."""
    return f".ask-{request_id}.answer"


def await_answer(read_answer: Callable[[], bytes | None], run_dir: Path) -> None:
    """Waits until `read_answer` gives that file's content. Raises InputError with the job's reason if it refuses."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    while (answer := read_answer()) is None:
        if time.monotonic() > deadline:
            raise RunError(f"the job in {run_dir} did not answer within {PATIENCE_SECONDS:g} s")
        time.sleep(_POLL_SECONDS / 2)
    if refusal := json.loads(answer):
        raise InputError(refusal)


class Requests:
    """Both ends of a run folder's requests: a command asks, and the job serves."""

    def __init__(self, run_dir: Path) -> None:
        self._folder = run_dir

    def ask(self, request: Request) -> None:
        """Leaves a request in the folder, and waits for its answer as `await_answer` does."""
        answer = self._folder / answer_name(new_request_id())
        file = answer.with_suffix(".request")
        try:
            write_json(file, request)
            await_answer(lambda: answer.read_bytes() if answer.exists() else None, self._folder)
        finally:
            file.unlink(missing_ok=True)
            answer.unlink(missing_ok=True)

    async def serve(
        self,
        handle: Callable[[Request], None],
        from_elsewhere: Callable[[], dict[str, Request]],
        note: Callable[[str], None],
    ) -> None:
        """Answers requests with `handle` until it is cancelled: those in the folder, and those `from_elsewhere`, by id.

        `note` gets a warning if a file cannot be used.
        """
        while True:
            try:
                for request_id, request in sorted((self._take() | from_elsewhere()).items()):
                    refusal = None
                    try:
                        handle(request)
                    except InputError as error:
                        refusal = str(error)
                    write_json(self._folder / answer_name(request_id), refusal)
            except OSError as error:
                note(f"warning: a request to scale or stop could not be served: {error}")
            await asyncio.sleep(_POLL_SECONDS)

    def _take(self) -> dict[str, Request]:
        requests = {}
        for file in self._folder.glob(".ask-*.request"):
            with suppress(FileNotFoundError):  # the asker has given up
                requests[file.stem.removeprefix(".ask-")] = json.loads(file.read_bytes())
                file.unlink()
        return requests

    def clear(self) -> None:
        """Removes the requests and answers that an earlier job left behind."""
        for file in self._folder.glob(".ask-*"):
            file.unlink(missing_ok=True)
