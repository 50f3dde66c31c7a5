"""Exports the gauges of `orch metrics` through Ray."""

import time
from concurrent.futures import Future
from threading import Thread

from ray.util.metrics import Gauge

from orch.analysis.metrics import METRICS, RUNS, Gauges, gather_metrics, run_counts
from orch.db.database import Database
from orch.db.filters import Filters

_RECOUNT_SECONDS = 20  # for runs that did not pass through the queue
_REFRESH_SECONDS = 600  # for changes that move no count, such as a corrected date
_REST_PER_SECOND_OF_WORK = 5  # a diagnosis of a long history must leave the processor to the dispatcher


class Metrics:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._exported = {metric: Gauge(metric.name, metric.help, metric.labels) for metric in METRICS}
        self._counts: Gauges = {}
        self._gathered: Gauges = {}
        self._gathering: Future[Gauges] | None = None
        self._recount_due = self._refresh_due = self._rested_at = 0.0

    def publish(self, queue_changed: bool) -> None:
        """Ray forgets a gauge that is not set again between two of its exports."""
        if queue_changed or time.monotonic() > self._recount_due:
            self._counts = run_counts(self._database)
            self._recount_due = time.monotonic() + _RECOUNT_SECONDS
        for metric, values in (self._gathered | self._counts).items():
            for labels, value in values.items():
                self._exported[metric].set(value, dict(zip(metric.labels, labels, strict=True)))
        self._keep_gathering()

    def _keep_gathering(self) -> None:
        """Gathers on a thread, since that can take seconds. What goes wrong there is raised here."""
        if self._gathering and self._gathering.done():
            finished, self._gathering = self._gathering, None
            self._gathered = finished.result()
        is_stale = self._gathered.get(RUNS) != self._counts[RUNS] or time.monotonic() > self._refresh_due
        if is_stale and not self._gathering and time.monotonic() > self._rested_at:
            self._gathering = Future()
            Thread(target=self._gather, args=(self._gathering,), daemon=True).start()

    def _gather(self, result: Future[Gauges]) -> None:
        started = time.monotonic()
        try:
            counts = run_counts(self._database)  # before the rest, so that a run which ends meanwhile is noticed
            result.set_result(gather_metrics(self._database, Filters()) | counts)
        except Exception as error:
            result.set_exception(error)
        finally:
            now = time.monotonic()
            self._rested_at, self._refresh_due = (
                now + _REST_PER_SECOND_OF_WORK * (now - started),
                now + _REFRESH_SECONDS,
            )
