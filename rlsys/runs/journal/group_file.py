"""A worker's side of the journal: what has finished of one group."""

import asyncio
import hashlib
from dataclasses import replace
from pathlib import Path
from typing import Generic, TypeVar

from rlsys.runs.journal.records import append_record, recover_records
from rlsys.trajectory import Failure, Group
from rlsys.utils.files import sync

T = TypeVar("T")

FAILED = ".failed"  # the suffix of a group's second file. Failures are apart, so that they can be forgotten unread


class GroupFile(Generic[T]):
    """The finished parts of a group, by number: its episodes, or the whole of it. Without a `path` it keeps nothing.

    Only one worker may have it open at a time.
    """

    def __init__(self, path: Path | None) -> None:
        self.earlier: dict[int, T] = {}  # those that it held when it was opened
        self._path = path
        self._checksums: dict[int, bytes] = {}
        self._notes: list[str] = []
        for file in (path, path.with_suffix(FAILED)) if path else ():
            records, is_whole = recover_records(file)
            if not is_whole:
                self._notes.append(f"{file} had a record that was not whole, so that work is done again.")
            for checksum, (number, part) in records:
                self.earlier.setdefault(number, part)
                self._checksums.setdefault(number, checksum)

    async def add(self, number: int, part: T) -> None:
        """Writes a part that has just finished, and waits for the disk."""
        if self._path:
            file = self._path.with_suffix(FAILED) if isinstance(part, Failure) else self._path
            self._checksums[number] = append_record(file, [number, part])
            await asyncio.to_thread(sync, file)

    def stamped(self, group: Group) -> Group:
        """Returns the `group` that the parts add up to, with its receipt."""
        if self._path is None:
            return group
        checksums = b"".join(checksum for _, checksum in sorted(self._checksums.items()))
        return replace(
            group,
            receipt=f"{self._path.stem}-{hashlib.sha256(checksums).hexdigest()[:16]}",
            # Earlier parts may come from weights that have since been trained again, on other rewards.
            exact_logprobs=group.exact_logprobs and not self.earlier,
            notes=(*group.notes, *self._notes),
        )
