"""The process that holds an embedded Ray: `python -m rlsys.cluster.head PIPE`.

It waits for a line of options on its standard input, writes the cluster's addresses to the pipe, and takes Ray down
when that input closes. That happens however the driver ends, `kill -9` included.
"""

import json
import logging
import os
import shutil
import site
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import ray
from ray._private.authentication.authentication_token_setup import ensure_token_if_auth_enabled

from rlsys.cluster.descendants import ending_descendants


def main() -> None:
    if not (options := sys.stdin.readline()):
        os._exit(0)
    with contained():
        context: Any = ray.init(
            address="local",
            include_dashboard=True,
            dashboard_host="127.0.0.1",
            logging_level=logging.ERROR,
            log_to_driver=False,
            **json.loads(options),
        )
        with os.fdopen(int(sys.argv[1]), "w") as pipe:
            print(json.dumps([context.address_info["gcs_address"], context.dashboard_url]), file=pipe)
        sys.stdin.read()
    os._exit(0)


@contextmanager
def contained() -> Iterator[None]:
    """For starting Ray's processes, in a process that has `embedded.ENVIRONMENT`. None of them outlives it."""
    home = _move_home()
    try:
        with ending_descendants():  # Ray's orderly shutdown takes seconds
            yield
    finally:
        shutil.rmtree(home, ignore_errors=True)


def _move_home() -> Path:
    """Gives Ray's own processes a private HOME, with the file without which they ask cloud metadata addresses."""
    # The token and the user's packages stay where they are.
    ensure_token_if_auth_enabled()
    token = Path.home() / ".ray" / "auth_token"
    if token.is_file():
        os.environ.setdefault("RAY_AUTH_TOKEN_PATH", str(token))
    os.environ["PYTHONUSERBASE"] = site.getuserbase()
    home = Path(tempfile.mkdtemp(prefix="rlsys-home-"))
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    os.environ["HOME"] = str(home)
    return home


if __name__ == "__main__":
    main()
