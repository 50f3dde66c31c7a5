"""Ray's Jobs, through the dashboard."""

import functools
import os
import re
import secrets
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple
from urllib.parse import urlsplit

from ray.exceptions import AuthenticationError
from ray.job_submission import JobSubmissionClient

from orch.db.queue import QueuedRun, RunningRun
from orch.errors import ResourceError
from orch.orchestrator.service.config import ServiceFolder
from orch.phrases import printable

_REQUEST_SECONDS = 30
_NAME_LENGTH = 40


class JobState(NamedTuple):
    ended: bool
    stopped: bool  # on request
    cause: str


def job_name(run: QueuedRun) -> str:
    """Ray uses it in file names, and wants it unique among all that the cluster has seen."""
    return f"run{run.id}-{re.sub(r'[^A-Za-z0-9]+', '_', run.plan)[:_NAME_LENGTH]}-{secrets.token_hex(3)}"


class Jobs:
    def __init__(self, dashboard: str) -> None:
        self._dashboard = dashboard
        # A proxy would be sent the token. And the client prefers these variables to its argument.
        os.environ["no_proxy"] = f"{urlsplit(dashboard).hostname}"
        os.environ["RAY_API_SERVER_ADDRESS"] = dashboard
        with self._asking():
            self._client = JobSubmissionClient(dashboard)
        self._client._do_request = functools.partial(self._client._do_request, timeout=_REQUEST_SECONDS)

    @contextmanager
    def _asking(self) -> Iterator[None]:
        try:
            yield
        except (OSError, RuntimeError, AuthenticationError) as error:
            cause = str(error).strip().splitlines()[-1]
            raise ResourceError(f"The Ray dashboard at {self._dashboard} failed: {cause}") from None

    def submit(self, run: RunningRun, folder: ServiceFolder) -> None:
        plan = printable(run.plan)
        metadata = {"orch_service": str(folder.path), "run": str(run.id), "attempt": str(run.number)}
        with self._asking():
            self._client.submit_job(
                entrypoint=f"exec {shlex.join(folder.command('job_runner', *run.key))}",
                submission_id=run.job,
                metadata=metadata | {"job_name": f"run {run.id}: {plan}", "plan": plan, "ranks": str(run.ranks)},
            )

    def state(self, job: str) -> JobState | None:
        """None if this Ray has never heard of it."""
        with self._asking():
            try:
                details = self._client.get_job_info(job)
            except RuntimeError as error:
                if "status code 404" in str(error):
                    return None
                raise
        if (status := details.driver_exit_code or 0) < 0:
            cause = f"Its runner was killed by signal {-status}."
        else:
            cause = f"Its runner died: {(details.message or '').strip().rpartition(chr(10))[2].rstrip('.')}."
        return JobState(details.status.is_terminal(), details.status == "STOPPED", cause)

    def stop(self, job: str) -> None:
        with self._asking():
            self._client.stop_job(job)

    def unfinished(self, folder: ServiceFolder) -> dict[str, int]:
        """This service's Jobs, and their runs."""
        with self._asking():
            return {
                job.submission_id: int(job.metadata["run"])
                for job in self._client.list_jobs()
                if job.submission_id
                and (job.metadata or {}).get("orch_service") == str(folder.path)
                and not job.status.is_terminal()
            }
