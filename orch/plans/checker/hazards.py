"""Words each order that a plan relies on and lacks, and works out what makes up for it."""

from collections.abc import Iterable
from functools import partial
from typing import NamedTuple

from orch.plans.checker.findings import Findings
from orch.plans.checker.launches import launch_races
from orch.plans.checker.memory import Memory, Need, Reason
from orch.plans.checker.ordering import Ordering, Rules
from orch.plans.checker.safeguards import Safeguards
from orch.plans.checker.walk import Action, Cell, Walk
from orch.plans.ir import Counter, Operand
from orch.plans.op_catalog import PACKET_OPS

_UNMET_KINDS = {
    Reason.CONFLICT: "race",
    Reason.ENTRY: "early-entry",
    Reason.EXIT: "early-exit",
    Reason.FLUSH: "unflushed-port",
    Reason.PAIRING: "unknown",
}
# For each kind: how the two actions stand to each other, and what to do about it.
_WORDING = {
    "race": (
        "Nothing orders these two accesses to {subject}:",
        "{missing}",
    ),
    "early-entry": (
        "A rank can reach {subject} before its owner has started this launch:",
        "orch adds a barrier before the launch. In the plan, let the owner signal first, and wait for that.",
    ),
    "early-exit": (
        "A rank can finish while a peer still uses {subject}:",
        "orch adds a barrier after the launch. In the plan, signal after the access, and let the owner wait for that.",
    ),
    "unflushed-port": (
        "A rank can finish while its port still reads {subject}:",
        "orch's ports have finished when the op has. In the plan, use pwsf.",
    ),
    "launch-race": (
        "A later launch can overwrite {subject} while an earlier one still uses it. The earlier comes first:",
        "orch adds a barrier before the launch. In the plan, wait for the owner's signal before storing.",
    ),
    "missing-barrier": (
        "Only a block barrier that the plan lacks orders these, for {subject}:",
        "orch adds it. In the plan, put a nop after each data op or wait that the next op depends on.",
    ),
    "relaxed-signal": (
        "Only a relaxed signal says that a store to {subject} is done:",
        "orch adds a fence. In the plan, use signal and wait instead of rlxsignal and rlxwait.",
    ),
    "packet-order": (
        "Only a packet says that another store, to {subject}, is done:",
        "orch adds a fence. In the plan, order them with a signal, a semaphore or a barrier.",
    ),
    "unknown": (
        "Two blocks use {subject} in no fixed order, so the checker cannot tell who answers whom:",
        "Give each block its own channel or semaphore, or order the two.",
    ),
}


def report_hazards(walk: Walk, memory: Memory, findings: Findings) -> Safeguards:
    def unmet(needs: Iterable[Need], rules: Rules) -> list[Need]:
        return Ordering(walk, memory, rules).unmet(needs)

    def report(kind: str, needs: Iterable[Need]) -> None:
        for need in needs:
            earlier, later = need.earlier[0].op, need.later.op
            op = later or earlier
            assert op
            likeness = frozenset(end.name for end in (earlier, later) if end) if kind == "race" else op.name
            findings.add(kind, likeness, op.site, partial(_explain, walk, kind, need))

    reasons = (Reason.CONFLICT,) if walk.stuck else tuple(_UNMET_KINDS)
    needs = [need for need in memory.needs if need.reason in reasons]
    lacking_as_written = unmet(needs, Rules(implicit_barriers=False))
    lacking = unmet(lacking_as_written, Rules())
    for reason, kind in _UNMET_KINDS.items():
        report(kind, (need for need in lacking if need.reason is reason))
    if walk.stuck or findings.has("race"):
        return Safeguards()

    excluded = set(lacking)
    met = [need for need in needs if need not in excluded and need.reason is not Reason.PAIRING]
    report("missing-barrier", (need for need in lacking_as_written if need not in excluded))
    fences = fences_needed(walk, memory, met, Rules())
    report("relaxed-signal", fences.for_relaxed_signals)
    report("packet-order", fences.for_packets)
    between_launches = launch_races(walk, memory)
    report("launch-race", between_launches.unmet)
    return Safeguards(
        entry_barrier=findings.has("early-entry", "launch-race"),
        exit_barrier=findings.has("early-exit"),
        resize_barrier=between_launches.if_resized,
        fenced_ops=fences.ops,
    )


class Fences(NamedTuple):
    for_relaxed_signals: list[Need]
    for_packets: list[Need]
    ops: frozenset[str]  # that must carry a fence


def fences_needed(walk: Walk, memory: Memory, met: list[Need], rules: Rules) -> Fences:
    """A relaxed signal or a packet shows that earlier loads are over, but makes no earlier store visible."""

    def unmet(needs: list[Need], relaxed_signals: bool, packet_ops: frozenset[str]) -> list[Need]:
        return Ordering(walk, memory, rules._replace(relaxed_signals=relaxed_signals, packet_ops=packet_ops)).unmet(
            needs
        )

    unfenced = unmet([need for need in met if need.earlier_stores], False, frozenset())
    by_packet = unmet(unfenced, True, frozenset())
    excluded = set(by_packet)
    by_signal = [need for need in unfenced if need not in excluded]
    # Usually it is enough to fence the ops that store and read the announcing packet.
    stores = {need.earlier[0] for need in by_packet}
    pairs = ((writer, reader) for reader in walk.actions for writer in reader.packet_writers if writer in stores)
    ops = frozenset(end.op.name for pair in pairs for end in pair if end.op)
    if unmet(by_packet, bool(by_signal), ops):
        ops = PACKET_OPS | {"rlxsignal"}
    return Fences(by_signal, by_packet, ops | {"rlxsignal"} if by_signal else ops)


def describe_cell(walk: Walk, cell: Cell, known_as: Operand | None = None) -> str:
    chunk = (known_as or walk.chunk_of(cell)).describe()
    if len(walk.cuts) == 1:
        return chunk
    first, last = walk.bytes_of(cell)
    return f"bytes {first:,} to {last - 1:,} (of {walk.chunk_bytes:,}) of {chunk}"


def _explain(walk: Walk, kind: str, need: Need) -> str:
    def line(action: Action, stores: bool) -> str:
        if not action.op:
            return f"  rank {action.rank} {'starts' if action is walk.starts[action.rank] else 'finishes'}"
        verb = "uses" if need.reason is Reason.PAIRING else "stores to" if stores else "reads"
        return f"  {action.op.describe()} {verb} it"

    earlier, later = need.earlier[0], need.later
    subject = need.subject.describe() if isinstance(need.subject, Counter) else describe_cell(walk, need.subject)
    heading, advice = _WORDING[kind]
    lines = heading, line(earlier, need.earlier_stores), line(later, need.later_stores), advice
    return "\n".join(lines).format(subject=subject, missing=_missing_order(earlier, later))


def _missing_order(earlier: Action, later: Action) -> str:
    if not (earlier.op and later.op):
        return ""
    first, second = earlier.op.site, later.op.site
    if earlier.op is later.op and not earlier.port:
        return "One op handles overlapping bytes on different threads. Make its operands disjoint, or use two ops."
    if first.rank != second.rank:
        return (
            f"Let rank {first.rank} signal after the first and rank {second.rank} wait before the second, "
            "or the other way round."
        )
    if earlier.port:
        return "A port works in the background. Use pwsf or a flush before the second."
    if first.block == second.block:
        return "A port works in the background. Flush it between the two."
    return f"Add a barrier or a semaphore between thread blocks {first.block} and {second.block} of rank {first.rank}."
