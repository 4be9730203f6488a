"""What goes to Ray's job server: the message with a job's secrets, and the upload."""

import pytest
from ray.job_submission import JobSubmissionClient

from rlsys import InputError, RunError
from rlsys.cluster.submit.entry import take_message
from rlsys.cluster.submit.jobs import JobService
from tests import nodes

pytestmark = pytest.mark.ray


@pytest.fixture(scope="module")
def cluster():
    with nodes.cluster({"RAY_RUNTIME_ENV_TEMPORARY_REFERENCE_EXPIRATION_S": "5"}) as started:
        yield started


def test_a_message_is_read_once_and_goes_even_if_no_job_reads_it(cluster, monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", cluster.address)
    service = JobService(cluster.url)
    read = service.leave_message(b"read")
    service.leave_message(b"never read")
    assert take_message(read) == b"read"
    assert list(cluster.packages().values()) == ["never read"]
    with pytest.raises(RunError, match="submit it again"):
        take_message(read)
    nodes.until(lambda: not cluster.packages(), 60)


def test_an_upload_is_refused_at_the_job_servers_limit(cluster, tmp_path):
    limit = 100 << 20
    service = JobService(cluster.url)
    service.leave_message(bytes(limit))
    with pytest.raises(InputError, match="too much to ship"):
        service.leave_message(bytes(limit + 1))
    answer = JobSubmissionClient._do_request(service._client, "PUT", "/api/packages/gcs/a.zip", data=bytes(limit + 1))
    assert answer.status_code == 413, answer.text

    (tmp_path / "rows").write_bytes(bytes(limit))  # only the archive's headers are too much
    with pytest.raises(InputError, match=r"^data: 100\.0 MiB is too much to ship.*--shared"):
        service.submit(tmp_path, ["--version"], "version")
