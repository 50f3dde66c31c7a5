"""Happens-before: which actions are certain to be over when another begins, in every schedule.

What a block knows is a set of actions, held as the bits of an integer.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from orch.plans.checker.memory import Memory, Need
from orch.plans.checker.walk import Action, OverBudgetError, Turn, Walk
from orch.plans.ir import Barrier, Buffer, Counter, Flush, Transfer
from orch.plans.op_catalog import PACKET_OPS

_MOST_BITS_KEPT = 6 * 10**9
_MOST_BITS_MERGED = 10**11


class Rules(NamedTuple):
    """What counts as order. The defaults are all that orch can guarantee."""

    implicit_barriers: bool = True  # between a block's ops, with or without a `nop`
    relaxed_signals: bool = True
    packet_ops: frozenset[str] = PACKET_OPS  # a packet orders if its writer and its reader are both here
    queued_ports: bool = True  # a port's requests finish later, as in MSCCL++
    island_of_rank: Sequence[int] = ()  # if given, nothing orders across islands


class _Block:
    """`shared` is known to every thread, and `some` to at least one. Thread j runs an op's j-th counter."""

    __slots__ = ("by_thread", "shared", "some")

    def __init__(self, known: int) -> None:
        self.shared = self.some = known
        self.by_thread: dict[int, int] = {}

    def synchronise(self) -> None:
        self.shared = self.some
        self.by_thread = {}

    def thread(self, position: int) -> int:
        return self.by_thread.get(position, self.shared)

    def teach(self, position: int, known: int) -> None:
        self.by_thread[position] = self.thread(position) | known
        self.some |= known


class Ordering:
    def __init__(self, walk: Walk, memory: Memory, rules: Rules) -> None:
        self._walk, self._rules = walk, rules
        writers = {writer for action in walk.actions for writer in action.packet_writers}
        kept = len(writers) + len(walk.plan.blocks) + 2 * len(walk.posted)
        if len(walk.actions) * kept > _MOST_BITS_KEPT or len(walk.actions) * len(walk.steps) > _MOST_BITS_MERGED:
            raise OverBudgetError(f"{len(walk.actions):,} moves are too many to order among {len(walk.steps):,} steps")
        # A reader of packets that were stored twice cannot tell which store it saw.
        self._ambiguous = {
            cell
            for cell, history in memory.cells.items()
            if cell[1] is Buffer.PACKETS and len(history.first_writers) > 1
        }
        self._awaited_writers = writers

    def unmet(self, needs: Iterable[Need]) -> list[Need]:
        by_later = defaultdict(list)
        for need in needs:
            by_later[need.later].append(need)
        if not by_later:
            return []
        return [
            need
            for action, known in self.knowledge()
            for need in by_later.get(action, ())
            if not any(known >> earlier.number & 1 for earlier in need.earlier)
        ]

    def knowledge(self) -> Iterator[tuple[Action, int]]:
        """Each action, the ranks' exits last, with the actions that are over when it happens."""
        walk = self._walk
        self._queues: dict[Counter, int] = defaultdict(int)
        self._latest: dict[Counter, int] = defaultdict(int)
        self._sent: dict[Counter, list[int]] = defaultdict(list)
        self._in_packets: dict[Action, int] = {}
        blocks = [_Block(1 << walk.starts[block.rank].number) for block in walk.plan.blocks]
        for step in walk.steps:
            block, op = blocks[step.block], step.op
            if self._rules.implicit_barriers or step.after_nop or type(op) is Barrier:
                block.synchronise()
            if step.marker:
                yield step.marker, block.shared
            if isinstance(op, Transfer):
                yield from self._transfer(op, step.actions, block)
            if step.posts or step.takes or type(op) is Flush:
                self._signals(step, block)
        exits = [1 << start.number for start in walk.starts]
        for plan_block, block in zip(walk.plan.blocks, blocks, strict=True):
            exits[plan_block.rank] |= block.some
        yield from zip(walk.exits, exits, strict=True)

    def _reaches(self, rank: int, other: int) -> bool:
        islands = self._rules.island_of_rank
        return not islands or islands[rank] == islands[other]

    def _transfer(self, op: Transfer, actions: list[Action], block: _Block) -> Iterator[tuple[Action, int]]:
        queued: dict[Counter, int] = defaultdict(int)
        for action in actions:
            known = block.shared
            if op.name in self._rules.packet_ops:
                # Packet sources come first, so they line up with their writers.
                for cell, writer in zip(action.reads, action.packet_writers, strict=False):
                    ordering = writer.op and writer.op.name in self._rules.packet_ops and cell not in self._ambiguous
                    if ordering and self._reaches(action.rank, writer.rank):
                        known |= self._in_packets[writer]
            port = action.port if self._rules.queued_ports else None
            if port:
                block.some |= known
                known |= self._queues[port] | block.thread(op.ports.index(port))
            yield action, known
            known |= 1 << action.number
            if action in self._awaited_writers:
                self._in_packets[action] = known
            if port:
                queued[port] |= known
            else:
                block.some |= known
        for port, known in queued.items():
            self._queues[port] |= known

    def _signals(self, step: Turn, block: _Block) -> None:
        op, walk = step.op, self._walk
        if isinstance(op, Transfer) and not self._rules.queued_ports:
            block.synchronise()
        marker = 1 << step.marker.number if step.marker else 0
        orders = self._rules.relaxed_signals or op.name not in ("rlxsignal", "rlxwait")
        for position, counter in enumerate(step.posts):
            if orders:
                self._latest[counter] |= block.thread(position) | marker
            if counter.kind == "port":
                self._latest[counter] |= self._queues[counter]
                self._queues[counter] = self._latest[counter]
            self._sent[counter].append(self._latest[counter])
        for position, (counter, count) in enumerate(step.takes):
            index = count - walk.plan.initial_count(counter) - 1
            # Spare signals pile up, so in later launches such a wait returns at once.
            balanced = walk.stuck or walk.posted[counter] <= walk.taken[counter]
            linked = counter.kind == "barrier" or self._reaches(counter.owner, counter.sender)
            if orders and index >= 0 and balanced and linked:
                block.teach(position, self._sent[counter][index])
            if index >= 0 and counter.kind != "barrier":
                self._sent[counter][index] = 0
        if isinstance(op, Flush) or op.name == "pwsf":
            for position, port in enumerate(op.counters if isinstance(op, Flush) else step.posts):
                block.teach(position, self._queues[port])
        if marker:
            block.teach(0, marker)
        if isinstance(op, Barrier):
            block.synchronise()
