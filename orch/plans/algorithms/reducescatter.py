"""Reduce-scatter. Only the output changes."""

from orch.plans.algorithms.ranks import Ranks
from orch.plans.builder.authoring import Builder


def direct(on: Ranks, via: str = "memory") -> Builder:
    """Each rank sums its part of every input."""
    b = on.builder(via=via)
    for rank in on.ranks:
        b.reduce([b.input[holder, rank] for holder in on.order_of_adding(rank, via)], b.output[rank])
    return b


def packet(on: Ranks) -> Builder:
    return direct(on, "packet")


def ring(on: Ranks) -> Builder:
    """Each part's sum grows as it travels round the ring to its owner."""
    b = on.builder()
    for part in on.ranks:
        first, *others = on.peers(part)
        so_far = b.input[first, part]
        for step, rank in enumerate([*others, part]):
            total = b.output[rank] if rank == part else b.scratch[rank, step]
            b.reduce([b.input[rank, part], so_far], total)
            so_far = total
    return b
