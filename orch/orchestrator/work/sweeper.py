"""The work of one attempt at a plan: start its agents, and measure and store each size that is left."""

import logging
import math
import time

from msgspec.structs import replace

from orch.agents.agent import Agent
from orch.agents.measure import Measurement
from orch.db.database import patiently
from orch.db.history import find_run
from orch.db.trials import stored_trials, was_tuned_in_another_form
from orch.db.values import PackedTrace, Sampled
from orch.errors import OrchError, UnsoundSizeError
from orch.journal_entry import Entry
from orch.orchestrator.cluster.group import WAIT_DEADLINE_SECONDS, AgentGroup
from orch.orchestrator.placement import Placement
from orch.orchestrator.work.interface import AttemptContext
from orch.orchestrator.work.method_notes import method_notes
from orch.orchestrator.work.observation import Observation
from orch.orchestrator.work.results import summarise
from orch.orchestrator.work.sweep_sizes import resolve_sizes
from orch.phrases import counted, figure
from orch.plans.algorithms import tune_again
from orch.plans.checker.coverage import Coverage, joined
from orch.plans.checker.verdict import Checked
from orch.plans.ir import Plan
from orch.plans.lowering.lower import lower
from orch.plans.lowering.program import Program
from orch.records import Skipped, Trial
from orch.settings import Settings
from orch.sizes import format_size
from orch.tracing import events
from orch.tuning.results import best_trial


class Sweeper:
    def __init__(self, plan: Plan, checked: Checked | None, settings: Settings, attempt: AttemptContext) -> None:
        self._plan, self._checked, self._settings, self._attempt = plan, checked, settings, attempt
        self._coverage = checked and Coverage(plan, checked)
        self._journal, self._writer = attempt.journal, attempt.journal.writer

    def run(self) -> None:
        placement = self._attempt.placement
        sizes, skipped = resolve_sizes(self._plan, self._settings, placement.backend)
        faults = {size: self._admit(size, self._settings.split) for size in sizes}
        skipped += [Skipped(size, fault) for size, fault in faults.items() if fault]
        sizes = [size for size in sizes if not faults.get(size)]
        with events.span("run", "run", run_id=self._writer.run_id):
            self._journal.add(Entry(f"{self._plan.origin}: {placement.summary()}.", logging.WARNING))
            self._writer.describe(skipped=skipped)
            if sizes:
                self._journal.add(Entry(progress=(0, len(sizes))))
                self._run_on_agents(placement, sizes)
            else:
                self._journal.warn("warning: none of the sizes can run with this plan, so nothing is measured.")
            self._require_floor()

    def _admit(self, size: int, split: int) -> str:
        """Extends the verdict to this launch, or says why it cannot run."""
        if self._coverage and self._checked:
            try:
                admitted = self._coverage.admit(size, split if self._attempt.placement.backend == "cuda" else 1)
            except UnsoundSizeError as error:
                return str(error)
            if admitted.report.verdict != self._checked.report.verdict == "ok":
                self._journal.warn(f"warning: at {format_size(size)} the checker's verdict is unknown.")
            self._checked = joined(self._checked, admitted)
        return ""

    def _run_on_agents(self, placement: Placement, sizes: list[int]) -> None:
        plan, settings, writer = self._plan, self._settings, self._writer
        with_nccl = bool(settings.baseline) and placement.backend == "cuda" and len(placement.seats) == plan.ranks
        with self._attempt.agents(settings, with_nccl) as group:
            tuned = [plan.digest] if settings.tuned else []
            trials = patiently(lambda: stored_trials(writer.database, group.setting, tuned))
            choices = {size: best_trial(trials, size, settings.dtype) for size in sizes}
            choices |= {size: None for size, trial in choices.items() if trial and self._admit(size, trial.split)}
            program = lower(plan, group.topology, self._checked, op=settings.op)
            done = writer.placed(group.agents, group.setting)
            notes = method_notes(program, group, settings, with_nccl, choices)
            if tuned and not trials and patiently(lambda: was_tuned_in_another_form(writer.database, plan)):
                notes.append(tune_again(plan.name))
            writer.describe(notes=notes)
            if done:
                self._journal.warn(f"Resuming after {counted(len(done), 'finished size')}.")
            group.call(Agent.load, program)
            deadline = time.monotonic() + (settings.timeout or math.inf)
            with Observation(group, settings, writer) as observation:
                for position, (size, choice) in enumerate(choices.items()):
                    if size in done:
                        continue
                    self._journal.add(Entry(f"measuring {format_size(size)}", progress=(position, len(sizes))))
                    try:
                        measurements = self._measure(group, size, choice, deadline)
                        traces = observation.packed_traces(plan, size, [m.trace for m in measurements if m.trace])
                    except OrchError as error:
                        raise type(error)(f"At size {format_size(size)}: {error}") from error
                    self._store(program, position, size, choice, measurements[0], group.gpus_used, traces)

    def _measure(self, group: AgentGroup, size: int, choice: Trial | None, deadline: float) -> list[Measurement]:
        settings = self._settings.with_geometry(choice.geometry) if choice else self._settings
        left = deadline - time.monotonic() if settings.timeout else None
        if left is not None and left <= 0:
            raise OrchError(f"the --timeout of {settings.timeout:g} s has passed. Raise it, or run fewer sizes.")
        return group.measure(self._plan, size, settings, left or WAIT_DEADLINE_SECONDS, left)

    def _store(
        self,
        program: Program,
        position: int,
        size: int,
        choice: Trial | None,
        measurement: Measurement,
        gpus_used: int,
        traces: list[PackedTrace],
    ) -> None:
        result = summarise(program, size, self._settings.dtype, measurement, gpus_used)
        result = replace(result, candidate=choice.candidate if choice else None)
        nccl, at_size, error = measurement.nccl, f"At size {format_size(size)}", None
        if measurement.wrong:
            error = f"{at_size}: {self._plan.origin} gave a wrong result: {measurement.fault}. Try 'orch check' on it."
        elif nccl and nccl.wrong:
            error = f"{at_size}: NCCL's own collective gave a wrong result: {nccl.fault}. Run 'orch doctor'."
        sampled = Sampled(position, result, measurement.samples_us, nccl.samples_us if nccl else [])
        self._writer.add_results([sampled], traces, error)
        if error:
            raise OrchError(error)
        self._journal.add(Entry(f"{at_size}: {figure(result.time_us)} us, busbw {figure(result.busbw_gbps)} GB/s"))

    def _require_floor(self) -> None:
        if floor := self._settings.min_busbw:
            peak = patiently(lambda: find_run(self._writer.database, self._writer.run_id)).peak_busbw_gbps or 0
            if peak < floor:
                raise OrchError(
                    f"The peak bus bandwidth is {figure(peak)} GB/s, under the --min-busbw of {floor:g}. "
                    "'orch compare' with a good run shows what changed."
                )
