"""Explains why blocks are stuck, and finds counters that drift from one launch to the next."""

from bisect import bisect_left
from collections import defaultdict
from functools import partial

from orch.phrases import counted
from orch.plans.checker.findings import Findings
from orch.plans.checker.walk import Stuck, Walk
from orch.plans.ir import Barrier, Counter, Operand, Post, SimpleOp, Transfer
from orch.plans.layout import rounds
from orch.plans.wait_messages import describe_wait

_LONGEST_CYCLE_SHOWN = 8


def report_deadlocks(walk: Walk, findings: Findings) -> None:
    """Reports the causes. A block that only waits behind a cause is left out."""
    suppliers: dict[Counter | Operand, list[tuple[int, SimpleOp]]] = defaultdict(list)
    awaited = {stuck.waiting.awaited for stuck in walk.stuck}
    awaited_packets = sorted(subject for subject in awaited if isinstance(subject, Operand))
    for position, stuck in enumerate(walk.stuck):
        for op in stuck.remaining[isinstance(stuck.waiting.op, Barrier) :]:
            for supplied in _supplies(op, awaited_packets):
                if supplied in awaited:
                    suppliers[supplied].append((position, op))

    behind: dict[int, tuple[int, SimpleOp]] = {}
    for position, stuck in enumerate(walk.stuck):
        op, subject = stuck.waiting
        pending = suppliers[subject]
        if isinstance(op, Barrier):  # a block that is at the barrier cannot help by coming again
            pending = [entry for entry in pending if walk.stuck[entry[0]].waiting.awaited != subject]
        supply = len(pending)
        if isinstance(subject, Counter):
            supply += walk.plan.initial_count(subject) + walk.posted[subject]
        if pending and supply >= stuck.target:
            behind[position] = pending[0]
        else:
            findings.add("deadlock", ("never", op.name), op.site, partial(_never_comes, walk, stuck, supply))

    seen: set[int] = set()
    for position in range(len(walk.stuck)):
        path = []
        while position in behind and position not in seen:
            seen.add(position)
            path.append(position)
            position = behind[position][0]
        if position in path:
            cycle = [(walk.stuck[member], behind[member][1]) for member in path[path.index(position) :]]
            likeness = frozenset(stuck.waiting.op.name for stuck, _ in cycle)
            for start, (stuck, _) in enumerate(cycle):
                findings.add("deadlock", likeness, stuck.waiting.op.site, partial(_cycle, walk, cycle, start))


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


def _at_size(walk: Walk) -> str:
    if not walk.plan.pipelines:
        return ""
    most = max(rounds(pipeline, walk.chunk_bytes) for pipeline in walk.plan.pipelines)
    return f" with chunks of {walk.chunk_bytes:,} bytes ({counted(most, 'pipeline round')})"


def _never_comes(walk: Walk, stuck: Stuck, supply: int) -> str:
    op, subject = stuck.waiting
    wait = f"{describe_wait(walk.plan, op, subject)}. That never comes{_at_size(walk)}"
    if isinstance(subject, Operand):
        return f"{wait}: not all the packets that it reads are sent ready. Send them, or read other chunks."
    if isinstance(op, Barrier):
        return f"{wait}: it needs {op.blocks} blocks, and too few arrive. Add it to the others, or lower its count."
    missing = "release" if subject.kind == "semaphore" else "signal"
    return f"{wait}: this is wait number {stuck.target}, and the count reaches only {supply}. Add the {missing}."


def _cycle(walk: Walk, cycle: list[tuple[Stuck, SimpleOp]], start: int) -> str:
    lines = [f"These waits form a cycle{_at_size(walk)}:"]
    for stuck, supplier in (cycle[start:] + cycle[:start])[:_LONGEST_CYCLE_SHOWN]:
        lines.append(f"  {describe_wait(walk.plan, *stuck.waiting)},")
        lines.append(f"    which {supplier.describe()} would send, but that block is waiting")
    if len(cycle) > _LONGEST_CYCLE_SHOWN:
        lines.append(f"  and so on, through {len(cycle)} waits in all")
    return "\n".join([*lines, "Move one of these sends ahead of its block's wait."])


def report_drift(walk: Walk, findings: Findings) -> None:
    """Counters are never reset, so a launch must take from each what it adds."""
    members = defaultdict(set)
    for step in walk.steps:
        for counter, _ in step.takes:
            op, posted, taken = step.op, walk.posted[counter], walk.taken[counter]
            if isinstance(op, Barrier):
                members[counter].add(step.block)
                if len(members[counter]) > op.blocks:
                    findings.add("unknown", "barrier", op.site, partial(_changing_members, op))
            elif posted < taken:
                findings.add("deadlock", "drained", op.site, partial(_drained, walk, op, counter))
            elif posted > taken:
                findings.add("spare-signal", op.name, op.site, partial(_spare, walk, op, counter))


def _changing_members(op: Barrier) -> str:
    return (
        f"{op.describe()}: more than {op.blocks} blocks use barrier {op.number}, so who meets whom depends on "
        "timing, and the checker cannot follow it. Give each group of blocks its own barrier_id."
    )


def _drained(walk: Walk, op: SimpleOp, counter: Counter) -> str:
    posted, taken = walk.posted[counter], walk.taken[counter]
    launch = walk.plan.initial_count(counter) // (taken - posted) + 1
    return (
        f"{describe_wait(walk.plan, op, counter)}. A launch takes {taken} from it and releases {posted}"
        f"{_at_size(walk)}, and it is never reset, so launch {launch} hangs at the latest. Add the missing release."
    )


def _spare(walk: Walk, op: SimpleOp, counter: Counter) -> str:
    return (
        f"{describe_wait(walk.plan, op, counter)}. A launch adds {walk.posted[counter]} and takes "
        f"{walk.taken[counter]}, so in later launches this wait returns at once and orders nothing. "
        "Remove the spare signal or release, or add its wait."
    )
