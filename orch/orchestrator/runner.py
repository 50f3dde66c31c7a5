"""The life of one run: place it, measure each size, and record every step."""

import logging
import math
import statistics
import time
from collections.abc import Sequence

import numpy as np

from orch.agents.agent import require_cupy
from orch.agents.measure import Measurement
from orch.db.database import Database
from orch.db.history import find_run
from orch.db.recording import RunWriter
from orch.errors import OrchError
from orch.orchestrator.cluster import Cluster
from orch.orchestrator.group import AgentGroup, agent_group
from orch.orchestrator.notes import method_notes
from orch.orchestrator.placement import place
from orch.orchestrator.request import resolve_sizes
from orch.plans.checker.verdict import examine, refusal
from orch.plans.collectives import collective_of, shared_buffer
from orch.plans.ir import Plan
from orch.plans.lowering import lower
from orch.plans.ranges import require_in_range
from orch.records import Result, Run, Settings
from orch.sizes import format_size

_logger = logging.getLogger(__name__)
WAIT_DEADLINE_SECONDS = 30  # for one wait in a kernel, unless the run has a timeout
_REPORTING_SECONDS = 10  # past the timeout, for an agent to say who waited for what


class Watcher:
    """Is told how a run goes. The CLI draws its progress from this."""

    def placed(self, plan: Plan, summary: str, sizes: Sequence[int]) -> None:
        _logger.warning("%s: %s.", plan.origin, summary)

    def measuring(self, size: int) -> None:
        _logger.info("measuring %s", format_size(size))

    def measured(self, result: Result) -> None:
        _logger.info("%s", result)

    def ended(self, run: Run) -> None:
        _logger.info("run %d %s", run.id, run.state)


def execute_run(
    plan: Plan, settings: Settings, tags: Sequence[str], database: Database, cluster: Cluster, watcher: Watcher
) -> Run:
    """A request that can never work raises, and leaves no run. Any later fault ends in a failed run."""
    collective_of(plan)
    checked = examine(plan) if settings.check else None
    report = checked.report if checked else None
    if report and report.verdict == "error":
        writer = RunWriter(database, plan, settings, tags, None, report)
        writer.finish("failed", refusal(report))
        return _ended(database, writer, watcher)
    require_in_range(plan)
    with_gpus = settings.backend != "cpu"
    placement = place(plan.ranks, settings, cluster.nodes(with_gpus), cluster.owned)
    if placement.backend == "cuda" and cluster.owned:
        require_cupy()
    sizes, skipped = resolve_sizes(plan, settings, placement.backend)
    writer = RunWriter(database, plan, settings, tags, placement.backend, report)
    try:
        watcher.placed(plan, placement.summary(), sizes)
        cluster.connect(with_gpus)
        with agent_group(placement, settings.timeout) as group:
            program = lower(plan, group.topology, checked)
            writer.placed(group.agents, skipped, method_notes(program, placement.backend))
            group.call("load", program, settings)
            _measure_sizes(plan, sizes, settings, group, writer, watcher)
        writer.finish("succeeded")
    except OrchError as error:
        writer.finish("failed", str(error))
    except (KeyboardInterrupt, SystemExit):
        writer.finish("cancelled")
        _ended(database, writer, watcher)
        raise
    except Exception as error:
        writer.finish("failed", f"orch itself failed: {error!r}")
        raise
    return _ended(database, writer, watcher)


def _ended(database: Database, writer: RunWriter, watcher: Watcher) -> Run:
    run = find_run(database, writer.run_id)
    watcher.ended(run)
    return run


def _measure_sizes(
    plan: Plan, sizes: list[int], settings: Settings, group: AgentGroup, writer: RunWriter, watcher: Watcher
) -> None:
    deadline = time.monotonic() + (settings.timeout or math.inf)
    late = f"the run passed its --timeout of {settings.timeout or 0:g} s"
    for size in sizes:
        try:
            if (left := deadline - time.monotonic()) <= 0:
                raise OrchError(f"{late}. Raise it, or run fewer sizes.")
            watcher.measuring(size)
            wait_deadline = left if settings.timeout else WAIT_DEADLINE_SECONDS
            measurement, *_ = group.call(
                "measure", size, wait_deadline, deadline=deadline + _REPORTING_SECONDS, late=late
            )
            result = summarise(plan, size, settings.dtype, measurement)
            writer.add_result(result, measurement.samples_us)
            watcher.measured(result)
            if measurement.wrong:
                raise OrchError(
                    f"{plan.origin} gave a wrong result: {measurement.fault}. Fix the ops that write there."
                )
        except OrchError as error:
            raise type(error)(f"At size {format_size(size)}: {error}") from error


def summarise(plan: Plan, size: int, dtype: str, measurement: Measurement) -> Result:
    inplace = shared_buffer(plan) is not None
    if measurement.wrong:
        return Result(
            size_bytes=size, dtype=dtype, inplace=inplace, wrong=measurement.wrong, threads=measurement.threads
        )
    slowest = np.max(measurement.samples_us, axis=0)
    time_us = float(np.median(slowest))
    algbw_gbps = size / time_us / 1000
    return Result(
        size_bytes=size,
        dtype=dtype,
        inplace=inplace,
        time_us=time_us,
        p99_us=float(np.percentile(slowest, 99)),
        algbw_gbps=algbw_gbps,
        busbw_gbps=algbw_gbps * collective_of(plan).bus_factor(plan.ranks),
        samples=len(slowest),
        launches_per_sample=measurement.launches_per_sample,
        threads=measurement.threads,
        agent_times_us=tuple(map(statistics.median, measurement.samples_us)),
    )
