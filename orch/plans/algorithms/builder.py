"""A small builder for plans. An algorithm says what one thread block of one rank does."""

from collections.abc import Iterable, Sequence
from functools import partial

from orch.plans.ir import Block, Buffer, Counter, Nop, Operand, Post, Share, SimpleOp, Site, Take, Transfer
from orch.plans.op_catalog import FORMS, Role, summed


def input_of(rank: int, chunk: int = 0) -> Operand:
    return Operand(rank, Buffer.INPUT, chunk)


def output_of(rank: int, chunk: int = 0) -> Operand:
    return Operand(rank, Buffer.OUTPUT, chunk)


def scratch_of(rank: int, chunk: int) -> Operand:
    return Operand(rank, Buffer.SCRATCH, chunk)


def packets_of(rank: int, chunk: int) -> Operand:
    return Operand(rank, Buffer.PACKETS, chunk)


class Lane:
    """One of a rank's identical lanes. Each moves its own share of the data, over its own links.

    The lane picks each op's name from its operands, and adds the `nop`s that MSCCL++ needs.
    """

    def __init__(self, rank: int, ranks: int, nodes: int, share: Share) -> None:
        self.rank, self.ranks, self.nodes, self._share = rank, ranks, nodes, share
        self.next, self.previous = (rank + 1) % ranks, (rank - 1) % ranks
        self.peers = [(rank + step) % ranks for step in range(1, ranks)]  # staggered, so that no rank is a hot spot
        self.input, self.output = partial(input_of, rank), partial(output_of, rank)
        self.scratch, self.packets = partial(scratch_of, rank), partial(packets_of, rank)
        self._blocks: list[list[SimpleOp]] = [[]]
        self._site = Site.added(rank)  # the reader numbers the ops once the plan is written

    def blocks(self) -> list[Block]:
        return [Block(self.rank, tuple(ops)) for ops in self._blocks if ops]

    def new_block(self) -> None:
        """Later ops go to another thread block, which runs beside this one."""
        self._blocks.append([])

    def signal(self, peers: Iterable[int], *, link: int = 0, relaxed: bool = False, kind: str = "memory") -> None:
        counters = tuple(Counter(peer, kind, self.rank, self._link(link)) for peer in peers)
        if counters:
            self._add(Post(self._site, "rlxsignal" if relaxed else "signal", counters))

    def wait(self, peers: Iterable[int], *, link: int = 0, relaxed: bool = False, kind: str = "memory") -> None:
        counters = tuple(Counter(self.rank, kind, peer, self._link(link)) for peer in peers)
        if counters:
            self._add(Take(self._site, "rlxwait" if relaxed else "wait", counters))

    def handshake(self, peers: Sequence[int], *, relaxed: bool = False, kind: str = "memory") -> None:
        """A relaxed one says only that a rank has started, or has finished reading."""
        self.signal(peers, relaxed=relaxed, kind=kind)
        self.wait(peers, relaxed=relaxed, kind=kind)

    def copy(self, source: Operand, destination: Operand, chunks: int = 1) -> None:
        """Within this rank, packing or unpacking as needed."""
        if chunks:
            self.reduce([source], [destination], chunks)

    def reduce(self, sources: Sequence[Operand], destinations: Sequence[Operand], chunks: int = 1) -> None:
        """Stores the sum of the sources in every destination. Local operands come first."""
        roles = [[self._role(operand) for operand in side] for side in (sources, destinations)]
        name = next(
            name
            for name, form in FORMS.items()
            if not form.paired and form.sources.admits(roles[0]) and form.destinations.admits(roles[1])
        )
        self._add(Transfer(self._site, name, (summed(sources, destinations, chunks),), self._share))

    def put(self, pairs: Iterable[tuple[Operand, Operand]]) -> None:
        """Sends each source to its destination on a peer, as packets if that is in packet form."""
        moves = tuple(summed([source], [destination], 1) for source, destination in pairs)
        self._add(Transfer(self._site, "ppkt" if moves[0].has_packets else "put", moves, self._share))

    def put_through_ports(self, pairs: Iterable[tuple[Operand, Operand]]) -> None:
        """Sends, signals each receiver's port, and waits until the sources are free again."""
        if moves := tuple(summed([source], [destination], 1) for source, destination in pairs):
            ports = tuple(Counter(move.destinations[0].rank, "port", self.rank, self._link(0)) for move in moves)
            self._add(Transfer(self._site, "pwsf", moves, self._share, ports=ports))

    def _link(self, link: int) -> int:
        return link * self._share.blocks + self._share.position

    def _role(self, operand: Operand) -> Role:
        return Role("local" if operand.rank == self.rank else "remote", operand.buffer is Buffer.PACKETS)

    def _add(self, op: SimpleOp) -> None:
        ops = self._blocks[-1]
        if ops and not isinstance(ops[-1], Post):
            ops.append(Nop(self._site, "nop"))
        ops.append(op)
