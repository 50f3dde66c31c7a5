"""Allreduce."""

from orch.plans.algorithms.ranks import Ranks
from orch.plans.builder.authoring import Builder


def direct(on: Ranks, via: str = "memory") -> Builder:
    """Each rank sums one chunk of every input, and stores it to all."""
    b = on.builder(chunks=on.gpus, via=via)
    for rank in on.ranks:
        sources = [b.input[each, rank] for each in on.order_of_adding(rank, via)]
        b.reduce(sources, [on.result(b)[each, rank] for each in (rank, *on.peers(rank))])
    return b


def pull(on: Ranks) -> Builder:
    """Each rank sums every input for itself. In place, the sum waits in scratch until the peers have read the input."""
    b = on.builder()
    for rank in on.ranks:
        b.reduce([b.input[each] for each in on.ranks], b.scratch[rank, 0] if on.inplace else b.output[rank])
    for rank in on.ranks if on.inplace else ():
        b.copy(b.scratch[rank, 0], b.input[rank])
    return b


def twoshot(on: Ranks) -> Builder:
    return direct(on, "packet")


def oneshot(on: Ranks) -> Builder:
    """Every rank sends its whole input to all as packets."""
    b = on.builder(via="packet")
    for rank in on.ranks:
        b.copy(b.input[rank], [b.scratch[peer, rank] for peer in on.peers(rank)])
    for rank in on.ranks:
        b.reduce([b.input[rank], *(b.scratch[rank, peer] for peer in on.peers(rank))], on.result(b)[rank])
    return b


def ring(on: Ranks) -> Builder:
    """Partial sums travel once round the ring, and finished chunks once more."""
    b, n = on.builder(chunks=on.gpus), on.gpus
    result = on.result(b)
    for chunk in on.ranks:
        so_far = b.input[chunk, chunk]
        for rank in on.peers(chunk):
            holders = [rank, chunk] if (rank + 1) % n == chunk else [rank]
            b.reduce([b.input[rank, chunk], so_far], [result[each, chunk] for each in holders])
            so_far = result[rank, chunk]
        for rank in on.peers(chunk)[:-1]:
            # A second block keeps eight ranks within MSCCL++'s 64 ops a block.
            b.copy(result[rank - 1, chunk], result[rank, chunk], block=1)
    return b
