"""Run counts and bandwidth, as Ray metrics."""

import time
from typing import get_args

from ray.util.metrics import Gauge

from orch.db.database import Database
from orch.db.filters import Filters
from orch.db.history import select_runs
from orch.db.queue import count_by_state
from orch.phrases import printable
from orch.records import State

_RECENT_RUNS = 50  # bounds the number of series
_RECOUNT_SECONDS = 60  # for runs that did not pass through the queue
_LABEL_LENGTH = 200
_LABELS = ("plan", "digest", "collective", "ranks", "backend", "gpu")


def _label(value: object) -> str:
    """Ray takes only ASCII."""
    return printable(str(value)).encode("ascii", "backslashreplace").decode()[:_LABEL_LENGTH]


class Metrics:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._runs = Gauge("orch_runs", "Stored runs.", ("state",))
        self._busbw = Gauge("orch_busbw_gbps", "The peak bus bandwidth of a plan's latest run.", _LABELS)
        self._counts: dict[str, int] = {}
        self._peaks: dict[tuple[str, ...], float] = {}
        self._recount_due = 0.0

    def _recount(self) -> None:
        counts = count_by_state(self._database)
        if counts["succeeded"] != self._counts.get("succeeded"):
            self._peaks = {}
            for run in select_runs(self._database, Filters(state="succeeded"), _RECENT_RUNS):
                if run.traits.is_one_plan and run.peak_busbw_gbps is not None:
                    labels = (run.plan, run.plan_digest[:8], run.collective, run.ranks, run.backend, run.gpu_models)
                    self._peaks.setdefault(tuple(map(_label, labels)), run.peak_busbw_gbps)
        self._counts = {state: counts[state] for state in get_args(State)}

    def publish(self, queue_changed: bool) -> None:
        """Ray forgets a gauge that is not set again between two of its exports."""
        if queue_changed or time.monotonic() > self._recount_due:
            self._recount()
            self._recount_due = time.monotonic() + _RECOUNT_SECONDS
        for state, count in self._counts.items():
            self._runs.set(count, {"state": state})
        for labels, peak in self._peaks.items():
            self._busbw.set(peak, dict(zip(_LABELS, labels, strict=True)))
