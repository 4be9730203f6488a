"""Finding the runs of a cluster, and reaching them through its dashboard. None of this starts a job."""

import json
import os
import sys
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from ray.job_submission import JobDetails, JobStatus

from rlsys.cluster.run_link import LINKS, link_name, request_name
from rlsys.cluster.submit.jobs import JobService, address_in_environment, id_of
from rlsys.errors import InputError, RunError
from rlsys.runs.folder import RunFolder
from rlsys.runs.requests import PATIENCE_SECONDS, Request, answer_name, await_answer, new_request_id
from rlsys.runs.status import STATUS, RunStatus, State
from rlsys.runs.view import FolderView, RunView
from rlsys.utils.text import printable

_ENDS: dict[JobStatus, State] = {
    JobStatus.SUCCEEDED: "finished",
    JobStatus.STOPPED: "stopped",
    JobStatus.FAILED: "failed",
}


class JobView(RunView):
    """The run that one of a cluster's jobs trains, or has trained."""

    def __init__(self, service: JobService, job: JobDetails, run_dir: Path) -> None:
        self.path = run_dir
        self.job: str = id_of(job)
        self.name = (job.metadata or {}).get("job_name", run_dir.name)
        self._service = service
        self.details = job
        self._link = link_name(run_dir)

    @property
    def had_ended(self) -> bool:
        """Whether Ray listed the job as ended, when it was last asked."""
        return self.details.status.is_terminal()

    def status(self) -> RunStatus:
        job = self.details = self._service.job(self.job)  # first, since a job says how it ended before it does
        text = self.read(STATUS)
        status = RunStatus(self.name, str(self.path)) if text is None else RunStatus.parse(text, self.path)
        if job.job_id and status.job == job.job_id:
            if self.had_ended and not status.has_ended:
                return status.with_state("killed", _last_line(job))
            if job.submission_id and status.has_ended and not self.had_ended:
                return replace(status, state="stopping")  # until Ray has seen it end, it holds its folder
            return status
        # The file is another job's. This one has not joined the cluster, or ended before it did.
        detail = _last_line(job) if job.status in (JobStatus.PENDING, JobStatus.FAILED) else ""
        if self.had_ended and not detail and status.job:
            detail = "the progress is that of its folder, which another job has trained"
        return replace(status.with_state(_ENDS.get(job.status, "starting"), detail), name=self.name)

    def files(self, pattern: str) -> list[str]:
        found = self._service.node_files(self.details, f"{self._link}/{pattern}")
        return [path.removeprefix(f"{self._link}/") for path in found]

    def chunks(self, file: str) -> Iterator[bytes]:
        return self._service.node_file(self.details, f"{self._link}/{file}")

    def ask(self, request: Request) -> None:
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not (job := self.details.job_id):
            if time.monotonic() > deadline:
                raise RunError(f"the job {self.job} has not joined the cluster yet; ask again when it has")
            time.sleep(1)
            self.require_running()
        request_id = new_request_id()
        self._service.leave_message(json.dumps(request).encode(), request_name(self.path, job, request_id))
        await_answer(lambda: self.read(answer_name(request_id)), self.path)

    def stop(self) -> None:
        if self.details.submission_id:
            self._service.stop(self.job)  # so that Ray lists it as stopped, and not as failed
        else:
            super().stop()


def find_runs(name: str | None, address: str | None) -> list[RunView]:
    """Returns the runs that a user means by `name`: a job's id or name, a folder of one or more, or None for all.

    It asks the cluster at `address`. Without one, a folder that this machine sees will do. Raises InputError.
    """
    folder = Path(os.path.abspath(name or ""))  # noqa: PTH100 (its links may lead elsewhere on the cluster)
    here: list[RunView] = [FolderView(run) for run in RunFolder.at_or_in(folder)] if name and not address else []
    if here and not address_in_environment():
        return here
    try:
        service = JobService(address)
    except InputError as error:
        if here:
            print(printable(f"warning: going by the folder alone. {error}"), file=sys.stderr)
            return here
        if name and not address:
            raise InputError(
                f"{name} holds no run on this machine, so it takes a cluster to find it. {error}"
            ) from None
        raise
    jobs = service.jobs()
    views = [*submitted_views(service, jobs), *_other_views(service, jobs)]
    views.sort(key=lambda view: view.details.start_time or 0)
    if name is None:
        return list(current_views(views).values())
    found = [view for view in views if name in (view.job, view.details.job_id)]
    found = found or [view for path, view in current_views(views).items() if folder in (path, path.parent)]
    if here:
        # Only the cluster knows of a job that has not opened its folder yet, and only the folder of a run elsewhere.
        by_path = {view.path: view for view in here} | {view.path: view for view in found if not view.had_ended}
        return list(by_path.values())
    found = found or [view for view in current_views(views).values() if view.name == name]
    if len(found) > 1 and folder != found[0].path.parent:
        raise InputError(
            f"{name} means several runs; name one by its folder: {', '.join(str(view.path) for view in found)}"
        )
    if not found:
        raise InputError(
            f"{service.url} has no job with the id, name or run folder {name}; `rlsys status` lists its runs"
        )
    return list(found)


def submitted_views(service: JobService, jobs: list[JobDetails]) -> list[JobView]:
    """Returns a view for each of the cluster's `jobs` that `rlsys submit` has started."""
    return [JobView(service, job, Path(run_dir)) for job in jobs if (run_dir := _run_dir(job))]


def current_views(views: list[JobView]) -> dict[Path, JobView]:
    """Returns by run folder the job that holds it, or else its last one."""
    current: dict[Path, JobView] = {}
    for view in views:
        if view.path not in current or current[view.path].had_ended:
            current[view.path] = view
    return current


def _other_views(service: JobService, jobs: list[JobDetails]) -> Iterator[JobView]:
    """Yields a view for each other job that a run's status names, such as one of `ray job submit`."""
    others = {job.job_id: job for job in jobs if job.driver_info and not _run_dir(job)}
    one_for_each_node = {job.driver_info.node_ip_address: job for job in others.values() if job.driver_info}
    for on_node in one_for_each_node.values():
        for file in service.node_files(on_node, f"{LINKS}/*/{STATUS}"):
            status = RunStatus.parse(b"".join(service.node_file(on_node, file)), Path(file).parent)
            if status.job in others:
                yield JobView(service, others[status.job], Path(status.run_dir))


def _run_dir(job: JobDetails) -> str | None:
    return (job.metadata or {}).get("run_dir")


def _last_line(job: JobDetails) -> str:
    """Returns the end of what Ray says of a job. After a failure, that is the end of its log."""
    return (job.message or "").strip().rpartition("\n")[2]
