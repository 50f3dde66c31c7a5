"""Turns one agent's stamps into spans, and notes what each span sent and waited for."""

from collections import Counter as Tally
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from orch.plans.ir import Barrier, Block, Buffer, Flush, Post, SimpleOp, Take, Transfer
from orch.plans.layout import Window, share_span, unrolled, windowed
from orch.plans.lowering.program import Exchange, Program
from orch.plans.lowering.stamping import agent_blocks, executed_ops, is_stamped
from orch.runtime.transport import Transport, all_gather
from orch.tracing import events
from orch.tracing.spans import EXCHANGE_BLOCK, SPAN, Spans

TRACED_LAUNCHES = 5


class Stamps(NamedTuple):
    """One launch, in nanoseconds of the agent's host."""

    blocks: NDArray[np.int64]  # a row for each launched block, ending in zeros if it has room to spare
    exchanges: NDArray[np.int64]  # the start and end of each
    clock_error_ns: int
    waited: NDArray[np.int64] | None = None  # before each stamp, where the executor knows

    @property
    def duration(self) -> int:
        times = self.blocks[self.blocks > 0]
        return int(np.ptp(times)) if len(times) else 0


class Packets(NamedTuple):
    span: int
    first: int  # bytes within the chunk
    last: int


@dataclass
class AgentTrace:
    """Spans are named by their position here."""

    spans: Spans
    dropped: int
    clock_error_ns: int
    concurrent: bool
    posts: list[tuple[Hashable, int]] = field(default_factory=list)  # the counter, and the span
    takes: list[tuple[Hashable, int]] = field(default_factory=list)
    stored_packets: list[tuple[Hashable, Packets]] = field(default_factory=list)  # the chunk, and its part
    read_packets: list[tuple[Hashable, Packets]] = field(default_factory=list)


def typical(launches: Sequence[Stamps], transport: Transport) -> Stamps:
    """The launch of median length, so that a hiccup is not what gets explained. All agents take the same."""
    slowest = np.max(all_gather(transport, [launch.duration for launch in launches]), axis=0)
    return launches[int(slowest.argsort()[len(launches) // 2])]


def read_stamps(program: Program, agent: int, stamps: Stamps, chunk_bytes: int, split: int) -> AgentTrace:
    trace = AgentTrace(np.empty(0, SPAN), 0, stamps.clock_error_ns, stamps.waited is None)
    rows: list[tuple[Any, ...]] = []
    added: Tally[int] = Tally()
    for position, block in enumerate(agent_blocks(program, agent)):
        # Blocks that orch added have no number in the plan, and several can run at once.
        first_track = added[block.rank] * split if _is_added(block) else 0
        added[block.rank] += _is_added(block)
        for part in range(split):
            row, before = position * split + part, len(rows)
            times = stamps.blocks[row].tolist()
            waited = [-1] * len(times) if stamps.waited is None else stamps.waited[row].tolist()
            for op, window, start, end, wait in _timed_ops(block, chunk_bytes, times, waited):
                size = _note_links(trace, len(rows), op, window, part, chunk_bytes) // split
                rank, number, index, inner, _ = op.site
                turn = window[0] // (window[1] - window[0]) if window else -1
                place = rank, number, first_track + part, index, -1 if inner is None else inner, turn
                rows.append((op.name, 0, *place, *_peers(op), size, start, end, wait, 0))
            trace.dropped += executed_ops(block, chunk_bytes) - (len(rows) - before)
    name = "exchange" if stamps.waited is not None else "nccl"
    for number, (exchange, (start, end)) in enumerate(zip(program.exchanges, stamps.exchanges.tolist(), strict=True)):
        for rank in program.topology.ranks_of(agent):
            if crossing := _note_exchange(trace, len(rows), exchange, number, rank):
                peers, size = sorted({peer for peer, _ in crossing}), sum(count for _, count in crossing) * chunk_bytes
                rows.append(
                    (name, 0, rank, EXCHANGE_BLOCK, 0, number, -1, -1, peers[0], len(peers), size, start, end, -1, 0)
                )
    trace.spans = np.array(rows, SPAN)
    trace.spans["id"] = events.reserve_ids(len(rows)) + np.arange(len(rows))
    return trace


def _is_added(block: Block) -> bool:
    return bool(block.ops) and block.ops[0].site.block < 0


def _timed_ops(
    block: Block, chunk_bytes: int, times: list[int], waited: list[int]
) -> Iterator[tuple[SimpleOp, Window, int, int, int]]:
    last = 0
    for op, window in unrolled(block.ops, chunk_bytes):
        if not is_stamped(op):
            yield op, window, times[last], times[last], 0
        elif (last := last + 1) == len(times):
            return
        else:
            start, end = times[last - 1], times[last]
            yield op, window, start, end, end - start if isinstance(op, Take | Barrier) else waited[last]


def _peers(op: SimpleOp) -> tuple[int, int]:
    ranks = set()
    if isinstance(op, Transfer):
        ranks = {operand.rank for move in op.moves for operand in move.operands}
    elif isinstance(op, Post | Take | Flush):
        ranks = {rank for counter in op.counters for rank in (counter.owner, counter.sender)}
    ranks.discard(op.site.rank)
    return min(ranks, default=-1), len(ranks)


def _note_links(trace: AgentTrace, span: int, op: SimpleOp, window: Window, part: int, chunk_bytes: int) -> int:
    """Returns the op's bytes of data."""
    if isinstance(op, Post | Take):
        (trace.posts if isinstance(op, Post) else trace.takes).extend(((end, part), span) for end in op.counters)
    elif isinstance(op, Barrier):
        trace.posts.append(((op.counter, part), span))
    if not isinstance(op, Transfer):
        return 0
    trace.posts += (((end, part), span) for end in op.signals)
    total = 0
    for move in op.moves:
        first, last = windowed(share_span(move.chunks * chunk_bytes, op.share), move, window)
        total += last - first
        sides = (
            (move.sources if op.waits_for_packets else (), trace.read_packets),
            (move.destinations, trace.stored_packets),
        )
        for operands, noted in sides:
            for rank, _, chunk in (operand for operand in operands if operand.buffer is Buffer.PACKETS):
                for offset in range(first // chunk_bytes, -(-last // chunk_bytes)):
                    packets = Packets(span, first - offset * chunk_bytes, last - offset * chunk_bytes)
                    noted.append(((rank, chunk + offset, part), packets))
    return total


def _note_exchange(trace: AgentTrace, span: int, exchange: Exchange, number: int, rank: int) -> list[tuple[int, int]]:
    """Returns the peer and the chunks of each message that the rank sends or receives."""
    crossing = []
    for source, destination, chunks in exchange.messages:
        for own, peer, noted in ((source, destination, trace.posts), (destination, source, trace.takes)):
            if own.rank == rank:
                noted.append(((None, number, source.rank, destination.rank), span))
                crossing.append((peer.rank, chunks))
    return crossing
