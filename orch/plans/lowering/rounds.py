"""How many times in a row one launch waits for another GPU: its longest chain of signals, packets and exchanges."""

from collections import Counter as Tally
from collections import defaultdict
from collections.abc import Iterator

from orch.plans.ir import Barrier, Block, Buffer, Counter, Operand, Post, Take, Transfer, simple_ops
from orch.plans.layout import ceil_div, round_up, share_span
from orch.plans.lowering.program import Exchange, Program
from orch.plans.scheduling import Blocked, Scheduler, Task

_CHUNK_BYTES = 1 << 24  # any at which no share is empty


def waiting_rounds(program: Program) -> int:
    """A pipeline counts as one of its turns, since they overlap."""
    chains = _Chains(program)
    for stage in program.stages:
        if isinstance(stage, Exchange):
            chains.exchange(stage)
        else:
            starts = dict(chains.of_rank)
            chains.scheduler.run([chains.follow(block, starts.get(block.rank, 0)) for block in stage.blocks])
    return max(chains.of_rank.values(), default=0)


class _Chains:
    def __init__(self, program: Program) -> None:
        self._plan, self.scheduler = program.plan, Scheduler()
        self.of_rank: Tally[int] = Tally()
        self._posts: dict[Counter, list[int]] = defaultdict(list)
        self._taken: Tally[Counter] = Tally()
        self._packets: dict[Operand, list[tuple[int, int, int]]] = defaultdict(list)  # first, last, and rounds

    def exchange(self, exchange: Exchange) -> None:
        before = self.of_rank.copy()
        for source, destination, _ in exchange.messages:
            self.of_rank[destination.rank] = max(self.of_rank[destination.rank], before[source.rank] + 1)

    def follow(self, block: Block, rounds: int) -> Task:
        for op in simple_ops(block.ops):
            if isinstance(op, Barrier):
                self._post((op.counter,), rounds)
            for counter, count in self._draw(op) if isinstance(op, Take | Barrier) else ():
                while len(self._posts[counter]) < count:
                    yield Blocked(op, counter)
                rounds = max([rounds, *self._posts[counter][count - 1 : count]] if count > 0 else [rounds])
            if isinstance(op, Transfer):
                for chunk, first, last in _packet_spans(op, read=True):
                    while sum(length for length, _ in self._written(chunk, first, last)) < last - first:
                        yield Blocked(op, chunk)
                    rounds = max(rounds, *(theirs for _, theirs in self._written(chunk, first, last)))
                for chunk, first, last in _packet_spans(op, read=False):
                    self._packets[chunk].append((first, last, rounds + (chunk.rank != block.rank)))
                    self.scheduler.wake(chunk)
            self._post(op.signals if isinstance(op, Transfer) else op.counters if isinstance(op, Post) else (), rounds)
            self.of_rank[block.rank] = max(self.of_rank[block.rank], rounds)

    def _post(self, counters: tuple[Counter, ...], rounds: int) -> None:
        """The n-th wait follows the first n posts, so each entry has the most so far."""
        for counter in counters:
            crosses = counter.kind not in ("barrier", "semaphore") and counter.sender != counter.owner
            self._posts[counter].append(max([rounds + crosses, *self._posts[counter][-1:]]))
            self.scheduler.wake(counter)

    def _draw(self, op: Take | Barrier) -> list[tuple[Counter, int]]:
        """Each counter, with the posts that the op needs of it."""
        if isinstance(op, Barrier):
            self._taken[op.counter] += 1
            return [(op.counter, round_up(self._taken[op.counter], op.blocks))]
        self._taken.update(op.counters)
        return [(counter, self._taken[counter] - self._plan.initial_count(counter)) for counter in op.counters]

    def _written(self, chunk: Operand, first: int, last: int) -> list[tuple[int, int]]:
        overlaps = ((min(last, end) - max(first, start), rounds) for start, end, rounds in self._packets[chunk])
        return [(length, rounds) for length, rounds in overlaps if length > 0]


def _packet_spans(op: Transfer, read: bool) -> Iterator[tuple[Operand, int, int]]:
    """Each chunk of packets that the op waits for, or writes, with its bytes."""
    for move in op.moves if op.waits_for_packets or not read else ():
        first, last = share_span(move.chunks * _CHUNK_BYTES, op.share)
        for operand in move.sources if read else move.destinations:
            for j in (
                range(first // _CHUNK_BYTES, ceil_div(last, _CHUNK_BYTES)) if operand.buffer is Buffer.PACKETS else ()
            ):
                start = j * _CHUNK_BYTES
                yield operand._replace(chunk=operand.chunk + j), max(first - start, 0), min(last - start, _CHUNK_BYTES)
