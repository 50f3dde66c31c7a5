"""Alltoall and sendrecv."""

from orch.plans.algorithms.allgather import unpack_from_peers
from orch.plans.algorithms.ranks import Ranks
from orch.plans.builder.authoring import Builder


def alltoall_direct(on: Ranks) -> Builder:
    """Each rank stores every part straight into its receiver's output, or in place into its scratch first."""
    b = on.builder()
    for rank in on.ranks:
        for receiver in on.peers(rank) if on.inplace else on.ranks:
            b.copy(b.input[rank, receiver], (b.scratch if on.inplace else b.output)[receiver, rank])
    for rank in on.ranks if on.inplace else ():
        for sender in on.peers(rank):
            b.copy(b.scratch[rank, sender], b.input[rank, sender])
    return b


def alltoall_packet(on: Ranks) -> Builder:
    """Each rank sends every part to its receiver as packets."""
    b = on.builder(via="packet")
    for rank in on.ranks:
        for peer in on.peers(rank):
            b.copy(b.input[rank, peer], b.scratch[peer, rank])
        b.copy(b.input[rank, rank], b.output[rank, rank])
    return unpack_from_peers(b)


def sendrecv(on: Ranks) -> Builder:
    """Each rank stores its input in the next rank's output."""
    b = on.builder()
    for rank in on.ranks:
        b.copy(b.input[rank - 1], b.output[rank])
    return b


def sendrecv_staged(on: Ranks, via: str = "memory") -> Builder:
    """Through the next rank's scratch, so that a caller's input and output may be the same memory."""
    b = on.builder(via=via)
    for rank in on.ranks:
        b.copy(b.input[rank - 1], b.scratch[rank, 0])
    for rank in on.ranks:
        b.copy(b.scratch[rank, 0], b.output[rank])
    return b
