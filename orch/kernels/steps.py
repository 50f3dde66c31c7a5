"""Turns a block's ops into steps: calls of the device headers, each with the table slots that it reads.

Every step but a post ends in a block barrier. That costs a few dozen cycles, and makes a block's ops
run in order whether or not the plan has a `nop` between them. Fences cost far more, so they are emitted
only where they order something.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from orch.kernels.table import Formula, Formulas, Slot
from orch.plans.ir import Barrier, Block, Buffer, Counter, Move, Operand, Pipeline, Post, SimpleOp, Take, Transfer
from orch.plans.layout import UNIT
from orch.plans.lowering.program import Program
from orch.plans.lowering.reduction import AVERAGE
from orch.plans.lowering.stamping import is_stamped

SYNC = "__syncthreads();"
SYNC_AFTER_WAIT = "__syncthreads(); if (gave_up()) return;"
STAMP = "stamp(args, stamped);"


class Step(NamedTuple):
    call: str  # with {at} for the position of its first slot
    slots: list[Slot]
    ending: str = ""


class Loop(NamedTuple):
    """A pipeline. Its slot holds the units to cover."""

    slots: list[Slot]
    units_per_round: int
    steps: list[Step]


class StepMaker:
    def __init__(self, formulas: Formulas, program: Program, split: int, traced: bool) -> None:
        self._ranks, self._fenced_ops = program.plan.ranks, program.fenced_ops
        self._formulas, self._split, self._traced = formulas, split, traced

    def steps(self, block: Block) -> list[Step | Loop]:
        steps: list[Step | Loop] = []
        # A post that nothing but other posts precede has nothing to publish.
        has_history = False
        for op in block.ops:
            if isinstance(op, Pipeline):
                units = op.unit_bytes // (UNIT * self._split)
                inner = [step for member in op.ops for step in self._steps_of(member, True, units)]
                steps.append(Loop([Slot(Formula(numerator=op.chunks))], units, inner))
            else:
                steps += self._steps_of(op, has_history, 0)
            has_history |= isinstance(op, Transfer | Take | Barrier | Pipeline)
        return steps

    def _steps_of(self, op: SimpleOp, has_history: bool, window_units: int) -> list[Step]:
        steps = list(self._plain_steps(op, has_history, window_units))
        if self._traced and is_stamped(op):
            steps[-1] = steps[-1]._replace(ending=f"{steps[-1].ending} {STAMP}".lstrip())
        return steps

    def _plain_steps(self, op: SimpleOp, has_history: bool, window_units: int) -> Iterator[Step]:
        if isinstance(op, Transfer):
            yield from self._transfers(op, window_units)
            if op.signals:
                yield self._post(op.signals, release=True)
        elif isinstance(op, Post) and op.counters:
            orders_data = op.name != "rlxsignal" or op.name in self._fenced_ops
            yield self._post(op.counters, release=op.counters[0].kind == "island" or (orders_data and has_history))
        elif isinstance(op, Take) and op.counters:
            slots = [Slot(self._formulas.counter(counter), (op, counter)) for counter in op.counters]
            yield Step(f"take<{len(slots)}>(args, {{at}});", slots, SYNC_AFTER_WAIT)
        elif isinstance(op, Barrier):
            slots = [Slot(self._formulas.counter(op.counter), (op, op.counter))]
            yield Step(f"meet<{op.blocks}>(args, {{at}});", slots, SYNC_AFTER_WAIT)

    def _post(self, counters: tuple[Counter, ...], release: bool) -> Step:
        slots = [Slot(self._formulas.counter(counter)) for counter in counters]
        return Step(f"post<{len(slots)}, {str(release).lower()}>({{at}});", slots)

    def _transfers(self, op: Transfer, window_units: int) -> Iterator[Step]:
        """One step for each shape among the op's moves. Moves with the same sources read them once."""
        fused: dict[tuple[tuple[Operand, ...], int], list[Operand]] = defaultdict(list)
        for move in op.moves:
            fused[move.sources, move.chunks] += move.destinations
        batches: dict[tuple[str, int, bool], list[Move]] = defaultdict(list)
        for (sources, chunks), destinations in fused.items():
            move = Move(sources, tuple(sorted(destinations, key=_is_packed)), chunks)
            batches[self._shape(op, move), chunks, move.has_packets].append(move)
        for (shape, chunks, has_packets), moves in batches.items():
            position, blocks = op.share
            slots = [Slot(Formula(0, chunks * edge, blocks)) for edge in (position, position + 1)]
            slots += [
                Slot(formula, (op, operand))
                for move in moves
                for operand in move.operands
                for formula in self._formulas.operand(operand)
            ]
            window = f", skip, {window_units}ull" if window_units and not has_packets else ""
            waits = op.waits_for_packets and any(map(_is_packed, moves[0].sources))
            call = f"transfer<{shape}, {len(moves)}>(args, {{at}}{window});"
            yield Step(call, slots, SYNC_AFTER_WAIT if waits else SYNC)

    def _shape(self, op: Transfer, move: Move) -> str:
        packed_in, packed_out = (sum(map(_is_packed, side)) for side in (move.sources, move.destinations))
        counts = packed_in, len(move.sources) - packed_in, len(move.destinations) - packed_out, packed_out
        packets = "verbatim" if not op.waits_for_packets else "fenced" if op.name in self._fenced_ops else "awaited"
        divisor = f", {self._ranks}" if op.name == AVERAGE else ""
        return f"Shape<{', '.join(map(str, counts))}, Reduction::{op.reduction}, Packets::{packets}{divisor}>"


def _is_packed(operand: Operand) -> bool:
    return operand.buffer is Buffer.PACKETS
