"""Broadcast, in place, and reduce, gather and scatter, out of place."""

from orch.plans.algorithms.ranks import Ranks
from orch.plans.builder.authoring import Builder


def broadcast_direct(on: Ranks) -> Builder:
    """Each peer loads one chunk from the root and stores it to the rest, so the root sends every byte once."""
    b, peers = on.builder(chunks=on.gpus - 1, inplace=True), on.peers(on.root)
    for chunk, rank in enumerate(peers):
        b.copy(b.input[on.root, chunk], [b.input[peer, chunk] for peer in peers], by=rank)
    return b


def broadcast_packet(on: Ranks) -> Builder:
    b = on.builder(inplace=True, via="packet")
    b.copy(b.input[on.root], [b.input[peer] for peer in on.peers(on.root)])
    return b


def reduce_direct(on: Ranks) -> Builder:
    """Each rank sums one chunk of every input, and stores it in the root's output."""
    b = on.builder(chunks=on.gpus)
    for rank in on.ranks:
        b.reduce([b.input[holder, rank] for holder in (rank, *on.peers(rank))], b.output[on.root, rank], by=rank)
    return b


def reduce_packet(on: Ranks) -> Builder:
    b = on.builder(via="packet")
    b.reduce([b.input[rank] for rank in on.ranks], b.output[on.root])
    return b


def gather(on: Ranks, via: str = "memory") -> Builder:
    b = on.builder(via=via)
    for rank in on.ranks:
        b.copy(b.input[rank], b.output[on.root, rank])
    return b


def scatter(on: Ranks, via: str = "memory") -> Builder:
    b = on.builder(via=via)
    for rank in on.ranks:
        b.copy(b.input[on.root, rank], b.output[rank])
    return b
