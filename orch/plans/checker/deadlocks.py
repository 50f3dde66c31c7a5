"""Explains why blocks are stuck, and finds counters that drift from one launch to the next."""

from bisect import bisect_left
from collections import defaultdict
from functools import partial

from orch.phrases import counted
from orch.plans.checker.findings import Findings
from orch.plans.checker.trace import Stuck, Trace
from orch.plans.ir import Barrier, Counter, Operand, Post, SimpleOp, Transfer
from orch.plans.layout import rounds
from orch.plans.wait_messages import describe_wait

_LONGEST_CYCLE_SHOWN = 8


def report_deadlocks(trace: Trace, findings: Findings) -> None:
    """Reports the causes. A block that only waits behind a cause is left out."""
    suppliers: dict[Counter | Operand, list[tuple[int, SimpleOp]]] = defaultdict(list)
    awaited = {stuck.waiting.awaited for stuck in trace.stuck}
    awaited_packets = sorted(subject for subject in awaited if isinstance(subject, Operand))
    for position, stuck in enumerate(trace.stuck):
        for op in stuck.remaining[isinstance(stuck.waiting.op, Barrier) :]:
            for supplied in _supplies(op, awaited_packets):
                if supplied in awaited:
                    suppliers[supplied].append((position, op))

    behind: dict[int, tuple[int, SimpleOp]] = {}
    for position, stuck in enumerate(trace.stuck):
        op, subject = stuck.waiting
        pending = suppliers[subject]
        if isinstance(op, Barrier):  # a block that is at the barrier cannot help by coming again
            pending = [entry for entry in pending if trace.stuck[entry[0]].waiting.awaited != subject]
        supply = len(pending)
        if isinstance(subject, Counter):
            supply += trace.plan.initial_count(subject) + trace.posted[subject]
        if pending and supply >= stuck.target:
            behind[position] = pending[0]
        else:
            findings.add("deadlock", ("never", op.name), op.site, partial(_never_comes, trace, stuck, supply))

    seen: set[int] = set()
    for position in range(len(trace.stuck)):
        path = []
        while position in behind and position not in seen:
            seen.add(position)
            path.append(position)
            position = behind[position][0]
        if position in path:
            cycle = [(trace.stuck[member], behind[member][1]) for member in path[path.index(position) :]]
            likeness = frozenset(stuck.waiting.op.name for stuck, _ in cycle)
            for start, (stuck, _) in enumerate(cycle):
                findings.add("deadlock", likeness, stuck.waiting.op.site, partial(_cycle, trace, cycle, start))


def _supplies(op: SimpleOp, awaited_packets: list[Operand]) -> list[Counter | Operand]:
    if isinstance(op, Post):
        return list(op.counters)
    if isinstance(op, Barrier):
        return [op.counter]
    if not isinstance(op, Transfer):
        return []
    supplies: list[Counter | Operand] = [*op.signals]
    for move in op.moves:
        for first in move.destinations:
            end = first._replace(chunk=first.chunk + move.chunks)
            supplies += awaited_packets[bisect_left(awaited_packets, first) : bisect_left(awaited_packets, end)]
    return supplies


def _at_size(trace: Trace) -> str:
    if not trace.plan.pipelines:
        return ""
    most = max(rounds(pipeline, trace.chunk_bytes) for pipeline in trace.plan.pipelines)
    return f" with chunks of {trace.chunk_bytes:,} bytes ({counted(most, 'pipeline round')})"


def _never_comes(trace: Trace, stuck: Stuck, supply: int) -> str:
    op, subject = stuck.waiting
    wait = f"{describe_wait(trace.plan, op, subject)}. That never comes{_at_size(trace)}"
    if isinstance(subject, Operand):
        return f"{wait}: not all the packets that it reads are sent ready. Send them, or read other chunks."
    if isinstance(op, Barrier):
        return f"{wait}: it needs {op.blocks} blocks, and too few arrive. Add it to the others, or lower its count."
    missing = "release" if subject.kind == "semaphore" else "signal"
    return f"{wait}: this is wait number {stuck.target}, and the count reaches only {supply}. Add the {missing}."


def _cycle(trace: Trace, cycle: list[tuple[Stuck, SimpleOp]], start: int) -> str:
    lines = [f"These waits form a cycle{_at_size(trace)}:"]
    for stuck, supplier in (cycle[start:] + cycle[:start])[:_LONGEST_CYCLE_SHOWN]:
        lines.append(f"  {describe_wait(trace.plan, *stuck.waiting)},")
        lines.append(f"    which {supplier.describe()} would send, but that block is waiting")
    if len(cycle) > _LONGEST_CYCLE_SHOWN:
        lines.append(f"  and so on, through {len(cycle)} waits in all")
    return "\n".join([*lines, "Move one of these sends ahead of its block's wait."])


def report_drift(trace: Trace, findings: Findings) -> None:
    """Counters are never reset, so a launch must take from each what it adds."""
    members = defaultdict(set)
    for step in trace.steps:
        for counter, _ in step.takes:
            op, posted, taken = step.op, trace.posted[counter], trace.taken[counter]
            if isinstance(op, Barrier):
                members[counter].add(step.block)
                if len(members[counter]) > op.blocks:
                    findings.add("unknown", "barrier", op.site, partial(_changing_members, op))
            elif posted < taken:
                findings.add("deadlock", "drained", op.site, partial(_drained, trace, op, counter))
            elif posted > taken:
                findings.add("spare-signal", op.name, op.site, partial(_spare, trace, op, counter))


def _changing_members(op: Barrier) -> str:
    return (
        f"{op.describe()}: more than {op.blocks} blocks use barrier {op.number}, so who meets whom depends on "
        "timing, and the checker cannot follow it. Give each group of blocks its own barrier_id."
    )


def _drained(trace: Trace, op: SimpleOp, counter: Counter) -> str:
    posted, taken = trace.posted[counter], trace.taken[counter]
    launch = trace.plan.initial_count(counter) // (taken - posted) + 1
    return (
        f"{describe_wait(trace.plan, op, counter)}. A launch takes {taken} from it and releases {posted}"
        f"{_at_size(trace)}, and it is never reset, so launch {launch} hangs at the latest. Add the missing release."
    )


def _spare(trace: Trace, op: SimpleOp, counter: Counter) -> str:
    return (
        f"{describe_wait(trace.plan, op, counter)}. A launch adds {trace.posted[counter]} and takes "
        f"{trace.taken[counter]}, so in later launches this wait returns at once and orders nothing. "
        "Remove the spare signal or release, or add its wait."
    )
