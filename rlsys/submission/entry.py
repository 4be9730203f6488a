"""What a submitted job starts with, in the folder that was shipped: `python -m rlsys.submission.entry`."""

import json
import os
import shutil
import sys
from pathlib import Path

from rlsys.errors import printable
from rlsys.files import atomic_folder

JOB, CONFIG, FILES = "job.json", "config.yaml", "files"
INTERPRETER = "RLSYS_PYTHON"


def note_interpreter() -> None:
    """Ray calls this in the process that starts the job. A bare `python` there may be another than Ray's."""
    os.environ.setdefault(INTERPRETER, sys.executable)


def main() -> None:
    """The files go into the run folder, so that its config still finds them when Ray has dropped the upload."""
    job = json.loads(Path(JOB).read_bytes())
    if (inputs := job["inputs"]) and not Path(inputs).is_dir():
        try:
            with atomic_folder(Path(inputs)) as folder:
                shutil.copytree(FILES, folder, dirs_exist_ok=True)
        except OSError as error:
            print(printable(f"error: run.dir: the cluster cannot write to {inputs}: {error}"), file=sys.stderr)
            sys.exit(2)
    command = [sys.executable, "-u", "-m", "rlsys", *job["arguments"]]
    os.execve(sys.executable, command, os.environ | job["environment"])


if __name__ == "__main__":
    main()
