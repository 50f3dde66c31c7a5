"""Hands a stopping service's runs back to the queue."""

import logging
from contextlib import suppress

from orch import processes
from orch.db.attempts import lose_attempt
from orch.db.queue import snapshot
from orch.db.service import announced_by, live_service, withdraw
from orch.errors import OrchError
from orch.orchestrator.service.config import Config

_logger = logging.getLogger(__name__)
_GRACE_SECONDS = 10


def release_runs(config: Config, keeper: str) -> bool:
    """They resume at the next `up`, at no cost in retries. False if the keeper is alive on another machine."""
    try:
        database = config.open_database()
        if not (service := announced_by(database, keeper)):
            return True
        if not processes.is_local(keeper) and live_service(database):
            return False
        served = [run for run in snapshot(database)[0] if run.job]
        for run in served:
            with database.transaction() as connection:
                lose_attempt(connection, run.key, "The service was stopped.", faulted=False)
        withdraw(database, keeper)
    except OrchError as error:
        _logger.warning("Running runs could not be queued again, and will count as faults. %s", error)
        return True
    if service.joined and served:  # orch's own Ray takes its Jobs with it
        from orch.orchestrator.cluster.job_client import Jobs

        with suppress(OrchError):
            jobs = Jobs(service.dashboard)
            for run in served:
                jobs.stop(run.job or "")
        runners = [runner for run in served if run.process and (runner := processes.find(run.process))]
        processes.await_exit(runners, _GRACE_SECONDS)
        processes.kill(runners)
    return True
