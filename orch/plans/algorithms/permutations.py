"""Alltoall and sendrecv, out of place."""

from orch.plans.algorithms.allgather import unpack_from_peers
from orch.plans.algorithms.builder import Lane, output_of, packets_of


def alltoall_direct(lane: Lane) -> None:
    """Each rank stores every part straight into its receiver's output."""
    lane.signal(lane.peers, relaxed=True)
    lane.copy(lane.input(lane.rank), lane.output(lane.rank))
    lane.wait(lane.peers, relaxed=True)
    lane.put((lane.input(peer), output_of(peer, lane.rank)) for peer in lane.peers)
    lane.handshake(lane.peers)


def alltoall_packet(lane: Lane) -> None:
    """Each rank sends every part to its receiver as packets."""
    lane.put((lane.input(peer), packets_of(peer, lane.rank)) for peer in lane.peers)
    lane.copy(lane.input(lane.rank), lane.output(lane.rank))
    unpack_from_peers(lane)


def sendrecv(lane: Lane) -> None:
    """Each rank stores its input in the next rank's output."""
    lane.signal([lane.previous], relaxed=True)
    lane.wait([lane.next], relaxed=True)
    lane.put([(lane.input(), output_of(lane.next))])
    lane.signal([lane.next])
    lane.wait([lane.previous])
