"""Hands queued runs to Ray as Jobs, and settles the runs whose Jobs ended without doing so.

All that it knows is in the database or in Ray, so it can be killed at any point and started again.
"""

import logging
import math
import socket
import sys
import time

from msgspec.structs import replace

from orch.db.attempts import finish_attempt, lose_attempt, reap, refuse_queued, renew, start_attempt
from orch.db.queue import QueuedRun, RunningRun, snapshot, state_of, waiting_runs
from orch.db.service import announce
from orch.errors import OrchError, ResourceError, SupersededError
from orch.orchestrator.cluster.connection import Cluster
from orch.orchestrator.cluster.job_client import Jobs, job_name
from orch.orchestrator.cluster.metrics import Metrics
from orch.orchestrator.placement import Placement
from orch.orchestrator.service.config import SUPERSEDED, ServiceFolder
from orch.orchestrator.service.logs import log_to_stderr
from orch.orchestrator.service.order import arrange, unclaimed
from orch.records import Node, Service

_logger = logging.getLogger("orch")
_TICK_SECONDS = 0.5
_CHORES_SECONDS = 4
_RECOUNT_SECONDS = 60  # for runs that did not pass through the queue
_LINGER_SECONDS = 45  # for a Job whose attempt has ended to exit by itself, with its own status


class Dispatcher:
    def __init__(self, folder: ServiceFolder, cluster: Cluster, keeper: str) -> None:
        config = folder.read_config()
        self._folder, self._cluster, self._database = folder, cluster, config.open_database()
        address, dashboard, metrics = cluster.endpoints()
        self._service = Service(socket.gethostname(), keeper, config.address, address, dashboard, metrics, [])
        self._jobs, self._metrics = Jobs(self._service.dashboard), Metrics(self._database)
        self._live_jobs = self._jobs.unfinished(folder)
        self._lingering_since: dict[str, float] = {}
        self._homeless_since: dict[int, float] = {}
        self._arranged_for: object = None
        self._chores_due = self._recount_due = self._rearrange_due = 0.0

    def run(self) -> None:
        trouble = None
        while True:
            try:
                self._tick()
                trouble = None
            except OrchError as error:
                if str(error) != trouble:
                    _logger.warning("%s", trouble := str(error))
            time.sleep(_TICK_SECONDS)

    def _tick(self) -> None:
        running, queue_mark = snapshot(self._database)
        chores = time.monotonic() > self._chores_due
        nodes = self._cluster.nodes() if chores or running or queue_mark.length else self._service.nodes
        if not nodes:  # Ray is going down, which must not look like a cluster too small for every queued run
            raise ResourceError("Ray has no live node.")
        if chores or nodes != self._service.nodes:
            self._announce(nodes)
        for run in running:
            if run.job:
                self._watch(run, run.job, nodes)
        self._stop_unwanted_jobs({run.job for run in running})
        situation = queue_mark, [(run.key, run.placed) for run in running], nodes
        if situation != self._arranged_for or time.monotonic() > self._rearrange_due:
            self._start_what_fits(unclaimed(nodes, running))
            self._arranged_for, self._recount_due = situation, 0
        if chores:
            self._do_chores()

    def _announce(self, nodes: list[Node]) -> None:
        service = replace(self._service, nodes=nodes)
        if not announce(self._database, service):
            raise SupersededError
        self._service = service
        self._folder.ready.touch()

    def _do_chores(self) -> None:
        reap(self._database)
        if time.monotonic() > self._recount_due:
            self._metrics.refresh()
            self._recount_due = time.monotonic() + _RECOUNT_SECONDS
        self._metrics.publish()
        self._chores_due = time.monotonic() + _CHORES_SECONDS

    def _watch(self, run: RunningRun, job: str, nodes: list[Node]) -> None:
        self._live_jobs[job] = run.id
        state = self._jobs.state(job)
        if not state and not run.process and {node for node, _ in run.seats} <= {node.id for node in nodes}:
            _logger.info("Run %d starts as the Job %s.", run.id, job)
            self._jobs.submit(run, self._folder)
        elif not state or state.ended or not run.process:
            with self._database.transaction() as connection:
                if not state:
                    lose_attempt(connection, run.key, "Ray was restarted under it.", faulted=bool(run.process))
                elif state.stopped:
                    finish_attempt(connection, run.key, "cancelled", "Its Ray Job was stopped.")
                elif state.ended:
                    lose_attempt(connection, run.key, state.cause)
                else:  # on behalf of a runner that is still starting
                    renew(self._database, connection, run.key)

    def _stop_unwanted_jobs(self, wanted: set[str | None]) -> None:
        for job in self._live_jobs.keys() - wanted:
            state, since = self._jobs.state(job), self._lingering_since.setdefault(job, time.monotonic())
            if not state or state.ended:
                del self._live_jobs[job], self._lingering_since[job]
            elif time.monotonic() > since + _LINGER_SECONDS or self._was_cancelled(self._live_jobs[job]):
                self._jobs.stop(job)

    def _was_cancelled(self, run_id: int) -> bool:
        return state_of(self._database, run_id) == "cancelled"

    def _start_what_fits(self, nodes: list[Node]) -> None:
        homeless, rearrange_due = {}, math.inf
        for run, (placement, waits_for) in arrange(waiting_runs(self._database), nodes, not self._service.joined):
            if placement and not waits_for:
                self._start(run, placement)
            elif not placement:
                homeless[run.id] = since = self._homeless_since.get(run.id, time.monotonic())
                # A cluster may gain nodes, but orch's own Ray will not.
                deadline = since + ((run.settings.timeout or math.inf) if self._service.joined else 0)
                if time.monotonic() >= deadline:
                    with self._database.transaction() as connection:
                        refuse_queued(connection, run.id, f"The run found no {waits_for}.")
                else:
                    rearrange_due = min(rearrange_due, deadline)
        self._homeless_since, self._rearrange_due = homeless, rearrange_due

    def _start(self, run: QueuedRun, placement: Placement) -> None:
        """Only claims the run. The next tick finds that its Job is missing, as it would after a crash here."""
        seats = [(node.id, ranks) for node, ranks in placement.seats]
        with self._database.transaction() as connection:
            start_attempt(self._database, connection, run.id, placement.backend, seats=seats, job=job_name(run))


def main() -> int:
    folder, address, keeper = sys.argv[1:]
    log_to_stderr()
    try:
        with Cluster(address) as cluster:
            dispatcher = Dispatcher(ServiceFolder(folder), cluster, keeper)
            _logger.info("The dispatcher started.")
            dispatcher.run()
    except OrchError as error:
        _logger.error("error: %s", error)
    except SupersededError:
        _logger.error("error: Another service has taken this database, so this one stops.")
        return SUPERSEDED
    return 1


if __name__ == "__main__":
    sys.exit(main())
