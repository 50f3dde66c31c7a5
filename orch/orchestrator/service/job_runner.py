"""What a Ray Job runs: one attempt at one run.

It leaves SIGTERM alone. When its Job is stopped it simply dies, its agents with it, and the dispatcher records why.
"""

import logging
import os
import sys
import time
from contextlib import suppress
from functools import partial

from orch import processes
from orch.db.attempts import AttemptKey
from orch.db.database import Database, patiently
from orch.db.history import find_run, plan_source
from orch.db.queue import Request, RunningRun, snapshot
from orch.db.recording import RunWriter, result_row
from orch.errors import FaultError, NodeLeftError, OrchError, ResourceError, SupersededError
from orch.journal_entry import Entry, Outcome, log_entry
from orch.orchestrator.attempt import conduct
from orch.orchestrator.cluster.connection import Cluster
from orch.orchestrator.journal import RunJournal
from orch.orchestrator.placement import Placement
from orch.orchestrator.service.config import ServiceFolder
from orch.orchestrator.service.logs import log_to_stderr
from orch.orchestrator.work.observation import prepare_profiling
from orch.orchestrator.work.plan_run import Runner
from orch.orchestrator.work.results import winner_result
from orch.orchestrator.work.search import from_source, require_winner
from orch.orchestrator.work.tuner import Tuner
from orch.plans.checker.verdict import examine
from orch.plans.formats.loader import parse_plan
from orch.tracing import events
from orch.tuning.results import winners

_logger = logging.getLogger("orch")
_STOP_SECONDS = 10


def _seated(cluster: Cluster, run: RunningRun) -> Placement:
    try:
        nodes = {node.id: node for node in cluster.nodes()}
    except ResourceError as error:
        raise FaultError(str(error)) from None
    if any(node not in nodes for node, _ in run.seats):
        raise NodeLeftError("A node left the cluster before the run reached it.")
    return Placement(run.backend or "", tuple((nodes[node], ranks) for node, ranks in run.seats))


def _work(database: Database, run: RunningRun, cluster: Cluster, journal: RunJournal) -> None:
    request = run.request or Request()
    _logger.setLevel(request.log_level)
    if request.folder:
        with suppress(OSError):  # Ray lets agents import from their driver's working folder
            os.chdir(request.folder)
    stored = patiently(lambda: find_run(database, run.id))
    source = patiently(lambda: plan_source(database, stored.plan_digest))
    placement = _seated(cluster, run)
    with events.Subscription(journal.relay, request.relay):
        if stored.kind == "search":
            _search(source, run, placement, cluster, journal)
            return
        if run.settings.nsys:
            prepare_profiling(run.settings.nsys, own_cluster=True)
        plan = parse_plan(source, stored.plan_path)
        Runner(plan, examine(plan) if run.settings.check else None, run.settings, journal).run(cluster, placement)


def _search(source: bytes, run: RunningRun, placement: Placement, cluster: Cluster, journal: RunJournal) -> None:
    """Its winners become the run's results."""
    search, writer = from_source(source, run.settings), journal.writer
    tuner = Tuner(search, placement, writer.database, journal, lambda group: writer.placed(group.agents, group.setting))
    tuning = tuner.run(cluster)
    journal.add(Entry(outcome=Outcome(tuning.setting, tuning.trials)))
    best = (winner_result(tuning.plan(trial.plan_digest), trial) for trial in winners(tuning.trials))
    writer.add_results([result_row(position, result) for position, result in enumerate(best)], [])
    require_winner(tuning)


def _attempt(database: Database, key: AttemptKey) -> None:
    writer = RunWriter(database, key)
    with suppress(SupersededError), Cluster() as cluster:
        writer.begin(processes.identify())
        if run := {run.key: run for run in patiently(lambda: snapshot(database))[0]}.get(key):
            conduct(writer, partial(_work, database, run, cluster), log_entry)


def main() -> int:
    folder, key = ServiceFolder(sys.argv[1]), AttemptKey(*map(int, sys.argv[2:]))
    log_to_stderr()
    try:
        database = patiently(folder.read_config().open_database)
        _attempt(database, key)
        run = patiently(lambda: find_run(database, key.run_id))
    except OrchError as error:
        _logger.error("error: %s", error)
        return 1
    cause = run.attempts[key.number - 1].cause
    _logger.info("Attempt %d of run %d ended: %s", key.number, run.id, cause or "it succeeded.")
    if run.state == "cancelled":
        time.sleep(_STOP_SECONDS)  # the dispatcher stops this Job, so that the dashboard does not call it failed
    return int(bool(cause))


if __name__ == "__main__":
    sys.exit(main())
