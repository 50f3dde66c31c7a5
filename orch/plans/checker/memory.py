"""Replays a walk on symbolic data, and lists the orders that the result relies on.

Each buffer is a list of runs, cut only where its own accesses end.
"""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto

from orch.plans.add_order import AddOrder
from orch.plans.checker.sum_trees import LEAF, SumTrees
from orch.plans.checker.values import INPUTS, Value, reduced, shifted
from orch.plans.checker.walk import PACKETS, SCRATCH, Action, Region, Walk
from orch.plans.collectives import COLLECTIVES
from orch.plans.ir import Buffer, Counter, Operand, Transfer
from orch.plans.layout import chunks_per_part

_MOST_SEPARATE_NEEDS = 8
Pieces = list[tuple[int, Value]]  # of a move's data: where each ends, and its value, both counted from the move's start


class Reason(Enum):
    CONFLICT = auto()  # two accesses to the same bytes, at least one of them a store
    PACKET = auto()  # a read of packets and their store, which the flag itself orders
    ENTRY = auto()  # an access to a peer's input or output, after that peer's start
    EXIT = auto()  # and before its exit
    FLUSH = auto()  # a port's read of its own rank's input or output, before the exit
    NEXT_LAUNCH = auto()  # a store to scratch, before the exit of a rank that lets a later launch store there
    PAIRING = auto()  # two uses of a counter by different blocks, whose order decides who is answered


@dataclass(slots=True, eq=False)
class Need:
    """`later` must come after at least one of `earlier`. Only identical stores make that a choice.

    `earlier` can go on to include stores that the walk made after `later`. Those are never known to it.
    """

    reason: Reason
    earlier: Sequence[Action]
    later: Action
    subject: Region | Counter
    earlier_stores: bool = False
    later_stores: bool = False
    after_all: bool = False  # instead, it must come after each of `earlier`, a long list that many needs share
    culprit: Action | None = None  # for such a need, one that it was found not to follow

    @property
    def first(self) -> Action:
        return self.culprit or self.earlier[0]


@dataclass(slots=True)
class History:
    """A run's value, and the accesses since it took that value. On each chain, the last access speaks for all."""

    value: Value
    writers: dict[int, Action]
    readers: dict[int, Action]
    earliest_writers: list[Action]  # the first on each chain
    displaced: tuple[Sequence[Action], Sequence[Action]] = ((), ())  # the previous value's writers and readers
    opening_writers: Sequence[Action] = ()  # the earliest of the launch's first value
    values_stored: int = 0

    def copy(self) -> "History":
        earliest = self.earliest_writers.copy()
        opening = earliest if self.values_stored == 1 else self.opening_writers
        writers, readers = self.writers.copy(), self.readers.copy()
        return History(self.value, writers, readers, earliest, self.displaced, opening, self.values_stored)

    def accesses(self) -> list[tuple[Action, bool]]:
        """Each with whether it stores."""
        return [(each, True) for each in self.writers.values()] + [(each, False) for each in self.readers.values()]


class Runs:
    """One buffer. Its last run is endless."""

    __slots__ = ("histories", "starts")

    def __init__(self, space: int) -> None:
        self.starts, self.histories = [0], [History(((space, 0, 1, LEAF),), {}, {}, [])]

    def cut(self, byte: int) -> int:
        """Returns the position of the run that then starts there."""
        position = bisect_right(self.starts, byte)
        if self.starts[position - 1] == byte:
            return position - 1
        self.starts.insert(position, byte)
        self.histories.insert(position, self.histories[position - 1].copy())
        return position

    def at(self, byte: int) -> History:
        return self.histories[bisect_right(self.starts, byte) - 1]

    def between(self, first: int, last: int) -> list[tuple[int, int, History]]:
        begin, starts = self.cut(first), self.starts
        if begin + 1 < len(starts) and starts[begin + 1] == last:
            return [(first, last, self.histories[begin])]
        return [(starts[at], starts[at + 1], self.histories[at]) for at in range(begin, self.cut(last))]


class Memory:
    def __init__(self, walk: Walk, trees: SumTrees | None = None) -> None:
        """With `trees`, sums of the same inputs in different orders are different values. All ops must then sum."""
        self._walk, plan = walk, walk.plan
        self._trees, self._add_order = trees, AddOrder(plan)
        self.input_bytes = max(1, *(spec.input for spec in plan.specs)) * walk.chunk_bytes
        self.spaces = [Runs(space) for space in range(4 * plan.ranks)]
        for rank, spec in enumerate(plan.specs):
            space, start = walk.address(Operand(rank, Buffer.INPUT, 0))
            for _, _, history in self.spaces[space].between(start, start + spec.input * walk.chunk_bytes):
                history.value = ((INPUTS, rank * self.input_bytes - start, 1, LEAF),)
        self._part_bytes = max(1, chunks_per_part(plan) if plan.collective in COLLECTIVES else 1) * walk.chunk_bytes
        self.moves_padding = False
        self.needs: list[Need] = []
        self.stale_copies: list[Action] = []  # of packets that were not yet written
        for step in walk.steps:
            for action in step.actions:
                self._replay(action)

    def scratch(self) -> Iterator[tuple[Region, History]]:
        """The runs of scratch and packets that the launch stores to."""
        for space, runs in enumerate(self.spaces):
            if space & 3 >= SCRATCH:
                for first, last, history in zip(runs.starts, runs.starts[1:], runs.histories, strict=False):
                    if history.values_stored:
                        yield (space, first, last), history

    def _replay(self, action: Action) -> None:
        op = action.op
        assert isinstance(op, Transfer)
        chain = action.packet_chain or action.port_chain or action.block_chain
        operands = [self._read(action, chain, space, start) for space, start in action.sources]
        if self._trees and len(operands) > 2:
            operands = [operands[position] for position in self._add_order.positions(op)]
        pieces = operands[0] if len(operands) == 1 else self._reduce(operands, op.reduction == "sum")
        for space, start in action.destinations:
            first = start
            for end, value in pieces:
                value = shifted(value, -start)
                self._write(action, chain, (space, first, start + end), value)
                if space & 3 < SCRATCH and any(offset % self._part_bytes for _, offset, _, _ in value):
                    self.moves_padding = True
                first = start + end
            if space & 3 < SCRATCH:
                self._confine_to_launch(action, (space, start, first), True)

    def _reduce(self, operands: list[Pieces], counts_repeats: bool) -> Pieces:
        ends = sorted({end for pieces in operands for end, _ in pieces})
        if len(ends) == 1:
            values = [pieces[0][1] for pieces in operands]
            return [(ends[0], reduced(values, self.input_bytes, counts_repeats, self._trees))]
        self._walk.count_accesses(len(ends) * len(operands))
        result: Pieces = []
        for end in reversed(ends):
            for pieces in operands:
                if len(pieces) > 1 and pieces[-2][0] >= end:
                    pieces.pop()
            values = [pieces[-1][1] for pieces in operands]
            result.append((end, reduced(values, self.input_bytes, counts_repeats, self._trees)))
        return result[::-1]

    def _runs(self, space: int, first: int, last: int) -> list[tuple[int, int, History]]:
        runs = self.spaces[space].between(first, last)
        if len(runs) > 1:
            self._walk.count_accesses(len(runs) - 1)
        return runs

    def _read(self, action: Action, chain: int, space: int, start: int) -> Pieces:
        pieces: Pieces = []
        for first, last, history in self._runs(space, start, start + action.length):
            if history.values_stored:
                # A flag cannot tell a second value from the first.
                by_flag = space & 3 == PACKETS and action.packet_writers and history.values_stored == 1
                reason = Reason.PACKET if by_flag else Reason.CONFLICT
                self.needs.append(Need(reason, history.earliest_writers, action, (space, first, last), True))
            elif space & 3 == PACKETS:
                self.stale_copies.append(action)
            previous = history.readers.get(chain, action)
            if previous is not action and any(space == other for other, _ in action.destinations):
                history.readers[-chain] = previous  # an action's own store need not follow its read, but must this one
            history.readers[chain] = action
            value = shifted(history.value, start)
            if pieces and pieces[-1][1] == value:
                pieces.pop()
            pieces.append((last - start, value))
        if space & 3 < SCRATCH:
            self._confine_to_launch(action, (space, start, start + action.length), False)
        return pieces

    def _write(self, action: Action, chain: int, region: Region, value: Value) -> None:
        for first, last, history in self._runs(*region):
            is_new = value != history.value
            if is_new:
                history.displaced = list(history.writers.values()), list(history.readers.values())
                history.value, history.writers, history.readers, history.earliest_writers = value, {}, {}, []
                history.values_stored += 1
                if history.values_stored == 1:
                    history.opening_writers = history.earliest_writers
            # An identical store may land at any time while the run has this value, but no sooner.
            previous = history.writers.get(chain)
            if not previous or previous.packet_writers:
                self._follow_displaced(action, (region[0], first, last), history, is_new)
            if not previous:
                history.earliest_writers.append(action)
            history.writers[chain] = action

    def _follow_displaced(self, action: Action, region: Region, history: History, is_new: bool) -> None:
        for accesses, stores in zip(history.displaced, (True, False), strict=True):
            if not is_new and len(accesses) > _MOST_SEPARATE_NEEDS:
                self.needs.append(Need(Reason.CONFLICT, accesses, action, region, stores, True, after_all=True))
                continue
            if len(accesses) > 1:
                self._walk.count_accesses(len(accesses) - 1)
            for earlier in accesses:
                if earlier is not action:
                    self.needs.append(Need(Reason.CONFLICT, (earlier,), action, region, stores, True))

    def _confine_to_launch(self, action: Action, region: Region, stores: bool) -> None:
        """Outside its launch, a rank's input and output belong to its caller."""
        owner, walk = region[0] >> 2, self._walk
        if owner != action.rank:
            self.needs.append(Need(Reason.ENTRY, (walk.starts[owner],), action, region, False, stores))
            self.needs.append(Need(Reason.EXIT, (action,), walk.exits[owner], region, stores))
        elif action.port:
            self.needs.append(Need(Reason.FLUSH, (action,), walk.exits[owner], region))
