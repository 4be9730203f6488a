"""An S3 server on loopback, in a process of its own."""

import socket
import subprocess
import sys
from contextlib import contextmanager

import fsspec

from tests.nodes import until


@contextmanager
def server():
    """Yields the `run.mirror_options` for it. It has the bucket `runs`."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]

    def is_listening():
        with socket.socket() as client:
            return client.connect_ex(("127.0.0.1", port)) == 0

    command = [sys.executable, "-m", "moto.server", "--host", "127.0.0.1", "--port", str(port)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            until(is_listening, 60)
            # With a key and a region, the client does not look for them at a cloud's metadata address.
            options = {"endpoint_url": f"http://127.0.0.1:{port}", "key": "test-identity", "secret": "test-s3-secret"}
            options["client_kwargs"] = {"region_name": "eu-west-1"}
            fsspec.filesystem("s3", **options).mkdir("runs")
            yield options
        finally:
            process.kill()
