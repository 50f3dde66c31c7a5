"""The driver's side of watching a run: the agents' events, their traces, and the GPUs' telemetry."""

import shutil
import time
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Self

from orch.agents.stamp_reading import AgentTrace
from orch.agents.trace_assembly import assemble
from orch.db.recording import Row, RunWriter
from orch.db.traces import trace_row
from orch.errors import OrchError, UsageError
from orch.orchestrator.cluster.group import AgentGroup, Limit
from orch.plans.ir import Plan
from orch.records import HostSpan, Settings
from orch.tracing import events

_FAREWELL_SECONDS = 3  # after a failure, when an agent may be stuck


def prepare_profiling(folder: str, own_cluster: bool) -> None:
    if own_cluster and not shutil.which("nsys"):
        raise UsageError("--nsys needs Nsight Systems, and nsys is not on the PATH. Install it, or add its folder.")
    try:
        Path(folder).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"--nsys {folder}: cannot create the folder: {error.strerror}. Choose another.") from None


class Observation:
    def __init__(self, group: AgentGroup, settings: Settings, writer: RunWriter) -> None:
        self._group, self._settings, self._writer = group, settings, writer
        self._entered: dict[int, events.Event] = {}
        self._host_spans: list[HostSpan] = []
        self._cleanup = ExitStack()

    def __enter__(self) -> Self:
        first_ranks = [agent.ranks[0] for agent in self._group.agents]
        keep_events = self._settings.trace or events.subscribed()
        self._group.call("begin_run", self._writer.run_id, first_ranks, self._settings, keep_events)
        if self._settings.trace:
            self._cleanup.enter_context(events.Subscription(self._note, events.HOST_DOMAINS))
        return self

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        self._cleanup.close()
        cause = None if error is None else str(error) or repr(error)
        deadline = time.monotonic() + (_FAREWELL_SECONDS if error else 60)
        try:
            readings = self._group.call("end_run", cause, limit=Limit(deadline, OrchError("No farewell")))
        except OrchError:  # every size is stored by now, and an earlier error says more
            return
        if self._settings.nsys:
            self._group.finish_profiles()
        if telemetry := list({gpu.uuid: gpu for gpu in readings if gpu}.values()):
            self._writer.describe(telemetry=telemetry)

    def _note(self, event: events.Event) -> None:
        if event.run_id != self._writer.run_id:
            return
        if event.phase == "enter":
            self._entered[event.correlation_id] = event
        else:
            start = self._entered.pop(event.correlation_id).time_ns
            self._host_spans.append(HostSpan(event.name, event.rank, start, event.time_ns, event.correlation_id))

    def trace_rows(self, plan: Plan, size: int, parts: Sequence[AgentTrace]) -> list[Row]:
        """One, or none if the size was not traced."""
        if not parts:
            return []
        # Times are kept in the first agent's clock, in which its own spans need no correction.
        measured = self._group.clock_offsets()
        offsets = [(offset - measured[0][0], error) for offset, error in measured]
        shift_of = {agent.ranks[0]: offset for agent, (offset, _) in zip(self._group.agents, offsets, strict=True)}
        host_spans = [
            HostSpan(each.name, each.rank, each.start_ns + shift, each.end_ns + shift, each.correlation_id)
            for each in self._host_spans
            for shift in [shift_of[each.rank or 0]]
        ]
        self._host_spans = []
        trace = assemble(plan, size, parts, offsets)
        events.publish_ops(trace.spans, self._writer.run_id)
        return [trace_row(trace, host_spans)]
