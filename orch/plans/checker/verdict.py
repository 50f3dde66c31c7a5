"""Checks a plan at the few sizes that stand for all."""

from typing import NamedTuple

from orch.gc_pause import collector_paused
from orch.plans.checker.deadlocks import report_deadlocks, report_drift
from orch.plans.checker.findings import ERROR_KINDS, Findings
from orch.plans.checker.hazards import report_hazards
from orch.plans.checker.memory import Memory
from orch.plans.checker.results import report_wrong_results
from orch.plans.checker.safeguards import Safeguards
from orch.plans.checker.upstream import chunk_bytes_at, report_upstream_differences, upstream_span
from orch.plans.checker.walk import Cut, OverBudgetError, Walk
from orch.plans.formats.loader import PlanLike, as_plan
from orch.plans.ir import Plan
from orch.plans.layout import UNIT, bytes_per_round, round_up, rounds, share_span
from orch.plans.ranges import range_faults
from orch.records import Report
from orch.sizes import parse_size

ROUNDS = 3  # a first, a middle and a last
GENERIC_CHUNK_BYTES = 1 << 24  # large enough that no block's share is empty
_MOST_ROUNDS_WITHOUT_DATA = 1024


class Checked(NamedTuple):
    report: Report
    safeguards: Safeguards


@collector_paused()
def check(plan: PlanLike, size: int | str | None = None) -> Report:
    """Looks for deadlocks, races, wrong results and accesses out of range, at `size` or at any."""
    return examine(as_plan(plan), None if size is None else parse_size(size)).report


def refusal(report: Report) -> str:
    """Why a plan with an error is not run."""
    first = report.findings[0]
    return f"{report.plan} was not run, since the checker found a fault. {first.kind}: {first.message}"


@collector_paused()
def examine(plan: Plan, size: int | None = None) -> Checked:
    findings = Findings()
    for op, message in range_faults(plan):
        findings.add("out-of-range", op.name, op.site, message.__str__)
    safeguards = Safeguards()
    if not findings.has("out-of-range"):
        try:
            safeguards = _examine_sizes(plan, size, findings)
        except OverBudgetError as error:
            reason = f"The plan is too large to check: {error}. The data check of a run still applies."
            findings.add("unknown", "budget", 0, lambda: reason)
    report_upstream_differences(plan, size, findings)
    report = Report(plan.origin, findings.verdict, findings.listed())
    return Checked(report, safeguards if report.verdict == "ok" else Safeguards())


def _examine_sizes(plan: Plan, size: int | None, findings: Findings) -> Safeguards:
    largest = chunk_bytes_at(plan, size or plan.max_size)
    smallest = chunk_bytes_at(plan, size or plan.min_size)
    if plan.pipelines:
        per_round = list(map(bytes_per_round, plan.pipelines))
        several = min(largest, round_up(ROUNDS * max(per_round), UNIT))
        one = max(UNIT, min(per_round) // UNIT * UNIT)
        chunk_sizes = [several, one] if smallest <= one < several else [several]
    else:
        chunk_sizes = [largest if size else GENERIC_CHUNK_BYTES]

    needed = Safeguards(False, False, False, frozenset())
    for chunk_bytes in chunk_sizes:
        needed |= _examine_launch(plan, chunk_bytes, share_span, findings)
        if findings.has(*ERROR_KINDS):
            return needed

    # A semaphore that starts above 0 lets one block run ahead, which can hide a deadlock for that many rounds.
    credit = max((value for spec in plan.specs for value in spec.semaphores), default=0)
    if credit and plan.pipelines:
        longest = min(largest, round_up(min(credit + ROUNDS, _MOST_ROUNDS_WITHOUT_DATA) * max(per_round), UNIT))
        report_deadlocks(Walk(plan, longest, with_data=False), findings)
    if size and all(rounds(pipeline, largest) <= ROUNDS for pipeline in plan.pipelines):
        _compare_with_upstream_shares(plan, largest, findings)
    return needed


def _examine_launch(plan: Plan, chunk_bytes: int, cut: Cut, findings: Findings) -> Safeguards:
    walk = Walk(plan, chunk_bytes, cut)
    report_deadlocks(walk, findings)
    memory = Memory(walk)
    safeguards = report_hazards(walk, memory, findings)
    if not walk.stuck:
        report_drift(walk, findings)
        report_wrong_results(walk, memory, findings)
    return safeguards


def _compare_with_upstream_shares(plan: Plan, chunk_bytes: int, findings: Findings) -> None:
    shares = {(move.chunks * chunk_bytes, op.share) for op in plan.transfers for move in op.moves}
    if all(share_span(*share) == upstream_span(*share) for share in shares):
        return
    theirs = Findings()
    _examine_launch(plan, chunk_bytes, upstream_span, theirs)
    for fault in [finding for finding in theirs.listed() if finding.severity == "error"][:1]:
        message = (
            "At this size, MSCCL++ gives a group's spare bytes to its first blocks, and the plan then has a fault. "
            f"orch spreads them evenly. Use groups of one size.\n{fault.message}"
        )
        findings.add("uneven-share", None, fault.rank, message.__str__)
