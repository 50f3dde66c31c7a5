"""Allgather, in place."""

from orch.plans.algorithms.ranks import Ranks
from orch.plans.builder.authoring import Builder


def direct(on: Ranks) -> Builder:
    """Each rank stores its part straight into its peers' outputs."""
    b = on.builder(inplace=True)
    for rank in on.ranks:
        b.copy(b.output[rank, rank], [b.output[peer, rank] for peer in on.peers(rank)])
    return b


def packet(on: Ranks) -> Builder:
    """Each rank sends its part to all as packets."""
    b = on.builder(inplace=True, via="packet")
    for rank in on.ranks:
        b.copy(b.output[rank, rank], [b.scratch[peer, rank] for peer in on.peers(rank)])
    return unpack_from_peers(b)


def ring(on: Ranks) -> Builder:
    """Each part travels round the ring."""
    b = on.builder(inplace=True)
    for part in on.ranks:
        for rank in on.peers(part):
            b.copy(b.output[rank - 1, part], b.output[rank, part])
    return b


def unpack_from_peers(b: Builder) -> Builder:
    """The lower ranks' packets and the higher ranks' are unpacked side by side, beside the sending."""
    for rank in range(b.gpus):
        for block, senders in enumerate((slice(0, rank), slice(rank + 1, b.gpus)), start=1):
            b.copy(b.scratch[rank, senders], b.output[rank, senders], block=block)
    return b
