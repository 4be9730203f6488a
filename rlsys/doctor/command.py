"""`rlsys doctor`: runs the checks from here or as a job on a cluster, and prints their report."""

import platform
import tempfile
import textwrap
import time
from collections import Counter
from functools import partial
from pathlib import Path

import rlsys
from rlsys.config.secrets import credentials_in_environment, credentials_in_urls, hiding_secrets
from rlsys.doctor import machine
from rlsys.doctor.catalog import REMEDIES
from rlsys.doctor.checks import Failure, Result, attempt_within
from rlsys.doctor.examination import Examination
from rlsys.utils.text import printable

_JOB_TIMEOUTS = 15  # more than the checks that run one after another, each within its own limit


def doctor(address: str | None, shared: str | None, timeout: float) -> int:
    """Checks the cluster at `address`, or this machine, and prints each result. Returns 1 if any failed, or else 0.

    `shared` is a folder that all nodes mount, and `timeout` is the seconds that each check may take.
    """
    report = Report()
    with hiding_secrets(credentials_in_environment() | credentials_in_urls(address or "")):
        if address and ("://" in address or address.endswith(":8265")):
            submit = partial(_submit, address, shared, timeout)
            submitted = attempt_within(_JOB_TIMEOUTS * timeout, "ray", REMEDIES["ray"], submit)
            if submitted.status == "pass":
                return submitted.finding  # the job has printed the report
            report.add(submitted, "job service")
        else:
            Examination(report.add, address, timeout).run(shared)
        return report.finish()


class Report:
    """Prints results as they come, and counts them."""

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self._began = time.monotonic()
        self._section = ""

    def add(self, result: Result, section: str) -> None:
        """Prints a result, after the title of its `section` if that is a new one."""
        if not self._section:
            print(f"rlsys {rlsys.__version__}, Python {platform.python_version()}, {platform.platform()}")
        if section != self._section:
            print(f"\n{printable(section)}")
            self._section = section
        self._counts[result.status] += 1
        first, *others = str(result.finding).split("\n")
        if result.remedy:
            others += textwrap.wrap(f"Remedy: {result.remedy}", 110, break_on_hyphens=False, break_long_words=False)
        others += [f"| {line}" for line in result.trace.splitlines()]
        for line in (f"  {result.status}  {result.name}: {first}", *(f"        {line}" for line in others)):
            print(printable(line), flush=True)

    def finish(self) -> int:
        """Prints the counts, and returns the exit status: 1 if any check failed, and otherwise 0."""
        passed, failures, skipped = (self._counts[status] for status in ("pass", "FAIL", "skip"))
        print(f"\n{passed} passed, {failures} failed, {skipped} skipped, in {time.monotonic() - self._began:.0f} s")
        return 1 if failures else 0


def _submit(address: str, shared: str | None, timeout: float) -> int:
    """Runs this command in a job, with this copy of rlsys, and prints its log. Returns its exit status."""
    # Imported within the check, since they need Ray, which may be broken.
    from rlsys.cluster.submit.bundle import pack_rlsys
    from rlsys.cluster.submit.jobs import JobService

    service = JobService(address)
    arguments = ["doctor", f"--timeout={timeout}"]
    if shared:
        arguments.append(f"--shared={Path(shared).expanduser().absolute()}")
    with tempfile.TemporaryDirectory(prefix="rlsys-") as name:
        pack_rlsys(Path(name))
        machine.write_requirements(Path(name))
        job = service.submit(Path(name), arguments, "rlsys doctor")
    status = service.follow(job, lambda line: print(printable(line), flush=True))
    if status not in (0, 1):
        raise Failure(f"the job {job} ended with status {status}", REMEDIES["node"])
    return status
