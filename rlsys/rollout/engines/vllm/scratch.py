"""The folder for an engine's temporary files: adapters, sockets and a rendezvous."""

import os
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

# It waits for the end of its input. In the background, since Ray kills a worker's children along with it.
_REMOVE_AT_END = 'exec 3<&0; (cat <&3; rm -rf -- "$0") &'


@cache
def scratch_folder() -> Path:
    """Returns a private folder that is removed when this process ends.

    A worker is killed even at a clean end, and runs no exit handler. So another process removes the folder, once a pipe
    that this one holds has closed. An embedded Ray ends that process too, and names its own folder in RLSYS_TMPDIR.
    """
    folder = tempfile.mkdtemp(prefix="rlsys-vllm-", dir=os.environ.get("RLSYS_TMPDIR"))
    reading, _held_until_the_end = os.pipe()
    subprocess.run(
        ["sh", "-c", _REMOVE_AT_END, folder],
        stdin=reading,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
        check=True,
    )
    os.close(reading)
    return Path(folder)


@contextmanager
def scratch_as_temporary_folder() -> Iterator[None]:
    """Makes `scratch_folder` the temporary folder for a while, and for good that of processes started meanwhile."""
    usual = tempfile.gettempdir()
    os.environ["TMPDIR"] = tempfile.tempdir = str(scratch_folder())
    try:
        yield
    finally:
        os.environ["TMPDIR"] = tempfile.tempdir = usual
