"""Turns a block's ops into steps: calls of the device headers, each with the table slots that it reads.

Every op but a post ends in a block barrier, so a block's ops run in order whether or not the plan has a `nop` between
them. A barrier or a fence is left out where it can order nothing.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from orch.kernels.table import Formula, Formulas, Slot
from orch.plans.checker.ordering import are_threads_own
from orch.plans.checker.spares import is_memory_signal
from orch.plans.ir import Barrier, Block, Buffer, Counter, Move, Nop, Operand, Pipeline, Post, SimpleOp, Take, Transfer
from orch.plans.layout import UNIT
from orch.plans.lowering.program import Program
from orch.plans.lowering.reduction import arithmetic_of
from orch.plans.lowering.stamping import is_stamped

SYNC = "synchronise();"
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


class _Place(NamedTuple):
    """What surrounds an op."""

    has_history: bool = True  # a post that only other posts precede has nothing to publish
    is_last: bool = False
    runs_on: bool = False  # into the next op, with no barrier
    window_units: int = 0


class StepMaker:
    def __init__(self, formulas: Formulas, program: Program, split: int, traced: bool) -> None:
        self._fenced_ops, self._spares = program.safeguards.fenced_ops, program.spares
        self._formulas, self._split, self._traced = formulas, split, traced

    def steps(self, block: Block) -> list[Step | Loop]:
        steps: list[Step | Loop] = []
        ops, has_history = [op for op in block.ops if not isinstance(op, Nop)], False
        for op, following in zip(ops, [*ops[1:], None], strict=False):
            if isinstance(op, Pipeline):
                units = op.unit_bytes // (UNIT * self._split)
                inner = [step for member in op.ops for step in self._steps_of(member, _Place(window_units=units))]
                steps.append(Loop([Slot(Formula(numerator=op.chunks))], units, inner))
            else:
                # A stamp says that the whole block has finished an op.
                runs_on = self._spares.transfer_barriers and are_threads_own(op, following) and not self._traced
                steps += self._steps_of(op, _Place(has_history, following is None, runs_on))
            has_history |= isinstance(op, Transfer | Take | Barrier | Pipeline)
        return steps

    def _steps_of(self, op: SimpleOp, place: _Place) -> list[Step]:
        steps = list(self._plain_steps(op, place))
        if self._traced and is_stamped(op):
            steps[-1] = steps[-1]._replace(ending=f"{steps[-1].ending} {STAMP}".lstrip())
        return steps

    def _plain_steps(self, op: SimpleOp, place: _Place) -> Iterator[Step]:
        if isinstance(op, Transfer):
            *leading, last = self._transfers(op, place.window_units)
            yield from (*leading, last._replace(ending="" if place.runs_on else SYNC))
            if op.signals:
                yield self._post(op.signals, release=True)
        elif isinstance(op, Post) and op.counters:
            publishes = place.has_history and not self._is_relaxed(op)
            yield self._post(op.counters, release=op.counters[0].kind == "island" or publishes)
        elif isinstance(op, Take) and op.counters:
            slots = [Slot(self._formulas.counter(counter), (op, counter)) for counter in op.counters]
            acquires = not (place.is_last and self._is_relaxed(op))
            yield Step(f"take<{len(slots)}, {_flag(acquires)}>(frame, {{at}});", slots, SYNC)
        elif isinstance(op, Barrier):
            slots = [Slot(self._formulas.counter(op.counter), (op, op.counter))]
            yield Step(f"meet<{op.blocks}>(frame, {{at}});", slots, SYNC)

    def _is_relaxed(self, op: Post | Take) -> bool:
        if op.name in ("rlxsignal", "rlxwait"):
            return "rlxsignal" not in self._fenced_ops
        return self._spares.signal_fences and is_memory_signal(op)

    def _post(self, counters: tuple[Counter, ...], release: bool) -> Step:
        slots = [Slot(self._formulas.counter(counter)) for counter in counters]
        return Step(f"post<{len(slots)}, {_flag(release)}>(frame, {{at}});", slots)

    def _transfers(self, op: Transfer, window_units: int) -> Iterator[Step]:
        """One step for each shape among the op's moves. Moves with the same sources read them once."""
        fused: dict[tuple[tuple[Operand, ...], int], list[Operand]] = defaultdict(list)
        for move in op.moves:
            fused[move.sources, move.chunks] += move.destinations
        batches: dict[tuple[str, int, bool], list[list[Slot]]] = defaultdict(list)
        for (sources, chunks), destinations in fused.items():
            move = Move(sources, tuple(sorted(destinations, key=_is_packed)), chunks)
            batches[self._shape(op, move), chunks, move.has_packets] += (
                self._slots(op, move, stretch) for stretch in self._formulas.stretches(move, op.share)
            )
        for (shape, chunks, has_packets), moves in batches.items():
            position, blocks = op.share
            slots = [Slot(Formula(0, chunks * edge, blocks)) for edge in (position, position + 1)]
            window = f", skip, {window_units}ull" if window_units and not has_packets else ""
            call = f"transfer<{shape}, {len(moves)}>(frame, {{at}}{window});"
            yield Step(call, slots + [slot for move in moves for slot in move])

    def _slots(self, op: Transfer, move: Move, stretch: range) -> list[Slot]:
        """As `Shape` in items.cuh lays them out."""
        packed = [_is_packed(source) for source in move.sources]
        operands = (*sorted(move.sources, key=_is_packed, reverse=True), *move.destinations)
        turn = [Formula(packed.index(False))] if any(packed) and not all(packed) else []
        slots = [Slot(self._formulas.address(operand, stretch), (op, operand)) for operand in operands]
        return [*slots, *map(Slot, turn + self._formulas.bounds(move, stretch))]

    def _shape(self, op: Transfer, move: Move) -> str:
        packed_in, packed_out = (sum(map(_is_packed, side)) for side in (move.sources, move.destinations))
        counts = packed_in, len(move.sources) - packed_in, len(move.destinations) - packed_out, packed_out
        packets = "verbatim" if not op.waits_for_packets else "fenced" if op.name in self._fenced_ops else "awaited"
        reduction, scales, divides = arithmetic_of(op, move)
        arithmetic = f"Arithmetic<Reduction::{reduction}, {_flag(scales)}, {_flag(divides)}>"
        alternates = _flag(any(map(self._formulas.alternates, move.operands)))
        return f"Shape<{', '.join(map(str, counts))}, {arithmetic}, Packets::{packets}, {alternates}>"


def _is_packed(operand: Operand) -> bool:
    return operand.buffer is Buffer.PACKETS


def _flag(value: bool) -> str:
    return str(value).lower()
