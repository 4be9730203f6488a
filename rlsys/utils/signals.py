"""Ctrl-C and SIGTERM, which ask a run to save and stop."""

import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType


class Stopped(KeyboardInterrupt):
    """A signal ended the run."""

    def __init__(self, number: int, message: str) -> None:
        super().__init__(message)
        self.number = number


class StopRequest:
    """Records Ctrl-C and SIGTERM. Calling it returns whether one has asked the run to save and stop."""

    def __init__(self) -> None:
        self.number: int | None = None
        self.training = False  # while it is not, there is nothing to save, and a signal stops at once
        self._asked_at = 0.0

    def __call__(self) -> bool:
        return self.number is not None

    @property
    def seconds(self) -> float:
        """The time since the run was first asked to stop."""
        return time.monotonic() - self._asked_at

    def ask(self, number: int = signal.SIGTERM) -> None:
        """Asks the run to stop, as the signal `number` does."""
        if self.number is None:
            self._asked_at = time.monotonic()
            self.number = number

    @contextmanager
    def listening(self) -> Iterator[None]:
        """Notes a first signal. A second Ctrl-C stops at once; a second SIGTERM is usually the first one, relayed."""
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        previous_handlers = {number: signal.signal(number, self._handle) for number in (signal.SIGINT, signal.SIGTERM)}
        try:
            yield
        finally:
            for number, handler in previous_handlers.items():
                signal.signal(number, handler)

    def _handle(self, number: int, _: FrameType | None) -> None:
        if self.training and self.number is None:
            self.ask(number)
            os.write(2, b"\nSaving after this step. Press Ctrl-C to stop at once.\n")
        elif number == signal.SIGINT or self.number is None:
            raise Stopped(number, "Stopped at once. The same command resumes from the last checkpoint.")
