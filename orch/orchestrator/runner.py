"""The life of one run: place it, measure each size, and record every step."""

import logging
import math
import time
from collections.abc import Sequence

from msgspec.structs import replace

from orch import events
from orch.agents.installation import require_cupy
from orch.db.database import Database
from orch.db.history import find_run
from orch.db.recording import RunWriter
from orch.db.trials import stored_trials
from orch.errors import OrchError
from orch.orchestrator.cluster import Cluster
from orch.orchestrator.group import AgentGroup, agent_group
from orch.orchestrator.notes import method_notes
from orch.orchestrator.observation import Observation, prepare_profiling
from orch.orchestrator.placement import Placement, place
from orch.orchestrator.request import resolve_sizes
from orch.orchestrator.results import summarise
from orch.plans.checker.verdict import examine, refusal
from orch.plans.collectives import collective_of
from orch.plans.ir import Plan
from orch.plans.lowering import lower
from orch.plans.program import Program
from orch.plans.ranges import require_in_range
from orch.plans.tuning import best_trial
from orch.records import Result, Run, Settings, Trial
from orch.sizes import format_size

_logger = logging.getLogger(__name__)
WAIT_DEADLINE_SECONDS = 30  # for one wait in a kernel, unless the run has a timeout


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


def place_on(cluster: Cluster, ranks: int, settings: Settings) -> Placement:
    placement = place(ranks, settings, cluster.nodes(settings.backend != "cpu"), cluster.owned)
    if placement.backend == "cuda" and cluster.owned:
        require_cupy()
    return placement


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
    placement = place_on(cluster, plan.ranks, settings)
    sizes, skipped = resolve_sizes(plan, settings, placement.backend)
    with_nccl = bool(settings.baseline) and placement.backend == "cuda" and len(placement.seats) == plan.ranks
    if settings.nsys:
        prepare_profiling(settings.nsys, cluster.owned)
    writer = RunWriter(database, plan, settings, tags, placement.backend, report)
    profile = settings.nsys and f"{settings.nsys}/orch_run{writer.run_id}"
    try:
        with events.span("run", "run", run_id=writer.run_id):
            watcher.placed(plan, placement.summary(), sizes)
            if not sizes:
                _logger.warning("warning: none of the sizes can run with this plan, so nothing is measured.")
            cluster.connect(settings.backend != "cpu")
            with agent_group(placement, settings.timeout, with_nccl, profile) as group:
                program = lower(plan, group.topology, checked)
                trials = stored_trials(database, group.setting, [plan.digest]) if settings.tuned else []
                choices = {size: best_trial(trials, size, settings.dtype) for size in sizes}
                writer.placed(group.agents, skipped, method_notes(program, group, settings, with_nccl, choices))
                group.call("load", program)
                with Observation(group, settings, writer) as observation:
                    _measure_sizes(program, choices, settings, group, writer, watcher, observation)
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
    program: Program,
    choices: dict[int, Trial | None],
    settings: Settings,
    group: AgentGroup,
    writer: RunWriter,
    watcher: Watcher,
    observation: Observation,
) -> None:
    deadline = time.monotonic() + (settings.timeout or math.inf)
    for size, tuned in choices.items():
        try:
            left = deadline - time.monotonic() if settings.timeout else None
            if left is not None and left <= 0:
                raise OrchError(f"the --timeout of {settings.timeout:g} s has passed. Raise it, or run fewer sizes.")
            watcher.measuring(size)
            used = (
                replace(settings, threads=tuned.threads, split=tuned.split, packet=tuned.packet) if tuned else settings
            )
            measurements = group.measure(program.plan, size, used, left or WAIT_DEADLINE_SECONDS, left)
            measurement = measurements[0]
            result = summarise(program, size, settings.dtype, measurement, group.gpus_used)
            result = replace(result, candidate=tuned.candidate if tuned else None)
            nccl = measurement.nccl
            writer.add_result(result, measurement.samples_us, nccl.samples_us if nccl else [])
            observation.store_trace(program.plan, size, [each.trace for each in measurements if each.trace])
            watcher.measured(result)
            if measurement.wrong:
                raise OrchError(
                    f"{program.plan.origin} gave a wrong result: {measurement.fault}. Try 'orch check' on it."
                )
            if nccl and nccl.wrong:
                raise OrchError(f"NCCL's own collective gave a wrong result: {nccl.fault}. Run 'orch doctor'.")
        except OrchError as error:
            raise type(error)(f"At size {format_size(size)}: {error}") from error
