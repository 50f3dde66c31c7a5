"""Allreduce, in place."""

from orch.plans.algorithms.ranks import Ranks
from orch.plans.builder.authoring import Builder


def direct(on: Ranks, via: str = "memory") -> Builder:
    """Each rank sums one chunk of every input, and stores it back to all."""
    b = on.builder(chunks=on.gpus, inplace=True, via=via)
    for rank in on.ranks:
        owned = [b.input[holder, rank] for holder in (rank, *on.peers(rank))]
        b.reduce(owned, owned)
    return b


def twoshot(on: Ranks) -> Builder:
    return direct(on, "packet")


def oneshot(on: Ranks) -> Builder:
    """Every rank sends its whole input to all as packets. Ranks may round a sum differently."""
    b = on.builder(inplace=True, via="packet")
    for rank in on.ranks:
        b.copy(b.input[rank], [b.scratch[peer, rank] for peer in on.peers(rank)])
    for rank in on.ranks:
        b.reduce([b.input[rank], *(b.scratch[rank, peer] for peer in on.peers(rank))], b.input[rank])
    return b


def ring(on: Ranks) -> Builder:
    """Partial sums travel once round the ring, and finished chunks once more."""
    b, n = on.builder(chunks=on.gpus, inplace=True), on.gpus
    for chunk in on.ranks:
        for rank in on.peers(chunk):
            holders = [rank, chunk] if (rank + 1) % n == chunk else [rank]
            b.reduce([b.input[rank, chunk], b.input[rank - 1, chunk]], [b.input[each, chunk] for each in holders])
        for rank in on.peers(chunk)[:-1]:
            # A second block keeps eight ranks within MSCCL++'s 64 ops a block.
            b.copy(b.input[rank - 1, chunk], b.input[rank, chunk], block=1)
    return b


def hierarchical(on: Ranks) -> Builder:
    """A reduce-scatter in each node, one exchange between nodes, and an allgather in each node."""
    per_node = on.gpus // on.nodes
    b = on.builder(chunks=per_node, inplace=True)
    owned = {
        rank: [
            b.input[each, rank % per_node] for each in (rank, *on.peers(rank)) if each // per_node == rank // per_node
        ]
        for rank in on.ranks
    }
    for rank, (own, *_) in owned.items():
        b.reduce(owned[rank], own)
        counterparts = [peer for peer in on.peers(rank) if peer % per_node == rank % per_node]
        b.copy(own, [b.scratch[peer, rank // per_node] for peer in counterparts], via="port")
    for rank, (own, *_) in owned.items():
        # Every node adds in the same order, so all get the same bits.
        b.reduce([own if node == rank // per_node else b.scratch[rank, node] for node in range(on.nodes)], owned[rank])
    return b
