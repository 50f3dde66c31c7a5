"""Replays a walk on symbolic data, and lists the orders that the result relies on."""

from collections import defaultdict
from dataclasses import dataclass, field
from enum import Enum, auto
from itertools import pairwise
from typing import NamedTuple

from orch.plans.checker.walk import MAX_ACCESSES, Action, Cell, OverBudgetError, Walk
from orch.plans.collectives import storage
from orch.plans.ir import USER_BUFFERS, Buffer, Counter, Operand, Transfer

# The chunks that were reduced into a cell, sorted, each with how often. A chunk outside the input
# stands for whatever that memory held before the launch.
Value = tuple[tuple[Operand, int], ...]
_MOST_REPEATS = 100


class Reason(Enum):
    CONFLICT = auto()  # two accesses to a cell, at least one of them a store
    PACKET = auto()  # a read of packets and their store, which the flag itself orders
    ENTRY = auto()  # an access to a peer's input or output, after that peer's start
    EXIT = auto()  # and before its exit
    FLUSH = auto()  # a port's read of its own rank's input or output, before the exit
    PAIRING = auto()  # two uses of a counter by different blocks, whose order decides who is answered


class Need(NamedTuple):
    """`later` must come after at least one of `earlier`. Only identical stores make that a choice."""

    reason: Reason
    earlier: tuple[Action, ...]
    later: Action
    subject: Cell | Counter
    earlier_stores: bool = False
    later_stores: bool = False


@dataclass(slots=True)
class History:
    """A cell's value, and the accesses since it took that value."""

    value: Value
    writers: list[Action] = field(default_factory=list)
    readers: list[Action] = field(default_factory=list)
    displaced: list[tuple[Action, bool]] = field(default_factory=list)  # the previous value's accesses
    first_writers: list[Action] = field(default_factory=list)
    values_stored: int = 0

    def accesses(self) -> list[tuple[Action, bool]]:
        """Each with whether it stores."""
        return [(action, True) for action in self.writers] + [(action, False) for action in self.readers]


class Memory:
    def __init__(self, walk: Walk) -> None:
        self._walk, plan = walk, walk.plan
        if sum(spec.input + spec.output for spec in plan.specs) * len(walk.cuts) > MAX_ACCESSES:
            raise OverBudgetError(f"its buffers fall into over {MAX_ACCESSES:,} separate pieces")
        inputs = [Operand(rank, Buffer.INPUT, k) for rank, spec in enumerate(plan.specs) for k in range(spec.input)]
        self._input_held_in = {storage(plan, chunk): chunk for chunk in inputs}
        self.cells: dict[Cell, History] = {}
        self.needs: list[Need] = []
        self._pairs = 0
        for step in walk.steps:
            for action in step.actions:
                self._replay(action)
        self._order_shared_counters()

    def history(self, cell: Cell) -> History:
        if cell not in self.cells:
            chunk = self._walk.chunk_of(cell)
            self.cells[cell] = History(((self._input_held_in.get(chunk, chunk), 1),))
        return self.cells[cell]

    def _replay(self, action: Action) -> None:
        assert isinstance(action.op, Transfer)
        values = [self._read(action, cell, action.op.waits_for_packets) for cell in action.reads]
        value = values[0] if len(values) == 1 else _reduced(values, action.op.reduction)
        for cell in action.writes:
            self._write(action, cell, value)
        for cells, stores in ((action.reads, False), (action.writes, True)):
            for cell in cells:
                if cell[1] in USER_BUFFERS:
                    self._confine_to_launch(action, cell, stores)

    def _spend(self, pairs: int) -> None:
        """Repeated identical stores are the one way for pairs to outgrow accesses."""
        self._pairs += pairs
        if self._pairs > MAX_ACCESSES:
            raise OverBudgetError(f"a launch has over {MAX_ACCESSES:,} pairs of accesses to order")

    def _read(self, action: Action, cell: Cell, waits: bool) -> Value:
        history = self.history(cell)
        if history.values_stored:
            # A flag cannot tell a second value from the first.
            by_flag = waits and cell[1] is Buffer.PACKETS and history.values_stored == 1
            reason = Reason.PACKET if by_flag else Reason.CONFLICT
            self._spend(len(history.writers))
            self.needs.append(Need(reason, tuple(history.writers), action, cell, earlier_stores=True))
        history.readers.append(action)
        return history.value

    def _write(self, action: Action, cell: Cell, value: Value) -> None:
        history = self.history(cell)
        if value != history.value:
            history.displaced = history.accesses()
            history.value, history.writers, history.readers = value, [], []
            history.values_stored += 1
            if history.values_stored == 1:
                history.first_writers = history.writers
        self._spend(len(history.displaced))
        # An identical store may land at any time while the cell has this value, but no sooner.
        self.needs += (
            Need(Reason.CONFLICT, (earlier,), action, cell, stores, True)
            for earlier, stores in history.displaced
            if earlier is not action
        )
        history.writers.append(action)

    def _confine_to_launch(self, action: Action, cell: Cell, stores: bool) -> None:
        """Outside its launch, a rank's input and output belong to its caller."""
        owner, walk = cell[0], self._walk
        if owner != action.rank:
            self.needs.append(Need(Reason.ENTRY, (walk.starts[owner],), action, cell, later_stores=stores))
            self.needs.append(Need(Reason.EXIT, (action,), walk.exits[owner], cell, earlier_stores=stores))
        elif action.port:
            self.needs.append(Need(Reason.FLUSH, (action,), walk.exits[owner], cell))

    def _order_shared_counters(self) -> None:
        """The n-th wait pairs with the n-th signal, which says nothing unless each side has one order."""
        uses = defaultdict(list)
        for step in self._walk.steps:
            for counter in step.posts:
                uses[counter, "post"].append(step)
            for counter, _ in step.takes:
                uses[counter, "take"].append(step)
        for (counter, _), steps in uses.items():
            if counter.kind == "barrier" or not self._walk.taken[counter]:
                continue
            for earlier, later in pairwise(steps):
                if earlier.block != later.block:
                    for step in (earlier, later):
                        if not step.marker:
                            step.marker = self._walk.new_action(step.op.site.rank, step.op)
                    assert earlier.marker and later.marker
                    self.needs.append(Need(Reason.PAIRING, (earlier.marker,), later.marker, counter))


def _reduced(values: list[Value], reduction: str) -> Value:
    most = _MOST_REPEATS if reduction == "sum" else 1
    counts: dict[Operand, int] = {}
    for value in values:
        for chunk, count in value:
            counts[chunk] = min(most, counts.get(chunk, 0) + count)
    return tuple(sorted(counts.items()))
