"""Compares what each output holds with what the collective defines."""

from collections import defaultdict
from collections.abc import Iterator
from functools import partial

from orch.plans.checker.findings import Findings, list_numbers
from orch.plans.checker.hazards import describe_cell
from orch.plans.checker.memory import Memory, Value
from orch.plans.checker.walk import Cell, Walk
from orch.plans.collectives import COLLECTIVES, storage
from orch.plans.ir import Buffer, Operand
from orch.plans.layout import chunks_per_part

_MOST_TERMS_SHOWN = 6


def report_wrong_results(walk: Walk, memory: Memory, findings: Findings) -> None:
    plan = walk.plan
    if plan.collective not in COLLECTIVES:
        reason = f"The collective {plan.collective!r} has no defined result, so only its order was checked."
        findings.add("no-defined-result", None, 0, lambda: reason)
        return
    if len(plan.reductions) > 1:
        mixed = f"Its ops mix the reductions {' and '.join(sorted(plan.reductions))}. Give all the same 'reduce_op'."
        findings.add("wrong-result", "mixed", 0, lambda: mixed)
        return
    wrong: list[tuple[Cell, Value]] | None = None
    for shift in COLLECTIVES[plan.collective].shifts(plan.ranks):
        differing = [(cell, value) for cell, value in _expected(walk, shift) if memory.history(cell).value != value]
        if wrong is None or len(differing) < len(wrong):
            wrong = differing
        if not wrong:
            return
    racy = findings.has("race")
    for cell, expected in wrong or ():
        writers = memory.history(cell).writers
        place = writers[0].op.site if writers and writers[0].op else cell[0]
        findings.add("wrong-result", bool(writers), place, partial(_explain, walk, memory, cell, expected, racy))


def _expected(walk: Walk, shift: int) -> Iterator[tuple[Cell, Value]]:
    plan = walk.plan
    collective, per_part = COLLECTIVES[plan.collective], chunks_per_part(plan)
    values: dict[tuple[range, int], Value] = {}
    for rank, spec in enumerate(plan.specs):
        for chunk in range(spec.output):
            part, within = divmod(chunk, per_part)
            senders, input_part = collective.contributors(plan.ranks, rank, part, shift)
            key = senders, input_part * per_part + within
            if key not in values:
                values[key] = tuple((Operand(sender, Buffer.INPUT, key[1]), 1) for sender in senders)
            _, buffer, start = walk.first_cell(Operand(rank, Buffer.OUTPUT, chunk))
            yield from (((rank, buffer, start + piece), values[key]) for piece in range(len(walk.cuts)))


def _explain(walk: Walk, memory: Memory, cell: Cell, expected: Value, racy: bool) -> str:
    history, (rank, _, chunk) = memory.history(cell), walk.chunk_of(cell)
    output = Operand(rank, Buffer.OUTPUT, chunk - storage(walk.plan, Operand(rank, Buffer.OUTPUT, 0)).chunk)
    writer = history.writers[0].op if history.writers else None
    cause = f"{writer.describe()} stored it. Fix its operands, or the ops that feed it." if writer else ""
    return (
        f"{'In one possible order, ' if racy and writer else 'At the end, '}{describe_cell(walk, cell, output)}\n"
        f"  holds:       {_describe(history.value)}\n"
        f"  should hold: {_describe(expected)}\n"
        f"{cause or 'No op stores there. Add one, or correct the index of the op that should.'}"
    )


def _describe(value: Value) -> str:
    ranks_of = defaultdict(list)
    for (rank, buffer, chunk), count in value:
        ranks_of[buffer, chunk, count].append(rank)
    terms = []
    for (buffer, chunk, count), ranks in ranks_of.items():
        term = f"{buffer} chunk {chunk} of {list_numbers('rank', ranks)}"
        terms.append(f"{f'{count} times ' if count > 1 else ''}{'' if buffer is Buffer.INPUT else 'unwritten '}{term}")
    more = [f"{len(terms) - _MOST_TERMS_SHOWN} more"] if len(terms) > _MOST_TERMS_SHOWN else []
    return " + ".join(terms[:_MOST_TERMS_SHOWN] + more)
