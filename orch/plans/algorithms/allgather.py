"""Allgather."""

from orch.plans.algorithms.ranks import Ranks
from orch.plans.builder.authoring import Builder
from orch.plans.builder.statements import Chunks


def _part(on: Ranks, b: Builder, rank: int) -> Chunks:
    return b.output[rank, rank] if on.inplace else b.input[rank]


def direct(on: Ranks) -> Builder:
    """Each rank stores its part straight into every output."""
    b = on.builder()
    for rank in on.ranks:
        b.copy(_part(on, b, rank), [b.output[each, rank] for each in (rank, *on.peers(rank))])
    return b


def pull(on: Ranks) -> Builder:
    """Each rank loads every part for itself."""
    b = on.builder()
    for rank in on.ranks:
        for each in (rank, *on.peers(rank)):
            b.copy(_part(on, b, each), b.output[rank, each], by=rank)
    return b


def packet(on: Ranks) -> Builder:
    """Each rank sends its part to all as packets."""
    b = on.builder(via="packet")
    for rank in on.ranks:
        b.copy(_part(on, b, rank), [b.output[rank, rank], *(b.scratch[peer, rank] for peer in on.peers(rank))])
    return unpack_from_peers(b)


def ring(on: Ranks) -> Builder:
    """Each part travels round the ring."""
    b = on.builder()
    for part in on.ranks:
        b.copy(_part(on, b, part), [b.output[part, part], b.output[(part + 1) % on.gpus, part]])
        for rank in on.peers(part)[1:]:
            b.copy(b.output[rank - 1, part], b.output[rank, part])
    return b


def unpack_from_peers(b: Builder) -> Builder:
    """The lower ranks' packets and the higher ranks' are unpacked side by side, beside the sending."""
    for rank in range(b.gpus):
        for block, senders in enumerate((slice(0, rank), slice(rank + 1, b.gpus)), start=1):
            b.copy(b.scratch[rank, senders], b.output[rank, senders], block=block)
    return b
