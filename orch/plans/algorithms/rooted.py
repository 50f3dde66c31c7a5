"""Broadcast, reduce, gather and scatter."""

from orch.plans.algorithms.ranks import Ranks
from orch.plans.builder.authoring import Builder


def broadcast_direct(on: Ranks) -> Builder:
    """Each peer gets one chunk from the root and stores it to the rest, so the root sends every byte once."""
    b, peers = on.builder(chunks=on.gpus - 1), on.peers(on.root)
    for chunk, rank in enumerate(peers):
        if on.inplace:
            b.copy(b.input[on.root, chunk], [b.input[peer, chunk] for peer in peers], by=rank)
        else:  # the root's input stays its own, since only the root has one
            b.copy(b.input[on.root, chunk], b.output[rank, chunk])
            b.copy(b.output[rank, chunk], [b.output[peer, chunk] for peer in peers])
    b.copy(b.input[on.root], b.output[on.root], block=1)
    return b


def broadcast_packet(on: Ranks) -> Builder:
    b = on.builder(via="packet")
    b.copy(b.input[on.root], [on.result(b)[each] for each in (on.root, *on.peers(on.root))])
    return b


def reduce_direct(on: Ranks) -> Builder:
    """Each rank sums one chunk of every input, and stores it in the root's output."""
    b = on.builder(chunks=on.gpus)
    for rank in on.ranks:
        b.reduce([b.input[holder, rank] for holder in (rank, *on.peers(rank))], b.output[on.root, rank], by=rank)
    return b


def reduce_staged(on: Ranks) -> Builder:
    """The same through the root's scratch, so that peers need not reach its output."""
    b = on.builder(chunks=on.gpus)
    for rank in on.ranks:
        total = b.output[rank, rank] if rank == on.root else b.scratch[on.root, rank]
        b.reduce([b.input[holder, rank] for holder in (rank, *on.peers(rank))], total, by=rank)
    for rank in on.peers(on.root):
        b.copy(b.scratch[on.root, rank], b.output[on.root, rank])
    return b


def reduce_packet(on: Ranks) -> Builder:
    b = on.builder(via="packet")
    senders = sorted(on.peers(on.root))
    b.reduce([b.input[rank] for rank in (*senders, on.root)], b.output[on.root])
    return b


def gather(on: Ranks, via: str = "memory") -> Builder:
    b = on.builder(via=via)
    for rank in on.ranks:
        b.copy(b.input[rank], b.output[on.root, rank])
    return b


def gather_pull(on: Ranks) -> Builder:
    b = on.builder()
    for rank in on.ranks:
        b.copy(b.input[rank], b.output[on.root, rank], by=on.root)
    return b


def scatter(on: Ranks, via: str = "memory") -> Builder:
    b = on.builder(via=via)
    for rank in on.ranks:
        b.copy(b.input[on.root, rank], b.output[rank])
    return b
