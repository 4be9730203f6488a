"""The driver's side of the journal. It names the workers' files without reading them, and keeps one of its own.

A group is known by its *place* in the order of the data.
"""

import asyncio
import re
import zlib
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from rlsys.runs.journal.group_file import FAILED
from rlsys.runs.journal.records import append_record, recover_records, write_records
from rlsys.trajectory import GroupRecord
from rlsys.utils.files import remove_folder, remove_partials, sync

_SCORE_FIELDS = ("scores", "rewards", "trained", "reward_failures", "logged", "extras")  # of a `GroupRecord`


@dataclass(frozen=True)
class History:
    """What the journal says was done before the loop began."""

    starts: dict[int, int] = field(default_factory=dict)  # by place, the version at which streaming started it
    batches: dict[int, list[int]] = field(default_factory=dict)  # the places that each batch took
    last_begun: int = -1  # the last place of which a worker has written something
    scores: dict[str, dict[str, Any]] = field(default_factory=dict)  # by a group's receipt

    def scored(self, group: GroupRecord) -> GroupRecord | None:
        """Returns an unscored group with the rewards that it got before, or None if it has not had any."""
        scores = self.scores.get(group.receipt)
        return None if scores is None else replace(group, pixels_ref=None, **scores)


class Journal:
    """The journal of the run in `run_dir`."""

    def __init__(self, run_dir: Path) -> None:
        self.path = run_dir / "journal"
        self._file = self.path / "driver.log"

    def group_file(self, place: int, attempt: int, row: int | None = None) -> Path:
        """Returns the file for a training group. A later `attempt` replaces one that tied.

        Give its `row` of the data where that does not follow from the place.
        """
        return self.path / f"group-{place}-{attempt}{'' if row is None else f'-{row}'}.log"

    def evaluation_file(self, step: int, row: int, sampling: object) -> Path:
        """Returns the file for a held-out row's group at an evaluation. The `sampling` settings may change."""
        return self.path / f"eval-{step}-{row}-{zlib.crc32(repr(sampling).encode()):08x}.log"

    def history(self, log_event: Callable[[str, str], None]) -> History:
        """Returns what it holds. A record that is not whole is reported with `log_event(kind, message)`."""
        records, is_whole = recover_records(self._file)
        if not is_whole:
            log_event("damaged", f"{self._file} had a record that was not whole; the run goes on from the one before")
        history = History(last_begun=max((place for place, _ in self._files("group")), default=-1))
        for _, record in records:
            if "started" in record:
                history.starts[record["started"]] = record["version"]
            elif "batch" in record:
                history.batches[record["batch"]] = record["places"]
            else:
                history.scores[record["receipt"]] = {name: record[name] for name in _SCORE_FIELDS}
        return history

    def add_start(self, place: int, version: int) -> None:
        """Records that a group is started, with weights of at least that `version`."""
        append_record(self._file, {"started": place, "version": version})

    def add_scores(self, place: int, group: GroupRecord) -> None:
        """Records a group's rewards."""
        scores = {name: getattr(group, name) for name in _SCORE_FIELDS}
        append_record(self._file, {"scored": place, "receipt": group.receipt, **scores})

    async def add_batch(self, batch: int, places: Sequence[int]) -> None:
        """Records the groups that a batch takes, and waits for the disk."""
        append_record(self._file, {"batch": batch, "places": list(places)})
        await asyncio.to_thread(sync, self._file)

    async def cut(self, step: int) -> None:
        """Removes all that the checkpoint of `step` makes needless."""
        records = self._records()
        trained = _taken(records, before=step)
        # The batches go last, since they say which files may go.
        self._rewrite([record for record in records if record.get("started", record.get("scored")) not in trained])
        evaluated = [file for of_step, file in self._files("eval") if of_step <= step]
        await asyncio.to_thread(_remove, [*evaluated, *self._group_files(trained)])
        self._rewrite([record for record in self._records() if record.get("batch", step) >= step])

    def forget_failures(self) -> None:
        """Gives failed episodes and rewards another try at the next start, apart from those that a batch has taken."""
        records = self._records()
        taken = _taken(records)
        _remove(list({*self.path.glob(f"*{FAILED}")} - {*self._group_files(taken)}))
        kept = [record for record in records if not record.get("reward_failures") or record["scored"] in taken]
        if len(kept) < len(records):
            self._rewrite(kept)

    def forget_scores(self) -> None:
        """Removes the rewards, and the evaluations of weights that other rewards would not lead to again."""
        _remove([file for _, file in self._files("eval")])
        self._rewrite([record for record in self._records() if "scored" not in record])

    def clear(self) -> bool:
        """Removes everything, and returns whether that included any finished work."""
        had_work = any(self._files("group"))
        if self.path.exists():
            remove_folder(self.path)
        return had_work

    def remove_if_empty(self) -> None:
        """Removes the folder of a run that has finished, unless it holds work for later steps."""
        remove_partials(self.path)
        if self._file.exists() and not self._file.stat().st_size:
            self._file.unlink()
        with suppress(OSError):  # it is missing, or not empty
            self.path.rmdir()

    def _records(self) -> list[dict[str, Any]]:
        return [record for _, record in recover_records(self._file)[0]]

    def _rewrite(self, records: Sequence[dict[str, Any]]) -> None:
        if self._file.exists():
            write_records(self._file, records)

    def _group_files(self, places: Collection[int]) -> list[Path]:
        return [file for place, file in self._files("group") if place in places]

    def _files(self, prefix: str) -> Iterator[tuple[int, Path]]:
        """Yields the workers' files whose names have this `prefix`, each after the number that follows that."""
        for file in self.path.glob(f"{prefix}-*"):
            if match := re.match(rf"{prefix}-(\d+)-", file.name):
                yield int(match[1]), file


def _taken(records: Sequence[dict[str, Any]], before: float = float("inf")) -> set[int]:
    """Returns the places that the batches `before` that one took."""
    batches = (record for record in records if "batch" in record and record["batch"] < before)
    return {place for record in batches for place in record["places"]}


def _remove(files: Sequence[Path]) -> None:
    for file in files:
        file.unlink(missing_ok=True)
