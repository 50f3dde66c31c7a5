"""Takes a command's work: to the queue if a service is up, and otherwise to this process's own Ray."""

import logging
import os
import sys
from collections.abc import Sequence
from contextlib import ExitStack, closing
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Self

from orch import processes
from orch.db.attempts import cancel_run
from orch.db.creation import NewRun, create_queued, create_refused, create_started
from orch.db.database import Database
from orch.db.history import find_run
from orch.db.location import Location
from orch.db.queue import Request
from orch.db.recording import RunWriter
from orch.db.service import live_service
from orch.errors import OrchError, UsageError
from orch.journal_entry import Entry, Outcome, log_entry
from orch.orchestrator.attempt import conduct
from orch.orchestrator.following import EventRelay, follow
from orch.orchestrator.journal import Journal, RunJournal
from orch.orchestrator.placement import Placement, place
from orch.orchestrator.work.search import Search, as_subject, validate_on
from orch.plans.checker.verdict import Checked, examine, refusal
from orch.plans.collectives import collective_of
from orch.plans.ir import Plan
from orch.plans.ranges import require_in_range
from orch.records import Run, Settings
from orch.tracing import events
from orch.tuning.results import Tuning

if TYPE_CHECKING:
    from orch.orchestrator.cluster.connection import Cluster

_logger = logging.getLogger(__name__)


class Watcher:
    """Is told how work goes. The CLI draws its progress from this."""

    def hear(self, entry: Entry) -> None:
        log_entry(entry)

    def ended(self, run: Run) -> None:
        """Also called for a detached run, which is only queued."""


class Desk:
    """Queueing imports no Ray, which keeps `--detach` quick."""

    def __init__(self, db: Location, address: str | None, detach: bool, watcher: Watcher) -> None:
        self._database, self._address, self._detach, self._watcher = Database(db), address, detach, watcher
        self._service = live_service(self._database)
        if self._wants_another_cluster():
            if detach:
                raise UsageError(
                    "--detach queues the run for the service, whose cluster is not the one that you named. "
                    "Leave out --address and RAY_ADDRESS, or --detach."
                )
            self._service = None
        self.queues = detach or bool(self._service)
        self._unreported: list[int] = []
        self._outcomes: dict[int, Outcome] = {}
        self._cleanup = ExitStack()

    def _wants_another_cluster(self) -> bool:
        if not self._service:
            return False
        address = self._address or os.environ.get("RAY_ADDRESS")
        if not address and not self._detach and (ray := sys.modules.get("ray")) and ray.is_initialized():
            address = ray.get_runtime_context().gcs_address
        return bool(address) and address not in ("auto", self._service.joined, self._service.address)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        with self._cleanup:
            if isinstance(error, (KeyboardInterrupt, SystemExit)) and not self._detach:
                for run_id in reversed(self._unreported):
                    cancel_run(self._database, run_id, "Its command was interrupted.")
                for run_id in self._unreported:
                    self._watcher.ended(find_run(self._database, run_id))

    @cached_property
    def _cluster(self) -> "Cluster":
        from orch.orchestrator.cluster.connection import Cluster

        return self._cleanup.enter_context(Cluster(self._address))

    def place(self, ranks: int, settings: Settings) -> Placement:
        """Refuses a request that the cluster can never meet."""
        if self._service:
            return place(ranks, settings, self._service.nodes, not self._service.joined)
        return self._cluster.place(ranks, settings)

    def submit(self, plan: Plan, settings: Settings, tags: Sequence[str]) -> int:
        """Returns a run's id, for `collect`. A request that can never work raises, and leaves no run."""
        collective_of(plan)
        checked = examine(plan) if settings.check else None
        new = NewRun(plan, settings, tags, checked.report if checked else None)
        if new.report and new.report.verdict == "error":
            return self._track(create_refused(self._database, new, refusal(new.report)))
        require_in_range(plan)
        if not self.queues:
            return self._run_here(plan, checked, new)
        return self._queue(new, self.place(plan.ranks, settings) if self._service else None)

    def _track(self, run_id: int) -> int:
        self._unreported.append(run_id)
        return run_id

    def _run_here(self, plan: Plan, checked: Checked | None, new: NewRun) -> int:
        from orch.orchestrator.work.observation import prepare_profiling
        from orch.orchestrator.work.plan_run import Runner

        first, process = self.place(plan.ranks, new.settings), processes.identify()
        if new.settings.nsys:
            prepare_profiling(new.settings.nsys, self._cluster.owned)
        writer = RunWriter(self._database, create_started(self._database, new, first.backend, process))
        self._track(writer.run_id)

        def work(journal: RunJournal) -> None:
            retrying = writer.key.number > 1
            placement = self.place(plan.ranks, new.settings.on_backend(first.backend)) if retrying else first
            Runner(plan, checked, new.settings, journal).run(self._cluster, placement)

        conduct(writer, work, self._watcher.hear, (first.backend, process))
        return writer.run_id

    def _queue(self, new: NewRun, placement: Placement | None) -> int:
        request = Request(
            min(logging.INFO, logging.getLogger("orch").getEffectiveLevel()),
            str(Path.cwd()) if new.settings.callbacks else None,
            () if self._detach else tuple(filter(events.subscribed, events.DOMAINS)),
        )
        run_id = self._track(create_queued(self._database, new, request))
        if not placement:
            _logger.warning("No service is up, so run %d waits for 'orch up'.", run_id)
        elif self._detach:
            _logger.warning("%s: %s.", new.subject.origin, placement.summary())
        return run_id

    def collect(self, run_id: int) -> Run:
        """Follows a queued run to its end, unless it is detached."""
        followed = self.queues and not self._detach
        run = self._follow(run_id) if followed else find_run(self._database, run_id)
        self._unreported.remove(run_id)
        self._watcher.ended(run)
        return run

    def _follow(self, run_id: int) -> Run:
        with closing(EventRelay()) as relay:

            def hear(entry: Entry) -> None:
                relay.hear(entry)
                self._watcher.hear(entry)
                if entry.outcome:
                    self._outcomes[run_id] = entry.outcome

            return follow(self._database, run_id, hear)

    def queue_search(self, search: Search) -> int:
        placement = self.place(search.first.ranks, search.settings) if self._service else None
        if placement:
            validate_on(search, placement)
        return self._queue(NewRun(as_subject(search), search.settings, kind="search"), placement)

    def tune(self, search: Search) -> Tuning:
        if not self.queues:
            from orch.orchestrator.work.tuner import Tuner

            placement = self.place(search.first.ranks, search.settings)
            return Tuner(search, placement, self._database, Journal(self._watcher.hear)).run(self._cluster)
        run = self._follow(self.queue_search(search))
        self._unreported.remove(run.id)
        if not (outcome := self._outcomes.get(run.id)):
            raise OrchError(run.error or f"The search, run {run.id}, was cancelled. Run it again to resume.")
        return search.tuning(outcome.setting, outcome.trials)
