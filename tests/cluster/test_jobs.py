"""The message that takes a job's secrets to the cluster."""

import pytest

from rlsys import RunError
from rlsys.cluster.jobs import JobService, take_message
from tests import nodes


def test_a_message_is_read_once_and_goes_even_if_no_job_reads_it(monkeypatch):
    with nodes.cluster({"RAY_RUNTIME_ENV_TEMPORARY_REFERENCE_EXPIRATION_S": "5"}) as cluster:
        monkeypatch.setenv("RAY_ADDRESS", cluster.address)
        client = JobService(cluster.url)._client
        read = client.leave_message(b"read")
        client.leave_message(b"never read")
        assert take_message(read) == b"read"
        assert list(cluster.packages().values()) == ["never read"]
        with pytest.raises(RunError, match="submit it again"):
            take_message(read)
        nodes.until(lambda: not cluster.packages(), 60)
