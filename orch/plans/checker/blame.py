"""Traces a wrong result back to the line of source that most likely caused it.

The op that stored a wrong chunk often only passed it on. So the launch is followed again, by each chunk's first byte,
with a record of where everything came from.
"""

from collections import defaultdict
from dataclasses import dataclass
from functools import reduce
from operator import or_
from typing import NamedTuple

from orch.plans.checker.walk import Address, Walk
from orch.plans.collectives import COLLECTIVES, receivers_of
from orch.plans.ir import Buffer, Operand, SimpleOp
from orch.plans.layout import chunks_per_part

_MOST_LINES_SHOWN = 6


class _Content(NamedTuple):
    """One chunk of the inputs, reduced over some ranks."""

    chunk: int
    ranks: int  # a bit for each


class Suspect(NamedTuple):
    doubt: tuple[int, int]  # the lowest is the likeliest
    op: SimpleOp
    reason: str


@dataclass(slots=True)
class _Holding:
    at: Address
    content: _Content | None  # None if no output could ever use it
    op: SimpleOp | None = None
    time: int = 0
    parents: tuple["_Holding", ...] = ()
    spoiler: Suspect | None = None
    was_read: bool = False
    lost_to: "_Holding | None" = None  # what replaced it before anything had read it


class Lineage:
    def __init__(self, walk: Walk) -> None:
        self._walk, plan = walk, walk.plan
        self._held: dict[Address, _Holding] = {}
        self._history: list[_Holding] = []
        self._by_chunk: dict[int, list[_Holding]] = defaultdict(list)
        for action in (action for step in walk.steps for action in step.actions if action.op):
            for offset in range(-action.sources[0][1] % walk.chunk_bytes, action.length, walk.chunk_bytes):
                parents = tuple(self._at((space, byte + offset)) for space, byte in action.sources)
                for space, byte in action.destinations:
                    self._store(_Holding((space, byte + offset), None, action.op, action.time, parents), plan.reduction)
        self._unused = next((each for each in self._history if not each.was_read and not self._wanted(each.at)), None)

    def _at(self, address: Address) -> _Holding:
        if address not in self._held:
            chunk = self._index(address, Buffer.INPUT)
            self._held[address] = _Holding(address, None if chunk is None else _Content(chunk, 1 << (address[0] >> 2)))
            if chunk is not None:
                self._by_chunk[chunk].append(self._held[address])
        return self._held[address]

    def _index(self, address: Address, buffer: Buffer) -> int | None:
        rank = address[0] >> 2
        space, start = self._walk.address(Operand(rank, buffer, 0))
        chunk = (address[1] - start) // self._walk.chunk_bytes
        return chunk if space == address[0] and 0 <= chunk < self._walk.plan.specs[rank].chunks(buffer) else None

    def _wanted(self, address: Address) -> _Content | None:
        plan, rank, index = self._walk.plan, address[0] >> 2, self._index(address, Buffer.OUTPUT)
        if index is None or rank not in receivers_of(plan):
            return None
        part, within = divmod(index, per_part := chunks_per_part(plan))
        senders, input_part = COLLECTIVES[plan.collective].contributors(plan, rank, part, 1)
        return _Content(input_part * per_part + within, (1 << len(senders)) - 1 << senders[0])

    def _store(self, stored: _Holding, reduction: str) -> None:
        contents = [parent.content for parent in stored.parents if parent.content]
        ranks = reduce(or_, (content.ranks for content in contents), 0)
        fault = ""
        for parent in stored.parents:
            parent.was_read = True
            if not parent.content and not parent.op:
                fault = f"it reads {self._walk.chunk_at(*parent.at).describe()}, where nothing has been stored"
        if len(chunks := sorted({content.chunk for content in contents})) > 1:
            fault = f"it adds data of input chunk {chunks[0]} to data of input chunk {chunks[1]}"
        elif reduction == "sum" and ranks != sum(content.ranks for content in contents):
            fault = "it adds two values that both hold the same rank's input"
        spoilers = [parent.spoiler for parent in stored.parents if parent.spoiler]
        if spoilers or (fault and stored.op):
            assert stored.op
            stored.spoiler = min(
                spoilers, key=lambda each: each.doubt, default=Suspect((0, stored.time), stored.op, fault)
            )
        else:
            stored.content = _Content(chunks[0], ranks)
            self._by_chunk[chunks[0]].append(stored)
        if not (replaced := self._at(stored.at)).was_read:
            replaced.lost_to = stored
        self._held[stored.at] = stored
        self._history.append(stored)

    def suspect(self, space: int, byte: int) -> Suspect | None:
        """For a wrong byte of an output."""
        stored = self._at((space, byte - byte % self._walk.chunk_bytes))
        wanted = self._wanted(stored.at)
        if stored.spoiler or not wanted or wanted == stored.content:
            return stored.spoiler
        if stored.op and self._is_misplaced(stored):
            while len(stored.parents) == 1 and stored.parents[0].op and self._is_misplaced(stored.parents[0]):
                stored = stored.parents[0]
            assert stored.op
            reason = f"what it stores in {self._walk.chunk_at(*stored.at).describe()} does not belong there"
            return Suspect((1, stored.time), stored.op, reason)
        missing = wanted.ranks & ~(stored.content.ranks if stored.op and stored.content else 0)
        for carrier in reversed(self._by_chunk[wanted.chunk]):
            if not carrier.content or not carrier.content.ranks & missing:
                continue
            if carrier.lost_to and carrier.lost_to.op and carrier.at == stored.at:
                reason = f"it overwrites {self._walk.chunk_at(*carrier.at).describe()}, which nothing has read"
                return Suspect((1, carrier.lost_to.time), carrier.lost_to.op, reason)
            if carrier.op:
                reason = f"the missing data gets no further than {self._walk.chunk_at(*carrier.at).describe()}"
                return Suspect((2, -carrier.time), carrier.op, reason)
        for passing in self._by_chunk[wanted.chunk]:
            if passing.op and missing >> passing.op.site.rank & 1:
                reason = f"it handles data of input chunk {wanted.chunk}, and the rank's own is never added"
                return Suspect((3, passing.time), passing.op, reason)
        return None

    def _is_misplaced(self, stored: _Holding) -> bool:
        wanted, content = self._wanted(stored.at), stored.content
        return bool(wanted and content and (content.chunk != wanted.chunk or content.ranks & ~wanted.ranks))

    def advice(self, suspect: Suspect, space: int, byte: int) -> str:
        lines = [f"Look at {suspect.op.describe()}: {suspect.reason}."]
        if self._unused and self._unused.op and self._unused.op.site.source != suspect.op.site.source:
            place = self._walk.chunk_at(*self._unused.at).describe()
            lines.append(f"Nothing reads what {self._unused.op.site.source} stores in {place}.")
        others = self._lines_before(self._at((space, byte - byte % self._walk.chunk_bytes))) - {suspect.op.site.source}
        if others:
            lines.append(f"The data also passed through {', '.join(sorted(others)[:_MOST_LINES_SHOWN])}.")
        return "\n".join(lines)

    def _lines_before(self, last: _Holding) -> set[str]:
        seen, waiting = {id(last): last}, [last]
        while waiting:
            fresh = {id(parent): parent for parent in waiting.pop().parents if id(parent) not in seen}
            seen |= fresh
            waiting += fresh.values()
        return {stored.op.site.source for stored in seen.values() if stored.op}
