"""Walks one launch in one possible order, and lists what happened.

Buffers are cut into cells, so that every access covers whole cells. Moves shift data only by whole
chunks, so the same cuts serve every chunk. One move's work on one cell is an action.
"""

from collections import Counter as Tally
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from orch.plans.collectives import storage
from orch.plans.ir import (
    Barrier,
    Buffer,
    Counter,
    Flush,
    Move,
    Nop,
    Operand,
    Plan,
    Post,
    Share,
    SimpleOp,
    Take,
    Transfer,
)
from orch.plans.layout import Window, rounds, share_span, unrolled, windowed
from orch.plans.scheduling import Blocked, Scheduler, Task

MAX_STEPS = 2_000_000
MAX_ACTIONS = 150_000
MAX_ACCESSES = 3_000_000

Cell = tuple[int, Buffer, int]  # rank, buffer, and position among the buffer's cells
Cut = Callable[[int, Share], tuple[int, int]]


class OverBudgetError(Exception):
    """The plan is too large to analyse. The argument says in what."""


@dataclass(slots=True, eq=False)
class Action:
    """Also a rank's start or exit, which have no op, or a use of a counter that several blocks share."""

    number: int
    rank: int
    op: SimpleOp | None = None
    reads: list[Cell] = field(default_factory=list)
    writes: list[Cell] = field(default_factory=list)
    port: Counter | None = None
    packet_writers: list["Action"] = field(default_factory=list)  # of the packets that it waited for


@dataclass(slots=True, eq=False)
class Turn:
    """One op of one block. A barrier is two, its arrival and its departure, and a `nop` is none."""

    block: int
    op: SimpleOp
    actions: list[Action] = field(default_factory=list)
    takes: tuple[tuple[Counter, int], ...] = ()  # each counter, and the count that was waited for
    posts: tuple[Counter, ...] = ()
    after_nop: bool = False
    marker: Action | None = None  # stands for the step itself, where its order matters


class Stuck(NamedTuple):
    block: int
    waiting: Blocked
    target: int  # the count that the counter must reach
    remaining: list[SimpleOp]  # the block's ops that have not finished


class Walk:
    def __init__(self, plan: Plan, chunk_bytes: int, cut: Cut = share_span, *, with_data: bool = True) -> None:
        """Without data, only ops that wait or are waited for take part, which is enough to find a deadlock."""
        self.plan, self.chunk_bytes, self._cut, self._with_data = plan, chunk_bytes, cut, with_data
        if sum(rounds(pipeline, chunk_bytes) * max(1, len(pipeline.ops)) for pipeline in plan.pipelines) > MAX_STEPS:
            raise OverBudgetError(f"its pipelines unroll to over {MAX_STEPS:,} steps")
        self._programs = [list(unrolled(block.ops, chunk_bytes)) for block in plan.blocks]
        self.cuts = sorted({0} | {edge % chunk_bytes for span in self._spans() for edge in span})
        self._piece_at = {offset: piece for piece, offset in enumerate(self.cuts)}
        self.actions: list[Action] = []
        self.starts = [self.new_action(rank) for rank in range(plan.ranks)]
        self.exits = [self.new_action(rank) for rank in range(plan.ranks)]
        self.steps: list[Turn] = []
        self.posted: Tally[Counter] = Tally()
        self.taken: Tally[Counter] = Tally()
        self._accesses = 0
        self._first_packet_writer: dict[Cell, Action] = {}
        self._positions = [0] * len(plan.blocks)
        self._after_nop = [False] * len(plan.blocks)
        self._waits: dict[int, tuple[Blocked, int]] = {}
        self._scheduler = Scheduler()
        self._scheduler.run(map(self._run_block, range(len(plan.blocks))))
        self.stuck = [
            Stuck(block, *self._waits[block], [op for op, _ in program[position:]])
            for block, (program, position) in enumerate(zip(self._programs, self._positions, strict=True))
            if position < len(program)
        ]

    def new_action(self, rank: int, op: SimpleOp | None = None) -> Action:
        if len(self.actions) == MAX_ACTIONS:
            raise OverBudgetError(f"a launch has over {MAX_ACTIONS:,} separate moves")
        self.actions.append(Action(len(self.actions), rank, op))
        return self.actions[-1]

    def first_cell(self, operand: Operand) -> Cell:
        rank, buffer, chunk = storage(self.plan, operand)
        return rank, buffer, chunk * len(self.cuts)

    def chunk_of(self, cell: Cell) -> Operand:
        return Operand(cell[0], cell[1], cell[2] // len(self.cuts))

    def bytes_of(self, cell: Cell) -> tuple[int, int]:
        """Within its chunk."""
        piece = cell[2] % len(self.cuts)
        return self.cuts[piece], [*self.cuts, self.chunk_bytes][piece + 1]

    def _spans(self) -> Iterator[tuple[int, int]]:
        for op, window in (step for program in self._programs for step in program):
            if isinstance(op, Transfer):
                yield from (self._span(op, move, window) for move in op.moves if self._follows(move))

    def _follows(self, move: Move) -> bool:
        return self._with_data or move.has_packets

    def _span(self, op: Transfer, move: Move, window: Window) -> tuple[int, int]:
        return windowed(self._cut(move.chunks * self.chunk_bytes, op.share), move, window)

    def _run_block(self, block: int) -> Task:
        for op, window in self._programs[block]:
            if type(op) is Nop:
                self._after_nop[block] = True
            elif isinstance(op, Flush):
                self._add(Turn(block, op))
            elif isinstance(op, Transfer):
                yield from self._transfer(block, op, window)
            elif isinstance(op, Post):
                self._post(Turn(block, op, posts=op.counters))
            elif isinstance(op, Take):
                yield from self._take(block, op, tuple((counter, self._draw(counter)) for counter in op.counters))
            elif isinstance(op, Barrier):
                self._post(Turn(block, op, posts=(op.counter,)))
                everyone = -(-self._draw(op.counter) // op.blocks) * op.blocks
                yield from self._take(block, op, ((op.counter, everyone),))
            self._positions[block] += 1

    def _add(self, step: Turn) -> None:
        step.after_nop, self._after_nop[step.block] = self._after_nop[step.block], False
        self.steps.append(step)

    def _draw(self, counter: Counter) -> int:
        self.taken[counter] += 1
        return self.taken[counter]

    def _post(self, step: Turn) -> None:
        self._add(step)
        for counter in step.posts:
            self.posted[counter] += 1
            self._scheduler.wake(counter)

    def _wait(self, block: int, waiting: Blocked, count: int = 0) -> Blocked:
        self._waits[block] = waiting, count
        return waiting

    def _take(self, block: int, op: SimpleOp, takes: tuple[tuple[Counter, int], ...]) -> Task:
        for counter, count in takes:
            while self.plan.initial_count(counter) + self.posted[counter] < count:
                yield self._wait(block, Blocked(op, counter), count)
        self._add(Turn(block, op, takes=takes))

    def _transfer(self, block: int, op: Transfer, window: Window) -> Task:
        actions = [action for position in range(len(op.moves)) for action in self._actions(op, position, window)]
        written = self._first_packet_writer
        for action in actions if op.waits_for_packets else ():
            for cell in action.reads:
                if cell[1] is Buffer.PACKETS:
                    while cell not in written:
                        yield self._wait(block, Blocked(op, self.chunk_of(cell)))
                    action.packet_writers.append(written[cell])
        for action in actions:
            if op.waits_for_packets or action.reads[0] in written:
                for cell in action.writes:
                    if cell[1] is Buffer.PACKETS:
                        written.setdefault(cell, action)
                        self._scheduler.wake(self.chunk_of(cell))
        self._post(Turn(block, op, actions, posts=op.signals))

    def _actions(self, op: Transfer, position: int, window: Window) -> Iterator[Action]:
        move = op.moves[position]
        if not self._follows(move):
            return
        first, last = (
            edge // self.chunk_bytes * len(self.cuts) + self._piece_at[edge % self.chunk_bytes]
            for edge in self._span(op, move, window)
        )
        self._accesses += (last - first) * len(move.operands)
        if self._accesses > MAX_ACCESSES:
            raise OverBudgetError(f"a launch has over {MAX_ACCESSES:,} separate accesses")
        sources, destinations = (list(map(self.first_cell, side)) for side in (move.sources, move.destinations))
        for offset in range(first, last):
            action = self.new_action(op.site.rank, op)
            action.reads = [(rank, buffer, start + offset) for rank, buffer, start in sources]
            action.writes = [(rank, buffer, start + offset) for rank, buffer, start in destinations]
            action.port = op.ports[position] if op.ports else None
            yield action
