"""The tensor files of a checkpoint. They hold whole tensors, so any topology loads them."""

from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from rlsys.errors import InputError, RunError
from rlsys.model.weights import Bucket
from rlsys.runs.checkpoints import leave_receipt, require_intact
from rlsys.utils.files import Digests, digest, sync
from rlsys.utils.tensors import to_array

POLICY_PREFIX = "policy."  # starts the names of the policy's parameters, as against the critic's


class PartWriter:
    """Writes one rank's files of a checkpoint in the background, from copies that take up to `budget` bytes."""

    def __init__(self, folder: Path, budget: float) -> None:
        self._folder = folder
        self._budget = budget
        self._thread = ThreadPoolExecutor(1)
        self._sizes: dict[Future[None], int] = {}  # by write, in their order, the bytes that it holds until its end
        self._digests: Digests = {}

    def write(self, name: str, index: int, tensors: dict[str, Tensor]) -> None:
        """Has `tensors`, which nothing may change, written as part `index` of a series. Waits while over the budget."""
        file = self._folder / f"{name}-{index:05}.safetensors"
        self._sizes[self._thread.submit(self._save, tensors, file)] = sum(part.nbytes for part in tensors.values())
        while sum(size for write, size in self._sizes.items() if not write.done()) > self._budget:
            next((write for write in self._sizes if not write.done()), next(iter(self._sizes))).exception()

    def close(self, rank: int) -> None:
        """Has the rank's receipt written after the files, if they all succeed."""
        writes = list(self._sizes)

        def sign() -> None:
            if not any(write.exception() for write in writes):
                leave_receipt(self._folder, rank, self._digests)

        self._sizes[self._thread.submit(sign)] = 0
        self._thread.shutdown(wait=False)

    def failure(self, *, wait: bool) -> str | None:
        """Returns why a file could not be written, if so. It may first `wait` for all of them."""
        errors = (write.exception() for write in self._sizes if wait or write.done())
        return next((f"{type(error).__name__}: {error}" for error in errors if error), None)

    def _save(self, tensors: dict[str, Tensor], file: Path) -> None:
        try:
            save_file(tensors, file)
        finally:
            tensors.clear()  # an error's traceback would keep them
        self._digests[file.name] = digest(file)
        sync(file)


def not_saved(cause: str) -> RunError:
    """Returns the error for a `PartWriter.failure`."""
    return RunError(f"run.dir: a checkpoint could not be written ({cause}). The earlier ones are whole")


def part_files(folder: Path, name: str) -> list[Path]:
    """Returns the files of the series `name` in a checkpoint's folder, in order."""
    return sorted(folder.glob(f"{name}-?????.safetensors"))


def read_part(file: Path) -> dict[str, Tensor]:
    """Returns a file's tensors by name. Raises InputError if it is damaged."""
    try:
        return load_file(file)
    except SafetensorError as error:
        raise InputError(f"run.dir: {file} is damaged: {error}") from error


def policy_buckets(checkpoint: Path) -> Iterator[Bucket]:
    """Yields a checkpoint's float32 master weights file by file, without the critic's. It checks each file."""
    for file in part_files(checkpoint, "weights"):
        require_intact(file)
        tensors = read_part(file)
        yield {
            name.removeprefix(POLICY_PREFIX): to_array(tensors[name])
            for name in tensors
            if name.startswith(POLICY_PREFIX)
        }


def version_files(checkpoint: Path, version: int) -> list[Path]:
    """Returns the files in which a checkpoint holds an older `version` of the policy's weights."""
    return part_files(checkpoint, f"version-{version}")


def read_bucket(file: Path) -> Bucket:
    """Returns a file's tensors as arrays by name. Raises InputError if it is damaged."""
    return {name: to_array(tensor) for name, tensor in read_part(file).items()}
